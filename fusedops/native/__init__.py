"""Loads the native library, which registers its kernels with torch's dispatcher."""

import functools
import sys
import threading
from pathlib import Path

import torch

from fusedops.native import build, recipe

_loading = threading.Lock()


def installed_library() -> Path | None:
    """The library that was built at install time, if there is one for these sources."""
    path = Path(__file__).with_name(f"{recipe.library_name()}.so")
    return path if path.exists() else None


def load() -> Path:
    """Loads the library, building it if need be, and returns its path. Raises BuildError if it cannot."""
    with _loading:
        outcome = _load_once()
    if isinstance(outcome, str):
        raise build.BuildError(outcome)
    return outcome


@functools.cache
def _load_once() -> Path | str:
    """A failure is kept too, as its reason, so that a fallback does not retry the build on every call."""
    if sys.platform == "win32":
        return "the kernels do not build on Windows"
    try:
        if installed := installed_library():
            torch.ops.load_library(str(installed))
            return installed
        return build.load_cached()
    except build.BuildError as error:
        return str(error)
    except OSError as error:
        return f"{error}: {error.__cause__}" if error.__cause__ else str(error)


def why_no_kernels(device_type: str) -> str | None:
    """None if native kernels serve this type of device."""
    if device_type != "cpu":
        return f"there are no {device_type} kernels"
    try:
        load()
    except build.BuildError as error:
        return str(error)
    return None


def select_cpu_isa() -> str:
    """Has the CPU kernels read FUSEDOPS_CPU_ISA again, and returns the instruction set that they now use."""
    load()
    return torch.ops.fusedops_runtime.select_cpu_isa()
