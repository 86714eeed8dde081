"""Says where an op of ours is at least as fast as the PyTorch code that it would replace.

A patched layer asks on every call, since a model may be moved or cast after it is patched.
"""

import functools
import importlib.util
from typing import Any

import torch
from torch import Tensor

from fusedops.dtypes import FLOAT_DTYPES
from fusedops.gpu import delta_rule, grouped_wgrad, packed_attention
from fusedops.ops import autocast
from fusedops.ops.composition import torch_lacks_a_fast_gemm

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# Up to here a GEMM is bound by memory, which our kernel reads faster than a BLAS does.
_FEW_ROWS = 16
_FEW_ROWS_FOR_AN_EXPERT = 32
# On shorter rows a GPU's attention takes less time than the host needs to read the mask.
_LONG_ROW = 1024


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
    if torch.compiler.is_compiling() or not (x.is_cpu or x.is_cuda):
        return False
    dtype = autocast.dtype_for(x) or x.dtype
    if x.is_cuda:  # Both then make the same calls to the vendor, and ours makes fewer passes between them.
        has_many_rows = rows_for_an_expert >= grouped_wgrad.LEAST_GROUP_ROWS
        return has_many_rows and grouped_wgrad.has_library(x.device, dtype, weight.shape[0], weight.shape[1:])
    if dtype == torch.float32 or torch_lacks_a_fast_gemm(dtype):
        return True
    return not records_gradients(x, weight) and rows_for_an_expert <= _FEW_ROWS_FOR_AN_EXPERT


def has_flash_kernel(like: Tensor, *, has_sinks: bool) -> bool:
    return packed_attention.can_serve(like, 1, 1, has_sinks, 1.0)


def beats_masked_attention(q: Tensor, window: int | None, *, is_packed: bool, has_sinks: bool) -> bool:
    """On a GPU, where the flash kernel skips most keys, or where transformers would store all the scores."""
    if torch.compiler.is_compiling() or q.shape[2] < _LONG_ROW or not has_flash_kernel(q, has_sinks=has_sinks):
        return False
    return is_packed or has_sinks or (window is not None and 2 * window <= q.shape[2])


def has_flash_linear_attention(q: Tensor) -> bool:
    return q.is_cuda and _HAS_FLASH_LINEAR_ATTENTION


def beats_stock_delta_rule(q: Tensor) -> bool:
    """transformers has the rule in plain PyTorch, and on a GPU takes flash-linear-attention's if it can.

    A GPU's backward pass is fast only in the chunked kernels.
    """
    if not q.is_cuda or has_flash_linear_attention(q):
        return q.is_cpu
    return not records_gradients(q) or delta_rule.has_chunks(q.dtype, q.shape[-1])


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
