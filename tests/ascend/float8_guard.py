"""PyTorch has no FP8 kernels for the 910B, so the emulator refuses them too."""

import inspect
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fusedops.native import recipe

_PACKAGES = tuple(str(recipe.ROOT / name) for name in ("fusedops", "kernels_ascend"))
# Code that works on the CPU whatever the model's device: a checkpoint's readers, and the conversion that goes there.
_ON_THE_CPU = ("checkpoints", "stored", "converted")


class RefuseFloat8Kernels(TorchDispatchMode):
    """Where the package calls them. A test's own tensors are on the CPU."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.namespace == "aten" and not function.is_view and "empty" not in function.name():
            tensors = (leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor))
            if any(tensor.dtype == torch.float8_e4m3fn for tensor in tensors) and (caller := _our_caller()):
                raise NotImplementedError(f"the 910B has no float8 {function.name()}, which {caller} calls")
        return result


def _our_caller():
    frame = inspect.currentframe()
    while frame and (
        "site-packages" in frame.f_code.co_filename or frame.f_code.co_name in ("_our_caller", "__torch_dispatch__")
    ):
        frame = frame.f_back
    path, name = Path(frame.f_code.co_filename), frame.f_code.co_name
    is_ours = str(path).startswith(_PACKAGES) and not {path.parent.name, name} & set(_ON_THE_CPU)
    return is_ours and f"{path.name}:{frame.f_lineno}"
