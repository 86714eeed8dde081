"""Loads the native libraries, which register their kernels with torch's dispatcher."""

import functools
import sys
from pathlib import Path

import torch

from fusedops.native import ascend, build, first_use, forking, gpu, recipe

_loading = forking.new_lock()


def backend_of(device_type: str) -> str:
    return gpu.backend() if device_type == "cuda" else device_type


def installed_library(device_type: str = "cpu") -> Path | None:
    """The library that was built at install time, if there is one for these sources."""
    path = Path(__file__).with_name(f"{recipe.Recipe(backend_of(device_type)).library_name()}.so")
    return path if path.exists() else None


def load(device_type: str = "cpu") -> Path:
    """Loads the library for `"cpu"` or `"cuda"`, building it if need be. Raises BuildError if it cannot."""
    with _loading:
        outcome = _load_once(device_type)
    if isinstance(outcome, str):
        raise build.BuildError(outcome)
    return outcome


@functools.cache
def _load_once(device_type: str) -> Path | str:
    """A failure is kept too, as its reason, so that a fallback does not retry the build on every call."""
    if device_type not in ("cpu", "cuda"):
        return f"there are no {device_type} kernels"
    if sys.platform == "win32":
        return "the kernels do not build on Windows"
    if device_type == "cuda" and (reason := gpu.why_unsupported()):
        return reason
    try:
        if library := installed_library(device_type):
            torch.ops.load_library(str(library))
        library = library or build.load_cached(recipe.Recipe(backend_of(device_type)))
        if device_type == "cuda":
            apply_verdict(first_use.verdict(first_use.LIBRARY))
        return library
    except build.BuildError as error:
        return str(error)
    except OSError as error:
        return f"{error}: {error.__cause__}" if error.__cause__ else str(error)


def apply_verdict(verdict: first_use.Verdict | None) -> None:
    """Lets the GPU's library serve the ops, as far as it has passed the first-use check."""
    runtime = torch.ops.fusedops_gpu_runtime
    if verdict is not None:
        if fault := verdict.faults.get(first_use.GENERAL):
            raise build.BuildError(f"the {gpu.backend().upper()} kernels failed their check on this GPU: {fault}")
        # The newest lean kernels need a pass. The others have run on an H100, and are left out only for a fault.
        newest = (job in verdict.passed for job in (first_use.LEAN_PLANES, first_use.LEAN_CACHE_WRITE))
        runtime.allow_lean_kernels(first_use.LEAN not in verdict.faults, *newest)
    runtime.register_kernels()


def why_no_kernels(device_type: str) -> str | None:
    """None if native kernels serve this type of device."""
    try:
        ascend.launchers() if device_type == "npu" else load(device_type)
    except build.BuildError as error:
        return str(error)
    return None


def select_cpu_isa() -> str:
    """Has the CPU kernels read FUSEDOPS_CPU_ISA again, and returns the instruction set that they now use."""
    load()
    return torch.ops.fusedops_runtime.select_cpu_isa()


def cpu_isas() -> list[str]:
    """The instruction sets that this processor runs, best first."""
    load()
    with torch._C._DisableTorchDispatch():  # A gradient may ask while it is being traced.
        return torch.ops.fusedops_runtime.cpu_isas().split(" or ")
