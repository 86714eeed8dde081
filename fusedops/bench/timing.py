"""Times rivals side by side, and measures what the machine can do."""

import functools
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from fusedops import native
from fusedops.weights.huge_pages import allocate_bytes

Run = Callable[[], object]

_ROUNDS = 9
_SECONDS_PER_RIVAL = 6.0
_CPU_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_LEAST_WORKING_SET = 256 << 20


def wall_seconds(run: Run) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def take_turns(
    rivals: Mapping[str, Run], rounds: int = _ROUNDS, seconds: Callable[[Run], float] = wall_seconds,
    budget: float = _SECONDS_PER_RIVAL,
) -> dict[str, list[float]]:  # fmt: skip
    """Each rival's time in each round. A change in the machine's load falls on all alike. They must be warm.

    A rival that has used its `budget` of seconds sits out the later rounds, but gets at least three.
    """
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, run in rivals.items():
            if len(times[name]) < 3 or sum(times[name]) < budget:
                times[name].append(seconds(run))
    return times


def median_seconds(
    rivals: Mapping[str, Run], rounds: int = _ROUNDS, seconds: Callable[[Run], float] = wall_seconds
) -> dict[str, float]:
    return {name: statistics.median(times) for name, times in take_turns(rivals, rounds, seconds).items()}


class Ratio(NamedTuple):
    """How many times as fast one rival was as another, over the rounds that both took part in."""

    median: float
    least: float
    most: float

    @classmethod
    def of(cls, own_seconds: Sequence[float], other_seconds: Sequence[float]) -> "Ratio":
        ratios = [other / own for own, other in zip(own_seconds, other_seconds, strict=False)]
        return cls(statistics.median(ratios), min(ratios), max(ratios))

    def __str__(self) -> str:
        return f"{self.median:.2f}x ({self.least:.2f} to {self.most:.2f})"


def beyond_cache_bytes() -> int:
    """A working set this large does not stay in the processor's cache."""
    sizes = _CPU_CACHES.glob("index*/size")
    largest = max((int(size.read_text().strip().removesuffix("K")) << 10 for size in sizes), default=0)
    return max(_LEAST_WORKING_SET, 4 * largest)


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())


class Timings(NamedTuple):
    """What was measured in each round."""

    turns: dict[str, list[float]]  # Seconds.
    bandwidths: list[float]
    peaks: list[float]  # Operations a second.
    arithmetic: str  # What the second limit is called.

    @property
    def seconds(self) -> dict[str, float]:
        return {name: statistics.median(times) for name, times in self.turns.items()}

    @property
    def bytes_per_second(self) -> float:
        return statistics.median(self.bandwidths)

    @property
    def flops_per_second(self) -> float:
        return statistics.median(self.peaks)

    def per_call(self, calls: int) -> "Timings":
        return self._replace(turns={name: [time / calls for time in times] for name, times in self.turns.items()})

    def ratio(self, name: str, other: str) -> Ratio:
        return Ratio.of(self.turns[name], self.turns[other])

    def share(self, name: str, moved_bytes: int, flops: int = 0) -> str:
        """A rival's share of whichever limit binds."""
        memory = Ratio.of(self.turns[name], [moved_bytes / rate for rate in self.bandwidths]).median
        arithmetic = Ratio.of(self.turns[name], [flops / rate for rate in self.peaks]).median
        return f"{max(memory, arithmetic):.0%} of {'read' if memory >= arithmetic else self.arithmetic}"


class Probe(NamedTuple):
    run: Run
    work: int  # Bytes or operations.


class Machine:
    """A CPU. Its limits drift with its neighbours' load, so the probes run as two more rivals in every comparison."""

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)
        native.load(self.device.type)
        self._probes = dict(zip(("read", "multiply"), self._make_probes(), strict=True))

    @property
    def arithmetic(self) -> str:
        """The unit whose peak is the arithmetic limit."""
        isa = native.select_cpu_isa()
        return "AMX" if isa == "amx" else "BF16" if isa.endswith("bf16") else "FMA"

    def describe(self) -> str:
        return f"{processor_name()}, {torch.get_num_threads()} threads, {native.select_cpu_isa()}"

    def beyond_cache_bytes(self) -> int:
        return beyond_cache_bytes()

    def seconds(self, run: Run) -> float:
        return wall_seconds(run)

    def prepared(self, run: Run) -> Run:
        """Returns the callable to time. On a GPU it replays a graph."""
        return run

    def time(self, rivals: Mapping[str, Run], rounds: int = _ROUNDS, budget: float = _SECONDS_PER_RIVAL) -> Timings:
        probes = {name: probe.run for name, probe in self._probes.items()}
        turns = take_turns({**probes, **rivals}, rounds, self.seconds, budget)
        if rounds < 3:  # A probe is brief, so without a median one hiccup would halve the limit.
            turns |= {name: [time] * rounds for name, time in median_seconds(probes, _ROUNDS, self.seconds).items()}
        bandwidths, peaks = ([probe.work / time for time in turns.pop(name)] for name, probe in self._probes.items())
        return Timings(turns, bandwidths, peaks, self.arithmetic)

    def _make_probes(self) -> tuple[Probe, Probe]:
        probes = torch.ops.fusedops_runtime
        buffer = allocate_bytes(2 * beyond_cache_bytes(), self.device).fill_(1)
        reads = {str(streams): functools.partial(probes.read_probe, buffer, streams) for streams in (1, 2, 4, 8)}
        times = median_seconds(reads, rounds=25)
        read, multiply = reads[min(times, key=times.__getitem__)], functools.partial(probes.multiply_probe, 10**7)
        return Probe(read, read()), Probe(multiply, multiply())
