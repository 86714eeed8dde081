"""Which GPU kernels this build of torch needs, and whether its devices and toolkit can take them."""

import os
from pathlib import Path

import torch

from fusedops.native import recipe

_LEAST_CAPABILITY = (8, 0)
_AMD_TARGETS = ("gfx90a", "gfx942", "gfx950")


def backend() -> str:
    """A ROCm build of torch calls its devices CUDA too."""
    return "hip" if torch.version.hip else "cuda"


def _visible_architectures() -> list[str]:
    devices = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return sorted({d.gcnArchName.partition(":")[0] if torch.version.hip else f"{d.major}.{d.minor}" for d in devices})


def architectures() -> str:
    """What torch will compile for. It is empty when there is nothing to go by."""
    return os.environ.get(recipe.ARCHITECTURE_VARIABLES[backend()]) or " ".join(_visible_architectures())


def why_unsupported() -> str | None:
    """Kernels are registered for all of a process's GPUs at once, so every visible one must run them."""
    if not (torch.version.cuda or torch.version.hip):
        return "this build of torch has no GPU support"
    for name in _visible_architectures():
        if torch.version.hip and name not in _AMD_TARGETS:
            return f"the HIP kernels need {', '.join(_AMD_TARGETS)}, and a visible GPU is {name}"
        if not torch.version.hip and tuple(map(int, name.split("."))) < _LEAST_CAPABILITY:
            return f"the CUDA kernels need compute capability 8.0 or later, and a visible GPU has {name}"
    if not architectures():
        return f"no GPU is visible, and {recipe.ARCHITECTURE_VARIABLES[backend()]} names none to build for"
    return None


def is_hopper(device: torch.device) -> bool:
    properties = torch.cuda.get_device_properties(device)
    return not torch.version.hip and (properties.major, properties.minor) == (9, 0)


def compiler() -> Path | None:
    """The one that torch would use."""
    from torch.utils import cpp_extension  # Slow to import.

    home, name = (cpp_extension.ROCM_HOME, "hipcc") if torch.version.hip else (cpp_extension.CUDA_HOME, "nvcc")
    return Path(home, "bin", name) if home else None


def settle_writes(device: torch.device) -> None:
    """Makes what the stream has written so far safe for a lean kernel to read before it waits.

    A lean kernel may start before the writes of the kernel just ahead of it are visible. An ordinary kernel may not,
    so this puts one in between.
    """
    if device.type == "cuda":
        torch.ones(1, device=device)
