"""The arguments that the dense and the grouped GEMMs share: their check, and the real values they stand for."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.checker import Checker
from fusedops.dtypes import FLOAT_DTYPES, FP8
from fusedops.ops.autograd import is_under_torch_func
from fusedops.sizes import ceil_div
from fusedops.weights import float8, layout
from fusedops.weights.formats import FORMATS, WeightFormat, scaled
from fusedops.weights.frozen_rows import FrozenRows, can_be_fp8_rows, fp8_rows
from fusedops.weights.packed_weight import PackedWeight

WEIGHT_OPERANDS = "Tensor weight, Tensor? weight_scale, int format, int n, int k, int group, bool frozen"

Weight = Tensor | PackedWeight | FrozenRows


def weight_operands(op: str, weight: Weight) -> tuple[Any, ...]:
    if isinstance(weight, (PackedWeight, FrozenRows)):
        return weight._operands()
    if not isinstance(weight, Tensor):
        Checker(op).fail("weight must be a tensor or a PackedWeight, got ", type(weight).__name__)
    return weight, None, 0, 0, 0, 0, False


class Operands(NamedTuple):
    """`format`, `n`, `k` and `group` describe a packed weight, and are 0 for a plain one."""

    x: Tensor
    x_scale: Tensor | None
    bias: Tensor | None
    weight: Tensor
    weight_scale: Tensor | None
    format: int
    n: int
    k: int
    group: int
    frozen: bool  # Nothing writes the weight any more.

    @property
    def of_weight(self) -> tuple[Any, ...]:
        """The operands that `WEIGHT_OPERANDS` names."""
        return self.weight, self.weight_scale, self.format, self.n, self.k, self.group, self.frozen

    @property
    def default_out_dtype(self) -> torch.dtype:
        return self.x.dtype if self.x.dtype.itemsize > 1 else torch.bfloat16

    def check(self, check: Checker, *, grouped: bool = False) -> list[int]:
        """Returns the shape of the result."""
        x = self.x
        check.that(x.dim() >= 1, "x must have shape [..., K], got []")
        check.dtype("x", x.dtype, (*FLOAT_DTYPES, FP8, torch.int8))
        plain, weight = self.format == WeightFormat.PLAIN, self.weight
        check.that(
            plain or self._is_well_packed(), "weight must be a tensor or a PackedWeight, got malformed packed data"
        )
        shape = weight.shape if plain else (*weight.shape[:-3], self.n, self.k)
        check.that(
            len(shape) == 2 + grouped, "weight must have shape ", "[G, N, K]" if grouped else "[N, K]", ", got ", shape
        )
        weight_dtype = check.dtype("weight", weight.dtype, FLOAT_DTYPES) if plain else FORMATS[self.format].dtype
        n, k = shape[-2:]
        check.shape("x", x, [*x.shape[:-1], k], "K is the inputs of weight")
        if x.dtype.itemsize > 1 and weight_dtype.itemsize > 1:
            check.dtype("weight", weight_dtype, [x.dtype])
        self._x_group(check)
        check.tensor("bias", self.bias, shape[:-1], "the outputs of weight", FLOAT_DTYPES)
        return [*x.shape[:-1], n]

    def _is_well_packed(self) -> bool:
        if self.format not in FORMATS:
            return False
        row, bits, group = FORMATS[self.format], self.weight_scale, self.group
        panels = layout.for_device(self.format, self.weight.device).shape(self.n, self.k)
        if self.weight.shape[-3:] != panels and not self._has_fp8_rows():
            return False
        if bits is None:
            return not row.groups and group == 0
        shape = (*self.weight.shape[:-3], panels[0], row.scale_count(self.k, group), layout.PANEL_WIDTH)
        return group in row.groups and bits.shape == shape and bits.dtype in map(layout.bits_dtype, row.scale_dtypes)

    def _has_fp8_rows(self) -> bool:
        weight = self.weight
        is_fp8 = self.format == WeightFormat.FP8 and weight.dtype == FP8 and weight.shape == (self.n, self.k)
        return is_fp8 and can_be_fp8_rows(self.k, weight.device)

    def _x_group(self, check: Checker) -> int:
        """The inputs that share one of x's scales, or 0 for the whole row."""
        x, x_scale = self.x, self.x_scale
        if x.dtype.itemsize > 1:
            check.that(x_scale is None, "x_scale must be None unless x is 8-bit, got x of ", x.dtype)
            return 0
        if x_scale is None:
            check.fail("x_scale must be given for x of ", x.dtype, ", got None")
        check.dtype("x_scale", x_scale.dtype, [torch.float32])
        *rows, k = x.shape
        for group in (0, 128, 32):
            if x_scale.shape == (*rows, ceil_div(k, group) if group else 1):
                return group
        alternative = (", or one scale for each 32 or 128 of the ", k, " inputs")
        check.fail("x_scale must have shape ", [*rows, 1], *alternative, ", got ", x_scale)

    def real_x(self) -> Tensor:
        x = float8.converted(self.x, torch.float32) if self.x.dtype == FP8 else self.x
        return scaled(x, self.x_scale, self._x_group(Checker("gemm")))

    def real_weight(self, which: int | slice = slice(None)) -> Tensor:
        """`which` picks one of a grouped weight's matrices."""
        if self.format == WeightFormat.PLAIN:
            return self.weight[which].float()
        if self.weight_scale is not None and self._has_fp8_rows():
            return fp8_rows(self.weight, self.weight_scale, self.group).real()
        words = layout.for_device(self.format, self.weight.device)
        scale_bits = None if self.weight_scale is None else self.weight_scale[which]
        return layout.Packed(words, self.weight[which], scale_bits, self.n, self.k, self.group).unpack().real()

    def product(self) -> Tensor:
        product = self.real_x() @ self.real_weight().T
        return product if self.bias is None else product + self.bias.float()

    def save(self, ctx: Any, op: str, *others: Tensor, recomputes: bool = False) -> None:
        """Keeps what the backward pass needs, which is everything if it `recomputes` the product."""
        if self.x_scale is not None and (self.x.requires_grad or self.x_scale.requires_grad):
            raise RuntimeError(f"{op}: gives no gradient for 8-bit x or x_scale, but one requires grad; detach it")
        # Otherwise x serves only the weight's gradient, so a frozen weight keeps no activation alive.
        # Under `vmap`, a tensor does not show whether it requires grad.
        x = self.x if recomputes or self.weight.requires_grad or is_under_torch_func() else None
        bias = self.bias if recomputes else None
        ctx.save_for_backward(x, self.x_scale, bias, self.weight, self.weight_scale, *others)
        ctx.description = self[5:]
        ctx.dtype = self.x.dtype if self.x_scale is None else torch.float32  # The gradients' products are in this.

    @staticmethod
    def saved(ctx: Any) -> tuple["Operands", tuple[Tensor, ...]]:
        tensors = ctx.saved_tensors
        return Operands(*tensors[:5], *ctx.description), tensors[5:]
