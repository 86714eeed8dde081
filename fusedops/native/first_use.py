"""The check on first use: which kernels give right results on the user's GPU, and which of them is fastest.

A kernel that fails may hang or spoil the CUDA context, so a child process runs the check, and this one only watches it.
The child's program is `fusedops.gpu_check`.
"""

import dataclasses
import functools
import hashlib
import json
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import torch

from fusedops.checker import is_strict
from fusedops.native import build, forking, gpu, recipe

# The suite that has the C++ library and its tables. Each other table is checked only when it is first used, since
# Triton takes its time to compile.
LIBRARY = "library"
# That suite's first jobs. The rest are named "table/entry".
GENERAL, LEAN, LEAN_PLANES, LEAN_CACHE_WRITE = "general kernels", "lean kernels", "lean planes", "lean cache write"

_PACKAGE = Path(__file__).resolve().parents[1]
_DEFAULT_SECONDS, _POLL_SECONDS = 180.0, 0.05
_checking = forking.new_lock()


class KernelWarning(UserWarning):
    """A kernel failed its check on this GPU, or could not be checked, and is left out."""


@dataclasses.dataclass
class Verdict:
    """An entry that has not passed never runs, unless it is the last of its table."""

    passed: list[str] = dataclasses.field(default_factory=list)
    unused: list[str] = dataclasses.field(default_factory=list)  # This GPU cannot run them, which is no fault.
    faults: dict[str, str] = dataclasses.field(default_factory=dict)
    rankings: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # By contest, the fastest entry first.
    shapes: dict[str, list[int]] = dataclasses.field(default_factory=dict)  # The Hopper GEMM's best, by contest.
    running: str | None = None
    is_complete: bool = False

    @staticmethod
    def read(path: Path) -> "Verdict":
        try:
            return Verdict(**json.loads(path.read_text()))
        except (FileNotFoundError, ValueError, TypeError):
            return Verdict()

    def write(self, path: Path) -> None:
        path.with_suffix(".part").write_text(json.dumps(dataclasses.asdict(self), indent=1))
        path.with_suffix(".part").replace(path)

    def has_settled(self, job: str) -> bool:
        return job in self.passed or job in self.unused or job in self.faults


def seconds_allowed() -> float:
    """For each job. With 0, nothing is checked or timed, and every kernel is trusted."""
    setting = os.environ.get("FUSEDOPS_GPU_CHECK") or _DEFAULT_SECONDS
    try:
        if float(setting) >= 0:
            return float(setting)
    except ValueError:
        pass
    raise ValueError(f"FUSEDOPS_GPU_CHECK must be a number of seconds, or 0 for no check, got {setting!r}")


def verdict(suite: str) -> Verdict | None:
    """What holds on all the visible GPUs, or None if there is no check. A fault gives one warning, or else an error."""
    return _verdict(suite) if seconds_allowed() else None


@functools.cache
def _verdict(suite: str) -> Verdict | None:
    if not torch.cuda.device_count():  # The library is only being built.
        return None
    # One GPU stands for all of its name, and this process's own is preferred.
    indices = [*range(torch.cuda.device_count()), torch.cuda.current_device()]
    by_name = {torch.cuda.get_device_properties(index).name: index for index in indices}
    with _checking:
        verdicts = [_check(suite, path_of(suite, name), index) for name, index in by_name.items()]
    merged = Verdict(is_complete=all(each.is_complete for each in verdicts))
    for each in verdicts:
        merged.faults |= each.faults
        merged.rankings |= each.rankings
        merged.shapes |= each.shapes
    merged.passed = sorted({job for each in verdicts for job in each.passed} - set(merged.faults))
    if merged.faults:
        faults = "; ".join(f"{job} ({why})" for job, why in merged.faults.items())
        files = " and ".join(str(path_of(suite, name).with_suffix(".*")) for name in by_name)
        message = (
            f"these failed their check on this GPU: {faults}. Please send us {files}, and what `fusedops info` prints"
        )
        if is_strict():
            raise build.BuildError(message)
        warnings.warn(f"fusedops leaves some kernels out, because {message}", KernelWarning, 2)
    return merged


def path_of(suite: str, gpu_name: str) -> Path:
    """Where the verdict is cached. The child's output goes beside it."""
    digest = hashlib.sha256(f"{gpu_name} {torch.__version__} {recipe.Recipe('sm90').library_name()}".encode())
    for folder in ("gpu", "gpu_check"):
        for source in sorted((_PACKAGE / folder).rglob("*.py")):
            digest.update(source.read_bytes())
    return build.cache_root() / f"{recipe.Recipe(gpu.backend()).library_name()}_{suite}_{digest.hexdigest()[:8]}.json"


def _check(suite: str, path: Path, index: int) -> Verdict:
    """A child ends at its first fault, and the next one goes on from there."""
    if (found := Verdict.read(path)).is_complete:
        return found
    try:
        with build.exclusive(path.with_suffix(".lock"), "checking the kernels"):
            if not (found := Verdict.read(path)).is_complete:
                build.say(f"checking the {suite} kernels on this GPU; this happens once")
            while not found.is_complete:
                found.running = None
                found.write(path)
                if suite == LIBRARY:
                    hopper_library()  # It is built here, so that the build has no time limit.
                ending = _watch_child(suite, path, index)
                found = Verdict.read(path)
                if found.running is not None:
                    found.faults[found.running] = ending
                elif not found.is_complete:
                    # No kernel is to blame, as when the GPU's memory is full, so the next process tries again.
                    found.faults["the check itself"] = ending
                    break
    except OSError as error:
        found.faults["the check itself"] = f"{error}; set FUSEDOPS_CACHE_DIR"
    return found


def _watch_child(suite: str, path: Path, index: int) -> str:
    """Returns how it ended, which is the last line that it printed unless it had to be stopped."""
    environment = os.environ | {
        "FUSEDOPS_GPU_CHECK": "0",
        "FUSEDOPS_STRICT": "1",
        "FUSEDOPS_CACHE_DIR": str(build.cache_root()),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    command = [sys.executable, "-m", "fusedops.gpu_check", suite, str(path), str(index)]
    log, job, waited = path.with_suffix(".log"), None, 0.0
    with open(log, "ab") as output:
        start = output.tell()
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment, cwd=_PACKAGE.parent
        )
    try:
        while child.poll() is None:
            time.sleep(_POLL_SECONDS)
            waited += _POLL_SECONDS  # A clock would also count the time for which both processes are suspended.
            if (running := Verdict.read(path).running) != job:
                job, waited = running, 0.0
            limit = seconds_allowed() if job else max(seconds_allowed(), _DEFAULT_SECONDS)
            if waited > limit:
                return f"no answer in {limit:g} s"
    finally:
        child.kill()
        child.wait()
    lines = log.read_bytes()[start:].decode(errors="replace").strip().splitlines()
    return lines[-1] if lines and child.returncode >= 0 else f"its process ended with status {child.returncode}"


@functools.cache
def _built_for_hopper() -> Path | str:
    try:
        return build.load_cached(recipe.Recipe("sm90"))
    except (build.BuildError, OSError) as error:
        return str(error)


def hopper_library() -> Path | str:
    """The library of the kernels that only Hopper runs, or else why there is none. It is built if need be."""
    has_hopper = any(gpu.is_hopper(torch.device("cuda", index)) for index in range(torch.cuda.device_count()))
    return _built_for_hopper() if has_hopper else "no visible GPU has compute capability 9.0"
