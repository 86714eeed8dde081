"""The three GEMM ops: x times the transposed weight, with bias and residual added in the epilogue."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.ops import layout
from fusedops.ops.checker import FLOAT_DTYPES, FP8, Checker, ceil_div
from fusedops.ops.layout import LAYOUTS, PANEL_WIDTH, WeightFormat
from fusedops.ops.packed_weight import PackedWeight, dequantise
from fusedops.ops.registry import define, refuse_gradients, with_gradient
from fusedops.ops.writes import is_view_under_compile, mark_written


def preshuffle_gemm(
    x: Tensor,
    weight: Tensor | PackedWeight,
    *,
    x_scale: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`x @ weight.T + bias`, summed in fp32.

    Args:
        x: `[..., K]`, in bf16, fp16 or fp32, or with `x_scale` in e4m3fn or int8.
        weight: `[N, K]`, plain or packed. Unquantised, it has the dtype of `x`, unless `x` is 8-bit.
        x_scale: fp32 `[..., 1]`, or `[..., ceil(K/G)]` for groups of 32 or 128.
        bias: `[N]`, in any float dtype.
        out_dtype: by default that of `x`, or bf16 for 8-bit `x`. `torch.float32` gives the sums unrounded.
    """
    return _preshuffle_gemm(out_dtype, x, x_scale, bias, *_weight_operands("preshuffle_gemm", weight))


def out_proj_residual(
    x: Tensor,
    weight: Tensor | PackedWeight,
    residual: Tensor,
    *,
    x_scale: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`x @ weight.T + bias + residual`, rounded once.

    `residual` is `[..., N]` in any float dtype, which is also the default `out_dtype`. The other arguments are
    those of `preshuffle_gemm`.
    """
    return _out_proj_residual(residual, out_dtype, x, x_scale, bias, *_weight_operands("out_proj_residual", weight))


def down_proj_writeback(
    x: Tensor,
    weight: Tensor | PackedWeight,
    residual: Tensor,
    out: Tensor | None = None,
    *,
    x_scale: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Writes `x @ weight.T + bias + residual` into `out`, or else into `residual`, and returns that tensor.

    `out` may be a view and may have its own float dtype. It must not overlap `x` or `weight`.
    """
    operands = _weight_operands("down_proj_writeback", weight)
    refuse_gradients("down_proj_writeback", x, operands[0], residual, out, x_scale, bias)
    target = residual if out is None else out
    if is_view_under_compile(target):
        Checker("down_proj_writeback").shape("out", target, residual.shape, _OUTPUT_SHAPE)
        return target.copy_(_out_proj_residual(residual, target.dtype, x, x_scale, bias, *operands))
    _down_proj_writeback(target, None if target is residual else residual, x, x_scale, bias, *operands)
    mark_written(target)
    return target


def _weight_operands(op: str, weight: Tensor | PackedWeight) -> tuple[Any, ...]:
    if isinstance(weight, PackedWeight):
        return weight._operands()
    if not isinstance(weight, Tensor):
        Checker(op).fail("weight must be a tensor or a PackedWeight, got ", type(weight).__name__)
    return weight, None, 0, 0, 0, 0


_OUTPUT_SHAPE = "the rows of x, the outputs of weight"
_OPERANDS = (
    "Tensor x, Tensor? x_scale, Tensor? bias, Tensor weight, Tensor? weight_scale, int format, int n, int k, int group"
)


class _Operands(NamedTuple):
    """The arguments that all three schemas end with. The last five describe a packed weight."""

    x: Tensor
    x_scale: Tensor | None
    bias: Tensor | None
    weight: Tensor
    weight_scale: Tensor | None
    format: int
    n: int
    k: int
    group: int

    def check(self, check: Checker) -> list[int]:
        """Returns the shape of the result."""
        x = self.x
        check.that(x.dim() >= 1, "x must have shape [..., K], got []")
        check.dtype("x", x.dtype, (*FLOAT_DTYPES, FP8, torch.int8))
        if self.format == WeightFormat.PLAIN:
            check.rank("weight", self.weight, 2, "[N, K]")
            weight_dtype = check.dtype("weight", self.weight.dtype, FLOAT_DTYPES)
            n, k = self.weight.shape
        else:
            check.that(self._is_well_packed(), "weight must be a tensor or a PackedWeight, got malformed packed data")
            weight_dtype, n, k = LAYOUTS[self.format].dtype, self.n, self.k
        check.shape("x", x, [*x.shape[:-1], k], "K is the inputs of weight")
        if x.dtype.itemsize > 1 and weight_dtype.itemsize > 1:
            check.dtype("weight", weight_dtype, [x.dtype])
        self._x_group(check)
        check.tensor("bias", self.bias, [n], "the outputs of weight", FLOAT_DTYPES)
        return [*x.shape[:-1], n]

    def _is_well_packed(self) -> bool:
        if self.format not in LAYOUTS:
            return False
        words, panels = LAYOUTS[self.format], ceil_div(self.n, PANEL_WIDTH)
        scale_shape = (panels, ceil_div(self.k, self.group) if self.group else 1, PANEL_WIDTH)
        given_scale_shape = None if self.weight_scale is None else self.weight_scale.shape
        return self.weight.shape == (panels, words.panel_bytes(self.k)) and given_scale_shape == (
            scale_shape if words.bits <= 8 else None
        )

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
        return layout.scaled(self.x, self.x_scale, self._x_group(Checker("gemm")))

    def real_weight(self) -> Tensor:
        return dequantise(self.weight, self.weight_scale, self.format, self.n, self.k, self.group)

    def product(self) -> Tensor:
        product = self.real_x() @ self.real_weight().T
        return product if self.bias is None else product + self.bias.float()


def _gemm_fake(out_dtype: torch.dtype | None, *args: Any) -> Tensor:
    check, operands = Checker("preshuffle_gemm"), _Operands(*args)
    shape, x = operands.check(check), operands.x
    return x.new_empty(shape, dtype=check.out_dtype(out_dtype, x.dtype if x.dtype.itemsize > 1 else torch.bfloat16))


def _gemm_reference(out_dtype: torch.dtype | None, *args: Any) -> Tensor:
    return _gemm_fake(out_dtype, *args).copy_(_Operands(*args).product())


def _residual_fake(residual: Tensor, out_dtype: torch.dtype | None, *args: Any) -> Tensor:
    check = Checker("out_proj_residual")
    shape = _Operands(*args).check(check)
    check.tensor("residual", residual, shape, _OUTPUT_SHAPE, FLOAT_DTYPES)
    return residual.new_empty(shape, dtype=check.out_dtype(out_dtype, residual.dtype))


def _residual_reference(residual: Tensor, out_dtype: torch.dtype | None, *args: Any) -> Tensor:
    return _residual_fake(residual, out_dtype, *args).copy_(_Operands(*args).product() + residual.float())


def _writeback_fake(out: Tensor, residual: Tensor | None, *args: Any) -> None:
    """Without `residual`, `out` is the residual, and errors call it that."""
    check = Checker("down_proj_writeback")
    shape = _Operands(*args).check(check)
    check.tensor("residual", residual, shape, _OUTPUT_SHAPE, FLOAT_DTYPES)
    check.tensor("residual" if residual is None else "out", out, shape, _OUTPUT_SHAPE, FLOAT_DTYPES)


def _writeback_reference(out: Tensor, residual: Tensor | None, *args: Any) -> None:
    check, operands = Checker("down_proj_writeback"), _Operands(*args)
    name = "residual" if residual is None else "out"
    check.writable(name, out)
    check.apart(name, out, "x", operands.x)
    check.apart(name, out, "weight", operands.weight)
    out.copy_(operands.product() + (out if residual is None else residual).float())


_preshuffle_gemm = define(f"preshuffle_gemm(ScalarType? out_dtype, {_OPERANDS}) -> Tensor", _gemm_fake, _gemm_reference)
_out_proj_residual = define(
    f"out_proj_residual(Tensor residual, ScalarType? out_dtype, {_OPERANDS}) -> Tensor",
    _residual_fake,
    _residual_reference,
)
_down_proj_writeback = define(
    f"down_proj_writeback(Tensor(a!) out, Tensor? residual, {_OPERANDS}) -> ()", _writeback_fake, _writeback_reference
)


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    count = len(_Operands._fields)
    operands = _Operands(*inputs[-count:])
    if operands.x_scale is not None and (operands.x.requires_grad or operands.x_scale.requires_grad):
        op = "preshuffle_gemm" if len(inputs) == count + 1 else "out_proj_residual"
        raise RuntimeError(f"{op}: gives no gradient for 8-bit x or x_scale, but one requires grad; detach it")
    # x serves only the weight's gradient, so a frozen weight keeps no activation alive.
    x = operands.x if operands.weight.requires_grad else None
    ctx.save_for_backward(x, operands.x_scale, None, operands.weight, operands.weight_scale)
    ctx.description = operands[5:]


def _operand_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """In fp32; autograd rounds each to its input's dtype."""
    operands = _Operands(*ctx.saved_tensors, *ctx.description)
    wants_x, _, wants_bias, wants_weight, *rest = ctx.needs_input_grad[-len(operands) :]
    grad = grad.float()
    grad_rows = grad.unsqueeze(0).flatten(0, -2)
    x_grad = grad @ operands.real_weight() if wants_x else None
    bias_grad = grad_rows.sum(0) if wants_bias else None
    weight_grad = grad_rows.T @ operands.real_x().unsqueeze(0).flatten(0, -2) if wants_weight else None
    return x_grad, None, bias_grad, weight_grad, *[None] * len(rest)


_preshuffle_gemm = with_gradient(
    _preshuffle_gemm, lambda ctx, grad: (None, *_operand_gradients(ctx, grad)), _save_operands
)
_out_proj_residual = with_gradient(
    _out_proj_residual, lambda ctx, grad: (grad, None, *_operand_gradients(ctx, grad)), _save_operands
)
