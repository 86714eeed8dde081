"""Times rivals side by side, and measures what the machine can do."""

import functools
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from fusedops import native
from fusedops.ops.huge_pages import allocate_bytes

_ROUNDS = 9
_SECONDS_PER_RIVAL = 6.0  # A slow rival gets fewer rounds, but at least three.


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


class Timings(NamedTuple):
    seconds: dict[str, float]
    bytes_per_second: float
    flops_per_second: float

    def share(self, name: str, moved_bytes: int, flops: int = 0) -> str:
        """A rival's share of whichever limit binds."""
        memory, arithmetic = moved_bytes / self.bytes_per_second, flops / self.flops_per_second
        return f"{max(memory, arithmetic) / self.seconds[name]:.0%} of {'read' if memory >= arithmetic else 'FMA'}"


class Machine:
    """Its limits drift with its neighbours' load, so the probes run as two more rivals in every comparison."""

    def __init__(self) -> None:
        native.load()
        probes = torch.ops.fusedops_runtime
        buffer = allocate_bytes(2 * beyond_cache_bytes(), torch.device("cpu")).fill_(1)
        reads = {str(streams): functools.partial(probes.read_probe, buffer, streams) for streams in (1, 2, 4, 8)}
        times = median_seconds(reads, rounds=25)
        self._probes = {
            "read": reads[min(times, key=times.__getitem__)],
            "fma": functools.partial(probes.fma_probe, 10**7),
        }
        self._work = {name: probe() for name, probe in self._probes.items()}

    def time(self, rivals: Mapping[str, Callable[[], object]], rounds: int = _ROUNDS) -> Timings:
        seconds = median_seconds({**self._probes, **rivals}, rounds)
        bandwidth, flops = (self._work[name] / seconds.pop(name) for name in self._probes)
        return Timings(seconds, bandwidth, flops)
