"""Says where an op of ours is at least as fast as the PyTorch code that it would replace.

A patched layer asks on every call, since a model may be moved or cast after it is patched.
"""

import functools
import importlib.util
from typing import Any

import torch
from torch import Tensor

from fusedops.dtypes import FLOAT_DTYPES
from fusedops.ops.composition import torch_lacks_a_fast_gemm

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# Up to here a GEMM is bound by memory, which our kernel reads faster than a BLAS does.
_FEW_ROWS = 16
_FEW_ROWS_FOR_AN_EXPERT = 32


def are_plain(*tensors: Any) -> bool:
    """A subclass, such as DTensor, gives operations a meaning of its own."""
    return all(type(tensor) in _PLAIN_TYPES and tensor.dtype in FLOAT_DTYPES for tensor in tensors)


def records_gradients(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def fuses_elementwise(x: Tensor, *others: Tensor) -> bool:
    """For norms, RoPE and gated activations. A compiler fuses their formulas itself, and with their neighbours."""
    return not torch.compiler.is_compiling() and are_plain(x, *others) and (x.is_cpu or x.is_cuda)


def beats_blas(x: Tensor, weight: Tensor) -> bool:
    """For a plain weight while decoding. On a GPU the host sets the pace, and `F.linear` is the cheaper call."""
    if torch.compiler.is_compiling() or not (x.is_cpu and are_plain(x, weight)) or records_gradients(x, weight):
        return False
    return x.dtype == weight.dtype and x.numel() <= _FEW_ROWS * weight.shape[1] and weight.stride(1) == 1


def beats_grouped_mm(x: Tensor, weight: Tensor, rows_for_an_expert: float) -> bool:
    """For plain experts. With a 16-bit unit, PyTorch's GEMM leads in training and on many rows."""
    if torch.compiler.is_compiling() or not x.is_cpu:
        return False
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
    if dtype == torch.float32 or torch_lacks_a_fast_gemm(dtype):
        return True
    return not records_gradients(x, weight) and rows_for_an_expert <= _FEW_ROWS_FOR_AN_EXPERT


def beats_stock_delta_rule(q: Tensor) -> bool:
    """transformers has the rule in plain PyTorch, and on a GPU takes flash-linear-attention's if it can."""
    return q.is_cpu or (q.is_cuda and not _HAS_FLASH_LINEAR_ATTENTION)


_HAS_FLASH_LINEAR_ATTENTION = importlib.util.find_spec("fla") is not None


def example_input(module: torch.nn.Module) -> Tensor:
    """An empty tensor with the device and the dtype of the module's weights, for `explain`."""
    weight = next(module.parameters(), torch.empty(0))
    return torch.empty(0, dtype=weight.dtype, device=weight.device)


def why_slower(beats: Any, module: torch.nn.Module) -> str | None:
    like = example_input(module)
    place = f"{str(like.dtype).removeprefix('torch.')} on {like.device.type}"
    return None if are_plain(like) and beats(like) else f"ours is not known to be as fast in {place}"


why_not_elementwise = functools.partial(why_slower, fuses_elementwise)
