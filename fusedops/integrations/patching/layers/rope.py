"""Stands in for a family's `apply_rotary_pos_emb`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.integrations.patching import probing, speed
from fusedops.ops import autocast
from fusedops.ops.rope import rope_repeat
from fusedops.ops.rotary import rotated


class _Formula(NamedTuple):
    rotary_dim: int
    interleaved: bool
    columns: int  # So many of the first columns of cos and sin are read.


def apply_rope(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if len(args) != 4 or kwargs not in ({}, {"unsqueeze_dim": 1}) or not speed.fuses_elementwise(*args):
        return stock(*args, **kwargs)
    q, k, cos, sin = args
    if not _fit(q, k, cos, sin) or (formula := find_formula(stock, q.shape[3], cos.shape[2], **kwargs)) is None:
        return stock(*args, **kwargs)
    rotary_dim, interleaved, columns = formula
    if columns < cos.shape[2]:
        cos, sin = cos[..., :columns], sin[..., :columns]
    return rope_repeat(q, k, None, cos, sin, rotary_dim=rotary_dim, interleaved=interleaved, repeat=False)[:2]


def _fit(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    if not (q.dim() == k.dim() == 4 and cos.dim() == 3 and cos.shape == sin.shape):
        return False
    shapes_fit = (
        q.shape[2:] == k.shape[2:] and len(q) == len(k) and cos.shape[1] == q.shape[2] and len(cos) in (1, len(q))
    )
    dtypes_fit = q.dtype == k.dtype and cos.dtype == sin.dtype and cos.dtype in (q.dtype, torch.float32)
    return shapes_fit and (dtypes_fit or autocast.dtype_for(q) is not None) and not speed.records_gradients(cos, sin)


@functools.cache
def find_formula(stock: Callable[..., Any], head_dim: int, width: int, **options: int) -> _Formula | None:
    """`width` is that of cos and sin, which have a column for each rotated feature or for each pair."""
    with probing.probe():
        q, k = torch.randn(2, 2, 3, 5, head_dim, dtype=torch.float32)
        cos, sin = torch.randn(2, 2, 5, width, dtype=torch.float32)
        results = stock(q.clone(), k.clone(), cos, sin, **options)
        for rotary_dim, columns in ((width, width), (width, width // 2), (2 * width, width)):
            for interleaved in (False, True) if rotary_dim <= head_dim and rotary_dim % 2 == 0 else ():
                tables = cos[:, None, :, :columns], sin[:, None, :, :columns]
                expected = (rotated(each, *tables, rotary_dim, interleaved) for each in (q, k))
                if all(probing.agree(*pair) for pair in zip(results, expected, strict=True)):
                    return _Formula(rotary_dim, interleaved, columns)
    return None


def why_left(stock: Callable[..., Any], module: torch.nn.Module) -> str | None:
    # With this setting, latent attention calls another function, which also reorders the features.
    is_bypassed = getattr(getattr(module, "config", None), "rope_interleave", False)
    if is_bypassed or not any(find_formula(stock, 16, width) for width in (16, 8)):
        return "its formula is not one that `rope_repeat` has"
    return speed.why_not_elementwise(module)
