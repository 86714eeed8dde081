"""The output head and its loss together, a chunk of tokens at a time, so that the logits are never all held."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.checker import Checker
from fusedops.dtypes import FLOAT_DTYPES, INDEX_DTYPES
from fusedops.gpu import Entry, Table
from fusedops.gpu import cross_entropy as on_gpu
from fusedops.gpu.table import always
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
    x: Tensor,
    weight: Weight,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    round_logits: bool = False,
) -> Tensor:
    """The cross-entropy of the logits `softcap * tanh(logit_scale * (x @ weight.T + bias) / softcap)`, in fp32.

    Args:
        x: `[..., H]`.
        weight: `[V, H]`, plain or packed.
        target: `[...]`, from 0 to `V - 1`, or `ignore_index` for a token that has no loss.
        bias: `[V]`, in any float dtype.
        label_smoothing: from 0 to 1, the share of the target's probability that is spread over all classes.
        softcap: above 0, or None for logits that are not capped.
        reduction: `"mean"` over the tokens that count, `"sum"`, or `"none"` for a loss in the shape of `target`.
        round_logits: allows `x @ weight.T` to be rounded to the dtype of `x`, as in PyTorch. A GPU then moves about
            half the bytes.
    """
    check = Checker(_NAME)
    check.that(reduction in ("mean", "sum", "none"), "reduction must be mean, sum or none, got ", repr(reduction))
    for name, number in (("label_smoothing", label_smoothing), ("logit_scale", logit_scale), ("softcap", softcap)):
        check.that(not isinstance(number, Tensor), name, " must be a number, got a tensor")
    check.that(0 <= label_smoothing <= 1, "label_smoothing must be from 0 to 1, got ", label_smoothing)
    check.that(abs(logit_scale) < math.inf, "logit_scale must be finite, got ", logit_scale)
    check.that(softcap is None or 0 < softcap < math.inf, "softcap must be finite and above 0, got ", softcap)
    x, weight, _ = autocast.gemm_operands(x, weight, None)
    operands = weight_operands(_NAME, weight)
    check.dtype("x", x.dtype, FLOAT_DTYPES)
    Operands(x, None, bias, *operands).check(check)
    check.tensor("target", target, x.shape[:-1], "the rows of x", INDEX_DTYPES)
    rows, targets = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), target.flatten()
    inputs = rows, bias, targets, ignore_index, label_smoothing, logit_scale, softcap, round_logits
    if reduction == "none":
        return _loss(*inputs, False, False, False, False, *operands)[0].view(target.shape)
    # The gradients of a total can be found on the way, while each chunk's logits are at hand.
    records = torch.is_grad_enabled() and not is_under_torch_func()
    wanted = (records and each is not None and each.requires_grad for each in (x, operands[0], bias))
    total = _loss(*inputs, True, *wanted, *operands)[0]
    if reduction == "sum":
        return total
    count = (targets != ignore_index).sum()
    # As in PyTorch, the mean over no tokens is NaN, and its gradient is zero.
    return (total / count.clamp_min(1)).masked_fill(count == 0, math.nan)


class Arguments(NamedTuple):
    """The op's arguments in the order of its schema. The last seven describe the weight, as in `Operands`."""

    x: Tensor  # [tokens, H]
    bias: Tensor | None
    target: Tensor
    ignore_index: int
    label_smoothing: float
    logit_scale: float
    softcap: float | None
    round_logits: bool
    sums: bool  # The loss is one total, and not a value for each token.
    wants_x: bool
    wants_weight: bool
    wants_bias: bool
    weight: Tensor
    weight_scale: Tensor | None
    format: int
    n: int
    k: int
    group: int
    frozen: bool

    @property
    def operands(self) -> Operands:
        return Operands(self.x, None, self.bias, *self[-7:])

    @property
    def vocab(self) -> int:
        return self.n if self.format else self.weight.shape[0]

    @property
    def wants_gradients(self) -> bool:
        return self.wants_x or self.wants_weight or self.wants_bias


class Results(NamedTuple):
    """The gradients are in fp32, and are empty unless they were asked for."""

    loss: Tensor
    x_grad: Tensor
    weight_grad: Tensor
    bias_grad: Tensor


def _fake(args: Arguments) -> Results:
    shapes = (
        () if args.sums else args.target.shape,
        args.x.shape if args.wants_x else (0,),
        args.weight.shape if args.wants_weight else (0,),
        (args.vocab,) if args.wants_bias else (0,),
    )
    return Results(*(args.x.new_empty(shape, dtype=torch.float32) for shape in shapes))


def _compute(args: Arguments, loss_grad: Tensor | None = None) -> Results:
    """The gradients are those of the losses' sum, with each loss times its `loss_grad`."""
    results = _fake(args)
    losses = (_gpu_table if args.x.is_cuda else _compose)(args.x, args, results, loss_grad)
    return results._replace(loss=losses.sum() if args.sums else losses)


def _compose(x: Tensor, args: Arguments, results: Results, loss_grad: Tensor | None) -> Tensor:
    """Fills the gradients in `results`, and returns each token's loss."""
    _, x_grad, weight_grad, bias_grad = results
    counts, losses = args.target != args.ignore_index, x.new_zeros(len(x), dtype=torch.float32)
    factors = counts.float() if loss_grad is None else loss_grad.float().masked_fill(~counts, 0)
    Checker(_NAME).indices("target", args.target[counts] if x.is_cpu else None, 0, args.vocab - 1)
    target = args.target.long().masked_fill(~counts, 0)
    # A CPU skips the ignored tokens. An accelerator would have to wait to learn which they are.
    on_cpu = composition.takes_cpu_route(x)
    tokens = counts.nonzero()[:, 0] if on_cpu else torch.arange(len(x), device=x.device)
    x_grad.zero_(), weight_grad.zero_(), bias_grad.zero_()

    def add_chunk(chunk: Tensor) -> None:
        rows = x[chunk].masked_fill_(~counts[chunk, None], 0)
        logits = _logits(rows, args.operands)
        chunk_losses = _losses_and_gradient(logits, target[chunk, None], factors[chunk, None], args)
        losses[chunk] = chunk_losses.masked_fill(~counts[chunk], 0)
        if args.wants_bias:
            bias_grad.add_(logits.sum(0))
        if args.wants_x or args.wants_weight:
            logits_grad = logits.to(composition.fastest_dtype(x, x.dtype))
            if args.wants_x:
                x_grad[chunk] = input_grad(logits_grad, args.operands.of_weight)
            if args.wants_weight:
                down_proj_writeback(logits_grad.T, _as_weight(rows.T.to(logits_grad.dtype)), weight_grad)

    step = _CPU_CHUNK_TOKENS if on_cpu else _ACCELERATOR_CHUNK_TOKENS
    for begin in range(0, len(tokens), step):
        add_chunk(tokens[begin : begin + step])
    return losses


_gpu_table = Table(_NAME, Entry("triton", on_gpu.accepts, on_gpu.compute), Entry("composition", always, _compose))


def _losses_and_gradient(logits: Tensor, target: Tensor, factor: Tensor, args: Arguments) -> Tensor:
    """Returns each token's loss. If a gradient is wanted, overwrites the head's outputs with theirs, times `factor`."""
    smoothing, slope = args.label_smoothing, None
    if args.softcap is not None:
        logits.mul_(args.logit_scale / args.softcap).tanh_()
        slope = logits.square().neg_().add_(1) if args.wants_gradients else None
        logits *= args.softcap
    elif args.logit_scale != 1:
        logits *= args.logit_scale
    logits -= logits.amax(1, keepdim=True)
    expected_logit = logits.gather(1, target)
    if smoothing:
        expected_logit = (1 - smoothing) * expected_logit + smoothing * logits.mean(1, keepdim=True)
    totals = logits.exp_().sum(1, keepdim=True)
    if args.wants_gradients:
        factor = factor * args.logit_scale
        logits.mul_(factor / totals).scatter_add_(1, target, (smoothing - 1) * factor)
        if smoothing:
            logits -= smoothing / args.vocab * factor
        if slope is not None:
            logits *= slope
    return (totals.log() - expected_logit)[:, 0]


def _logits(rows: Tensor, operands: Operands) -> Tensor:
    """Returns `rows @ weight.T + bias`, as fp32 `[tokens, V]`.

    A plain weight is too large to pack for one use, so it plays the part of the GEMM's input, and the tokens that of
    its weight. The logits then lie transposed, which is also how the weight's gradient takes them.
    """
    if operands.format:
        return torch.ops.fusedops.preshuffle_gemm(torch.float32, rows, None, operands.bias, *operands.of_weight)
    logits = preshuffle_gemm(operands.weight, _as_weight(rows), out_dtype=torch.float32).T
    return logits if operands.bias is None else logits.add_(operands.bias)


def _as_weight(matrix: Tensor) -> Weight:
    """An accelerator's library multiplies plain rows at full speed."""
    return preshuffle(matrix) if composition.takes_cpu_route(matrix) else matrix.contiguous()


_ARGUMENTS = (
    "Tensor x, Tensor? bias, Tensor target, int ignore_index, float label_smoothing, float logit_scale, float? softcap,"
    f" bool round_logits, bool sums, bool wants_x, bool wants_weight, bool wants_bias, {WEIGHT_OPERANDS}"
)
_loss = composition.define_composed(
    f"{_NAME}({_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    lambda *args: tuple(_fake(Arguments(*args))),
    lambda *args: tuple(_compute(Arguments(*args))),
)
_gradients = composition.define_composed(
    f"{_NAME}_backward(Tensor loss_grad, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    lambda _, *args: _fake(Arguments(*args))[1:],
    lambda loss_grad, *args: _compute(Arguments(*args), loss_grad)[1:],
)
_gradients = without_second_derivative(_gradients, of=_NAME)

_DIFFERENTIABLE = ("x", "weight", "bias")  # In the order of their gradients in `Results`.
_TENSORS = (*_DIFFERENTIABLE, "target", "weight_scale")


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    args = Arguments(*inputs)._asdict()
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # Zeros for the weight's gradient would take as much memory as the weight.
    ctx.save_for_backward(*(args.pop(name) for name in _TENSORS), *output[1:])
    ctx.settings = args


def _scaled(weight_grad: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """In parts, since a second fp32 copy would come just when a model holds all its activations."""
    if type(weight_grad) is not Tensor:  # A compiler is tracing, and fuses the two steps.
        return (weight_grad * factor).to(dtype)
    result = torch.empty_like(weight_grad, dtype=dtype)
    for part, target in zip(weight_grad.chunk(8), result.chunk(8), strict=True):
        torch.mul(part, factor, out=target)
    return result


def _backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    args = Arguments(**dict(zip(_TENSORS, saved, strict=False)), **ctx.settings)
    wanted = {name: ctx.needs_input_grad[Arguments._fields.index(name)] for name in _DIFFERENTIABLE}
    if grad is None:
        gradients = [torch.zeros_like(getattr(args, name)) if wanted[name] else None for name in _DIFFERENTIABLE]
    # Stored gradients would pass for constants in a second derivative, where the op raises.
    elif args.wants_gradients and not torch.is_grad_enabled():
        x_grad, weight_grad, bias_grad = saved[len(_TENSORS) :]
        gradients = [x_grad * grad, _scaled(weight_grad, grad, args.x.dtype), bias_grad * grad]
    else:
        args = args._replace(sums=False, wants_x=wanted["x"], wants_weight=wanted["weight"], wants_bias=wanted["bias"])
        gradients = _gradients(grad.expand(args.target.shape), *args)
    by_name = {name: each for name, each in zip(_DIFFERENTIABLE, gradients, strict=True) if wanted[name]}
    return tuple(by_name.get(name) for name in Arguments._fields)


_loss = with_gradient(_loss, _backward, _save)
