"""Times rivals side by side, and measures what the machine can do."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from fusedops import native
from fusedops.ops.huge_pages import allocate_bytes

_ROUNDS = 7
_SECONDS_PER_RIVAL = 3.0  # A slow rival gets fewer rounds, but at least three.


def median_seconds(rivals: Mapping[str, Callable[[], object]], rounds: int = _ROUNDS) -> dict[str, float]:
    """The rivals take turns, so a change in the machine's load falls on all alike. They must be warm."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, run in rivals.items():
            if len(times[name]) < 3 or sum(times[name]) < _SECONDS_PER_RIVAL:
                start = time.perf_counter()
                run()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in times.items()}


def beyond_cache_bytes() -> int:
    """A working set this large does not stay in the processor's cache."""
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    largest = max((int(size.read_text().strip().removesuffix("K")) << 10 for size in sizes), default=0)
    return max(256 << 20, 4 * largest)


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())


class Limits(NamedTuple):
    bytes_per_second: float
    flops_per_second: float

    def share(self, seconds: float, moved_bytes: int, flops: int = 0) -> str:
        """The share of whichever limit binds."""
        memory, arithmetic = moved_bytes / self.bytes_per_second, flops / self.flops_per_second
        return f"{max(memory, arithmetic) / seconds:.0%} of {'read' if memory >= arithmetic else 'FMA'}"


def measure_limits() -> Limits:
    """The best of many tries, with the best number of streams: a limit must not flatter the kernels."""
    native.load()
    probes = torch.ops.fusedops_runtime
    buffer = allocate_bytes(2 * beyond_cache_bytes(), torch.device("cpu")).fill_(1)

    def rate(probe: Callable[..., int], *args: object) -> float:
        start = time.perf_counter()
        return probe(*args) / (time.perf_counter() - start)

    flops = max(rate(probes.fma_probe, 10**7) for _ in range(60))
    bandwidth = max(rate(probes.read_probe, buffer, streams) for _ in range(12) for streams in (1, 2, 4, 8))
    return Limits(bandwidth, flops)
