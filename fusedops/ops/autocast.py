"""Under autocast, each op gives the dtypes that the PyTorch ops which it replaces would."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedops.dtypes import FLOAT_DTYPES
from fusedops.weights.packed_weight import PackedWeight


def dtype_for(x: Any) -> torch.dtype | None:
    """That of matrix products on the device of `x`, or None if autocast is off there."""
    if not torch._C._is_any_autocast_enabled() or not isinstance(x, Tensor) or x.is_meta:
        return None
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else None


def cast(tensor: Any, dtype: torch.dtype) -> Any:
    """Leaves alone whatever is not a tensor of 16 or 32 bits, such as a quantised one."""
    return tensor.to(dtype) if isinstance(tensor, Tensor) and tensor.dtype in FLOAT_DTYPES else tensor


def gemm_operands(x: Tensor, weight: Any, out_dtype: torch.dtype | None) -> tuple[Tensor, Any, torch.dtype | None]:
    """As for `F.linear`. A packed weight cannot be cast, so `x` takes its dtype, and only the result is autocast's."""
    if (dtype := dtype_for(x)) is None:
        return x, weight, out_dtype
    is_packed_float = isinstance(weight, PackedWeight) and weight.quant is None
    return cast(x, weight.dtype if is_packed_float else dtype), cast(weight, dtype), out_dtype or dtype


def promoted(*tensors: Any) -> tuple[Any, ...]:
    """For elementwise ops. Autocast leaves a model's tensors in mixed dtypes, which PyTorch's own ops promote."""
    if dtype_for(tensors[0]) is None:
        return tensors
    dtypes = [tensor.dtype for tensor in tensors if isinstance(tensor, Tensor)]
    return tuple(cast(tensor, functools.reduce(torch.promote_types, dtypes)) for tensor in tensors)


def in_fp32(tensor: Any) -> Any:
    """For a router's logits and weights, which must be fp32, but under autocast come from a 16-bit product."""
    return tensor if dtype_for(tensor) is None else cast(tensor, torch.float32)


def attention_query(q: Tensor, k_cache: Tensor) -> tuple[Tensor, torch.dtype | None]:
    """The query in the dtype of the cache, which is never copied, and the dtype that SDPA's result would have."""
    if (dtype := dtype_for(q)) is None:
        return q, None
    return cast(q, k_cache.dtype if k_cache.dtype in FLOAT_DTYPES else dtype), dtype


def without_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    """For code that chooses its own dtypes, whoever calls it."""

    @functools.wraps(function)
    def plain(*args: Any, **kwargs: Any) -> Any:
        with torch._C._DisableAutocast():
            return function(*args, **kwargs)

    return plain
