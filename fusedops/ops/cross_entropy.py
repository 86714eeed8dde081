"""The output head and its loss together, a chunk of tokens at a time, so that the logits are never all held."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.checker import Checker
from fusedops.dtypes import FLOAT_DTYPES, INDEX_DTYPES
from fusedops.ops import autocast, composition
from fusedops.ops.autograd import is_under_torch_func, with_gradient, without_second_derivative
from fusedops.ops.gemm import down_proj_writeback, preshuffle_gemm
from fusedops.ops.gemm_operands import WEIGHT_OPERANDS, Operands, Weight, weight_operands
from fusedops.ops.input_grad import input_grad
from fusedops.weights.packed_weight import preshuffle

_NAME = "linear_cross_entropy"
# Each chunk reads the whole weight and updates its whole gradient, so it needs enough tokens to hide that.
_CPU_CHUNK_TOKENS, _ACCELERATOR_CHUNK_TOKENS = 256, 1024


def linear_cross_entropy(
    x: Tensor, weight: Weight, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """`cross_entropy(x @ weight.T, target)`, in fp32.

    Args:
        x: `[..., H]`.
        weight: `[V, H]`, plain or packed.
        target: `[...]`, from 0 to `V - 1`, or `ignore_index` for a token that has no loss.
        reduction: `"mean"` over the tokens that count, `"sum"`, or `"none"` for a loss in the shape of `target`.
    """
    check = Checker(_NAME)
    check.that(reduction in ("mean", "sum", "none"), "reduction must be mean, sum or none, got ", repr(reduction))
    x, weight, _ = autocast.gemm_operands(x, weight, None)
    operands = weight_operands(_NAME, weight)
    check.dtype("x", x.dtype, FLOAT_DTYPES)
    Operands(x, None, None, *operands).check(check)
    check.tensor("target", target, x.shape[:-1], "the rows of x", INDEX_DTYPES)
    rows, targets = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), target.flatten()
    if reduction == "none":
        return _loss(rows, targets, ignore_index, False, False, False, *operands)[0].view(target.shape)
    # The gradients of a total can be found on the way, while each chunk's logits are at hand.
    wanted = (torch.is_grad_enabled() and each.requires_grad and not is_under_torch_func() for each in (x, operands[0]))
    total, _, _ = _loss(rows, targets, ignore_index, True, *wanted, *operands)
    if reduction == "sum":
        return total
    count = (targets != ignore_index).sum()
    # As in PyTorch, the mean over no tokens is NaN, and its gradient is zero.
    return (total / count.clamp_min(1)).masked_fill(count == 0, math.nan)


class _Results(NamedTuple):
    """The gradients are in fp32, and are empty unless they were asked for."""

    loss: Tensor
    x_grad: Tensor
    weight_grad: Tensor


def _fake(x: Tensor, target: Tensor, _: int, sums: bool, wants_x: bool, wants_weight: bool, *weight: Any) -> _Results:
    shapes = () if sums else target.shape, x.shape if wants_x else (0,), weight[0].shape if wants_weight else (0,)
    return _Results(*(x.new_empty(shape, dtype=torch.float32) for shape in shapes))


def _compute(
    x: Tensor, target: Tensor, ignore_index: int, sums: bool, wants_x: bool, wants_weight: bool, *weight: Any,
    loss_grad: Tensor | None = None,
) -> _Results:  # fmt: skip
    """The gradients are those of the losses' sum, with each loss times its `loss_grad`."""
    _, x_grad, weight_grad = _fake(x, target, ignore_index, sums, wants_x, wants_weight, *weight)
    counts, losses = target != ignore_index, x.new_zeros(len(x), dtype=torch.float32)
    factors = counts.float() if loss_grad is None else loss_grad.float().masked_fill(~counts, 0)
    operands = Operands(x, None, None, *weight)
    vocab = operands.n if operands.format else len(operands.weight)
    Checker(_NAME).indices("target", target[counts] if target.is_cpu else None, 0, vocab - 1)
    target = target.long().masked_fill(~counts, 0)
    # A CPU skips the ignored tokens. An accelerator would have to wait to learn which they are.
    on_cpu = composition.takes_cpu_route(x)
    tokens = counts.nonzero()[:, 0] if on_cpu else torch.arange(len(x), device=x.device)
    x_grad.zero_(), weight_grad.zero_()

    def add_chunk(chunk: Tensor) -> None:
        rows, own = x[chunk].masked_fill_(~counts[chunk, None], 0), target[chunk, None]
        logits = _logits(rows, operands)
        logits -= logits.amax(1, keepdim=True)
        own_logits = logits.gather(1, own)
        totals = logits.exp_().sum(1, keepdim=True)
        losses[chunk] = (totals.log() - own_logits)[:, 0].masked_fill(~counts[chunk], 0)
        if wants_x or wants_weight:
            factor = factors[chunk, None]
            logits_grad = logits.mul_(factor / totals).scatter_add_(1, own, -factor)
            logits_grad = logits_grad.to(composition.fastest_dtype(x, x.dtype))
            if wants_x:
                x_grad[chunk] = input_grad(logits_grad, weight)
            if wants_weight:
                down_proj_writeback(logits_grad.T, _as_weight(rows.T.to(logits_grad.dtype)), weight_grad)

    step = _CPU_CHUNK_TOKENS if on_cpu else _ACCELERATOR_CHUNK_TOKENS
    for begin in range(0, len(tokens), step):
        add_chunk(tokens[begin : begin + step])
    return _Results(losses.sum() if sums else losses, x_grad, weight_grad)


def _logits(rows: Tensor, operands: Operands) -> Tensor:
    """Returns fp32 `[tokens, V]`.

    A plain weight is too large to pack for one use, so it plays the part of the GEMM's input, and the tokens that of
    its weight. The logits then lie transposed, which is also how the weight's gradient takes them.
    """
    if operands.format:
        return torch.ops.fusedops.preshuffle_gemm(torch.float32, rows, *operands[1:])
    return preshuffle_gemm(operands.weight, _as_weight(rows), out_dtype=torch.float32).T


def _as_weight(matrix: Tensor) -> Weight:
    """An accelerator's library multiplies plain rows at full speed."""
    return preshuffle(matrix) if composition.takes_cpu_route(matrix) else matrix.contiguous()


def _recompute(loss_grad: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    return _compute(*args, loss_grad=loss_grad)[1:]


_ARGUMENTS = f"Tensor x, Tensor target, int ignore_index, bool sums, bool wants_x, bool wants_weight, {WEIGHT_OPERANDS}"
_loss = composition.define_composed(
    f"{_NAME}({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)", lambda *args: tuple(_fake(*args)), _compute
)
_gradients = composition.define_composed(
    f"{_NAME}_backward(Tensor loss_grad, {_ARGUMENTS}) -> (Tensor, Tensor)",
    lambda _, *args: _fake(*args)[1:],
    _recompute,
)
_gradients = without_second_derivative(_gradients, of=_NAME)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, target, ctx.ignore_index, _, has_x_grad, has_weight_grad, weight, weight_scale, *ctx.description = inputs
    ctx.has_gradients = has_x_grad or has_weight_grad
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # Zeros for the weight's gradient would take as much memory as the weight.
    ctx.save_for_backward(x, target, weight, weight_scale, *output[1:])


def _backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    x, target, weight, weight_scale, x_grad, weight_grad = ctx.saved_tensors
    wants_x, wants_weight = ctx.needs_input_grad[0], ctx.needs_input_grad[6]
    # Stored gradients would pass for constants in a second derivative, where the op raises.
    if ctx.has_gradients and not torch.is_grad_enabled():
        x_grad, weight_grad = x_grad * grad, weight_grad * grad
    else:
        arguments = x, target, ctx.ignore_index, False, wants_x, wants_weight, weight, weight_scale, *ctx.description
        x_grad, weight_grad = _gradients(grad.expand(target.shape), *arguments)
    return x_grad if wants_x else None, *[None] * 5, weight_grad if wants_weight else None, *[None] * 6


_loss = with_gradient(_loss, _backward, _save)
