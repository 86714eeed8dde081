"""The rotation that rope_repeat and qk_norm_rope_cache share: its check and its formula."""

import torch
from torch import Tensor

from fusedops.checker import Checker


def check_rotary(check: Checker, q: Tensor, cos: Tensor, sin: Tensor, batch: int, rotary_dim: int | None) -> None:
    """The length of the tables is left to the caller."""
    head_dim = q.shape[-1]
    dim = head_dim if rotary_dim is None else rotary_dim
    if not (0 <= dim <= head_dim and dim % 2 == 0):
        check.fail("rotary_dim (by default D) must be even and at most ", head_dim, ", got ", dim)
    if not (cos.dim() == 2 or (cos.dim() == 3 and cos.shape[0] in (1, batch))):
        check.fail("cos must have shape [S, W] or [", batch, ", S, W], got ", cos)
    width = cos.shape[-1]
    if dim not in (width, 2 * width):
        check.fail(
            "cos must have width ", dim, " (a value per feature) or ", dim // 2, " (a value per pair), got ", width
        )
    check.dtype("cos", cos.dtype, [torch.float32, q.dtype])
    check.tensor("sin", sin, cos.shape, "that of cos", [cos.dtype])


def rotated(
    x: Tensor, cos: Tensor, sin: Tensor, rotary_dim: int | None, interleaved: bool, *, transposed: bool = False
) -> Tensor:
    """In fp32, with tables that broadcast against `x`. `transposed` maps a gradient back through it."""
    dim = x.shape[-1] if rotary_dim is None else rotary_dim
    pair_shape, pair_axis = ((dim // 2, 2), -1) if interleaved else ((2, dim // 2), -2)

    def per_feature(table: Tensor) -> Tensor:
        table = table.float()
        return table if table.shape[-1] == dim else torch.stack([table, table], pair_axis).flatten(-2)

    def turn(features: Tensor) -> Tensor:
        first, second = features.unflatten(-1, pair_shape).unbind(pair_axis)
        return torch.stack([-second, first], pair_axis).flatten(-2)

    turned, kept = x[..., :dim].float(), x[..., dim:].float()
    crossed = -turn(turned * per_feature(sin)) if transposed else turn(turned) * per_feature(sin)
    return torch.cat([turned * per_feature(cos) + crossed, kept], -1)
