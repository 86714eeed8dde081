"""The jobs of each suite. A job raises if it finds a fault, and returns False if this GPU has no use for it."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from fusedops import gpu, native
from fusedops.gpu import hopper
from fusedops.gpu_check import timing, training_trials, trials
from fusedops.gpu_check.comparison import Trial, compare, expected_of, last_entries, results_of
from fusedops.native.first_use import GENERAL, LEAN, LEAN_CACHE_WRITE, LEAN_PLANES, LIBRARY, Verdict

TRIALS = trials.BY_TABLE | training_trials.BY_TABLE

# Every height of tile, with and without a split of K, and with long and short rings of stages.
_HOPPER_SHAPES = (
    hopper.Shape(32, 4, 1, 1), hopper.Shape(64, 1, 0, 2), hopper.Shape(128, 3, 0, 1), hopper.Shape(256, 2, 0, 1),
)  # fmt: skip


def run(suite: str, path: Path, device: torch.device) -> None:
    """It ends at the first fault, since that may have spoiled the CUDA context. The parent then blames the job."""
    verdict = Verdict.read(path)
    if suite == LIBRARY:
        native.load("cuda")
    torch.ones(1, device=device).tolist()  # If the GPU cannot be used at all, no kernel is to blame.
    for name, job in jobs_of(suite, verdict, device):
        if verdict.has_settled(name):
            continue
        verdict.running = name
        verdict.write(path)
        try:
            (verdict.passed if job() else verdict.unused).append(name)
        except torch.OutOfMemoryError:
            verdict.running = None
            verdict.write(path)
            sys.exit("the GPU has too little free memory")
    verdict.running, verdict.is_complete = None, True
    verdict.write(path)


def jobs_of(suite: str, verdict: Verdict, device: torch.device) -> Iterator[tuple[str, Callable[[], bool]]]:
    if suite == LIBRARY:
        yield GENERAL, functools.partial(_check_kernels, trials.OF_EVERY_KERNEL, device, False, False, False)
        if GENERAL in verdict.faults:
            return
        yield LEAN, functools.partial(_check_kernels, trials.OF_LEAN_KERNELS, device, True, False, False)
        if LEAN in verdict.passed:
            yield LEAN_PLANES, functools.partial(_check_kernels, trials.OF_PLANES, device, True, True, False)
            yield LEAN_CACHE_WRITE, functools.partial(_check_kernels, trials.OF_CACHE_WRITE, device, True, False, True)
        native.apply_verdict(verdict)
    for table in gpu.TABLES.values():
        for entry in table.entries if table.suite == suite else ():
            if entry != table.last.name:
                yield f"{table.name}/{entry}", functools.partial(_check_entry, table.name, entry, device)
    if suite == LIBRARY:
        yield "timing of the GEMMs", functools.partial(timing.time_gemms, verdict, device)
        yield "timing of attention", functools.partial(timing.time_attention, verdict, device)


def _check_kernels(chosen: Sequence[Trial], device: torch.device, *lean_kernels: bool) -> bool:
    torch.ops.fusedops_gpu_runtime.allow_lean_kernels(*lean_kernels)
    for trial in chosen:
        with last_entries():
            compare(results_of(trial, device), expected_of(trial, device))
    return True


def _check_entry(table: str, entry: str, device: torch.device) -> bool:
    has_run = False
    for trial in TRIALS[table]:
        for shape in _HOPPER_SHAPES if entry == hopper.ENTRY.name else (None,):
            before = gpu.launches[table, entry]
            with (
                last_entries(),
                gpu.forced(table, entry),
                hopper.forced_shape(shape) if shape else contextlib.nullcontext(),
            ):
                results = results_of(trial, device)
            if gpu.launches[table, entry] == before:
                break
            compare(results, expected_of(trial, device))
            has_run = True
    return has_run
