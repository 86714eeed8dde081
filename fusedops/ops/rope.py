"""Rotary position embedding, fused with the repeat of KV heads."""

from typing import Any

from torch import Tensor

from fusedops.checker import Checker
from fusedops.dtypes import FLOAT_DTYPES
from fusedops.ops import autocast
from fusedops.ops.autograd import refuse_gradients, with_gradient, without_second_derivative
from fusedops.ops.registry import define
from fusedops.ops.rotary import check_rotary, rotated


def rope_repeat(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    repeat: bool = True,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Rotates `q` and `k`, and repeats the heads of `k` and `v` to match those of `q`.

    Args:
        q: `[B, Hq, S, D]`.
        k, v: `[B, Hkv, S, D]`. `v` is not rotated, and may be None.
        cos, sin: `[S, W]`, `[1, S, W]` or `[B, S, W]`, in fp32 or the dtype of `q`. `W` is `rotary_dim`, for a
            value per feature, or half of it, for a value per pair.
        rotary_dim: how many features are rotated, by default `D`. The rest are copied.
        interleaved: pair features `2i` and `2i + 1`, rather than `i` and `i + rotary_dim / 2`.
        repeat: return `k` and `v` with `Hq` heads, in `repeat_interleave` order. Otherwise `v` itself is returned.
    """
    refuse_gradients("rope_repeat", cos, sin, of="cos or sin")
    q, k, v = autocast.promoted(q, k, v)
    cos, sin = autocast.in_fp32(cos), autocast.in_fp32(sin)
    if v is None or not repeat:
        Checker("rope_repeat").tensor("v", v, k.shape, "that of k", [k.dtype])
        q, k, _ = _rope_repeat(q, k, None, cos, sin, rotary_dim, interleaved, repeat)
        return q, k, v
    return _rope_repeat(q, k, v, cos, sin, rotary_dim, interleaved, repeat)


_Results = tuple[Tensor, Tensor, Tensor]  # Without v, the third is empty.
_INPUTS = "Tensor q, Tensor k, Tensor? v, Tensor cos, Tensor sin, SymInt? rotary_dim, bool interleaved"


def _check_inputs(
    check: Checker, q: Tensor, k: Tensor, v: Tensor | None, cos: Tensor, sin: Tensor, rotary_dim: int | None
) -> None:
    check.rank("q", q, 4, "[B, Hq, S, D]")
    check.rank("k", k, 4, "[B, Hkv, S, D]")
    check.dtype("q", q.dtype, FLOAT_DTYPES)
    batch, _, positions, head_dim = q.shape
    check.tensor(
        "k", k, [batch, k.shape[1], positions, head_dim], "the batch size, positions and head size of q", [q.dtype]
    )
    check.tensor("v", v, k.shape, "that of k", [q.dtype])
    check_rotary(check, q, cos, sin, batch, rotary_dim)
    check.that(cos.shape[-2] == positions, "cos must have the ", positions, " positions of q, got ", cos)


def _empty_results(q: Tensor, v: Tensor | None, kv_heads: int) -> _Results:
    kv_shape = (q.shape[0], kv_heads, *q.shape[2:])
    return q.new_empty(q.shape), q.new_empty(kv_shape), q.new_empty((0,) if v is None else kv_shape)


def _forward_fake(q: Tensor, k: Tensor, v: Tensor | None, *args: Any) -> _Results:
    cos, sin, rotary_dim, _, repeat = args
    check = Checker("rope_repeat")
    _check_inputs(check, q, k, v, cos, sin, rotary_dim)
    heads, kv_heads = q.shape[1], k.shape[1]
    if repeat and not (kv_heads > 0 and heads % kv_heads == 0):
        check.fail("q must have a multiple of k's ", kv_heads, " heads, got ", heads)
    return _empty_results(q, v, heads if repeat else kv_heads)


def _forward_reference(q: Tensor, k: Tensor, v: Tensor | None, *args: Any) -> _Results:
    cos, sin, rotary_dim, interleaved, repeat = args
    rotation = (cos.unsqueeze(-3), sin.unsqueeze(-3), rotary_dim, interleaved)
    copies = q.shape[1] // k.shape[1] if repeat else 1
    q_out, k_out, v_out = _forward_fake(q, k, v, *args)
    q_out.copy_(rotated(q, *rotation))
    k_out.copy_(rotated(k, *rotation).repeat_interleave(copies, 1))
    return q_out, k_out, v_out if v is None else v_out.copy_(v.repeat_interleave(copies, 1))


def _backward_fake(q: Tensor, k: Tensor, v: Tensor | None, *args: Any) -> _Results:
    """q, k and v are the gradients of the forward op's results, and kv_heads is the head count of its input k."""
    cos, sin, rotary_dim, _, kv_heads = args
    check = Checker("rope_repeat_backward")
    _check_inputs(check, q, k, v, cos, sin, rotary_dim)
    divides = k.shape[1] % kv_heads == 0 if kv_heads > 0 else k.shape[1] == kv_heads
    check.that(divides, "k must have a multiple of ", kv_heads, " heads, got ", k.shape[1])
    return _empty_results(q, v, kv_heads)


def _backward_reference(q: Tensor, k: Tensor, v: Tensor | None, *args: Any) -> _Results:
    cos, sin, rotary_dim, interleaved, kv_heads = args
    rotation = (cos.unsqueeze(-3), sin.unsqueeze(-3), rotary_dim, interleaved)

    def sum_copies(grad: Tensor) -> Tensor:
        return grad.float().unflatten(1, (kv_heads, grad.shape[1] // max(kv_heads, 1))).sum(2)

    q_grad, k_grad, v_grad = _backward_fake(q, k, v, *args)
    q_grad.copy_(rotated(q, *rotation, transposed=True))
    k_grad.copy_(rotated(sum_copies(k), *rotation, transposed=True))
    return q_grad, k_grad, v_grad if v is None else v_grad.copy_(sum_copies(v))


_rope_repeat = define(
    f"rope_repeat({_INPUTS}, bool repeat) -> (Tensor, Tensor, Tensor)", _forward_fake, _forward_reference
)
_rope_repeat_backward = define(
    f"rope_repeat_backward({_INPUTS}, SymInt kv_heads) -> (Tensor, Tensor, Tensor)", _backward_fake, _backward_reference
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: _Results) -> None:
    _, k, v, cos, sin, rotary_dim, interleaved, _ = inputs
    ctx.save_for_backward(cos, sin)
    ctx.has_v, ctx.options = v is not None, (rotary_dim, interleaved, k.shape[1])


def _backward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v = _rope_repeat_backward(q, k, v if ctx.has_v else None, *ctx.saved_tensors, *ctx.options)
    return q, k, v if ctx.has_v else None, *[None] * 5


_rope_repeat = with_gradient(_rope_repeat, _backward, _save)
_rope_repeat_backward = without_second_derivative(_rope_repeat_backward, of="rope_repeat")
