"""Attention without a cache, for training and for encoders. The CPU has its own kernels, and others their vendor's."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from fusedops.checker import Checker
from fusedops.dtypes import FLOAT_DTYPES, INDEX_DTYPES
from fusedops.gpu import Entry, Table, packed_attention
from fusedops.gpu.table import always
from fusedops.ops import autocast, composition
from fusedops.ops.attention import MAX_HEAD_DIM, attend, check_sinks, with_sinks
from fusedops.ops.autograd import is_under_torch_func, with_gradient, without_second_derivative
from fusedops.ops.registry import define

_NAME = "flash_attention"
_LOWEST_SINK = -3e4  # It stands in for -inf, and fits fp16.
_HIDDEN_LOGIT_ROOT = 128.0  # A key that the mask hides gets minus the square of this as its logit.


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: int | None = None,
    mask: Tensor | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """`softmax(q @ k.mT * scale) @ v`, as `[B, Hq, Sq, D]`. A query that sees no key gives zeros.

    Args:
        q: `[B, Hq, Sq, D]`, with `D` up to 256. The queries are the last `Sq` positions of the keys.
        k, v: `[B, Hkv, Sk, D]`, in the dtype of `q`. Query head `h` reads KV head `h // (Hq / Hkv)`.
        causal: a query sees no later position.
        window: a query sees only keys that are fewer than so many positions from its own.
        mask: bool `[B or 1, 1, Sq or 1, Sk]`. A query sees only the keys for which it is true.
        scale: by default `D ** -0.5`.
        sinks: `[Hq]`. Each head's softmax has this as one more logit, which has no value and is not scaled.
        cu_seqlens: `[N + 1]`, rising from 0, for sequences that lie end to end in one row and see only themselves.
            Later tokens give zeros.
        max_seqlen: a bound on those sequences' lengths, which spares a GPU idle blocks when there are many.
    """
    if (dtype := autocast.dtype_for(q)) is not None:
        q, k, v = (autocast.cast(tensor, dtype) for tensor in (q, k, v))
    sinks, visibility = autocast.cast(sinks, torch.float32), _Visibility(mask, cu_seqlens, causal, window)
    _check(q, k, v, sinks, visibility)
    _check_max_seqlen(cu_seqlens, max_seqlen)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    if not composition.takes_cpu_route(q):
        if mask is not None:  # A padding mask may come expanded along the queries.
            visibility = visibility._replace(mask=mask[:, 0, :1] if mask.stride(2) == 0 else mask[:, 0])
        if _needs_packed_kernel(q, k, sinks, visibility) and _fits_packed_kernel(q, k, sinks, visibility, scale):
            return _with_packed_kernel(q, k, v, sinks, visibility, scale, max_seqlen)
        if cu_seqlens is None:
            return _with_sdpa(q, k, v, sinks, visibility, scale)
        # Zero times a NaN in the padding would reach the other tokens.
        is_padding = torch.arange(k.shape[2], device=q.device)[:, None] >= cu_seqlens[-1]
        q, k, v = (each.masked_fill(is_padding, 0) for each in (q, k, v))
        return _with_sdpa(q, k, v, sinks, visibility, scale).masked_fill(is_padding, 0)
    mask = None if mask is None else mask[:, 0].expand(q.shape[0], q.shape[2], k.shape[2])
    out, _ = _forward(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), sinks, mask, *visibility[1:], scale)
    return out.transpose(1, 2)


def beats_sdpa(q: Tensor, causal: bool, needs_gradient: bool) -> bool:
    """In fp32 we gain only by skipping hidden keys. Our backward pass is in fp32, so it loses to a matrix unit."""
    if q.dtype == torch.float32:
        return q.is_cpu and causal
    return q.is_cpu and not (needs_gradient and composition.has_matrix_unit(q.dtype))


class _Visibility(NamedTuple):
    mask: Tensor | None  # Past the check, it has no dimension for the heads.
    cu_seqlens: Tensor | None
    causal: bool
    window: int | None

    def as_mask(self, queries: int, keys: int, device: torch.device) -> Tensor:
        """Returns bool `[B or 1, 1, Sq, Sk]`."""
        key_positions = torch.arange(keys, device=device)
        age = torch.arange(keys - queries, keys, device=device)[None, :, None] - key_positions
        visible = age >= 0 if self.causal else torch.ones_like(age, dtype=torch.bool)
        if self.window is not None:
            visible = visible & (age.abs() < self.window)
        if self.cu_seqlens is not None:
            sequences = torch.searchsorted(self.cu_seqlens.long().contiguous(), key_positions, right=True)
            visible = visible & (sequences[:, None] == sequences) & (key_positions < self.cu_seqlens[-1])
        return (visible if self.mask is None else visible & self.mask)[:, None]


def _check(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, visibility: _Visibility) -> None:
    check, (mask, cu_seqlens, _, window) = Checker(_NAME), visibility
    check.rank("q", q, 4, "[B, Hq, Sq, D]")
    check.dtype("q", q.dtype, FLOAT_DTYPES)
    check.rank("k", k, 4, "[B, Hkv, Sk, D]")
    (batch, heads, queries, dim), (_, kv_heads, keys, _) = q.shape, k.shape
    check.that(1 <= dim <= MAX_HEAD_DIM, "q must have D from 1 to ", MAX_HEAD_DIM, ", got ", dim)
    check.tensor("k", k, [batch, kv_heads, keys, dim], "the batch and the features of q", [q.dtype])
    check.tensor("v", v, k.shape, "that of k", [q.dtype])
    check.that(
        kv_heads > 0 and heads % kv_heads == 0, "q must have a multiple of k's ", kv_heads, " heads, got ", heads
    )
    check.that(window is None or window >= 1, "window must be at least 1, got ", window)
    check_sinks(check, q, sinks)
    if mask is not None:
        check.rank("mask", mask, 4, "[B or 1, 1, Sq or 1, Sk]")
        shape = [1 if mask.shape[0] == 1 else batch, 1, 1 if mask.shape[2] == 1 else queries, keys]
        check.tensor("mask", mask, shape, "the rows, all heads, the queries, the keys", [torch.bool])
    if cu_seqlens is not None:
        check.that(
            cu_seqlens.dim() == 1 and len(cu_seqlens) > 0, "cu_seqlens must have shape [N + 1], got ", cu_seqlens
        )
        check.dtype("cu_seqlens", cu_seqlens.dtype, INDEX_DTYPES)
        check.that(batch == 1 and queries == keys, "cu_seqlens needs one row, with a key for each query")


def _check_max_seqlen(cu_seqlens: Tensor | None, max_seqlen: int | None) -> None:
    if max_seqlen is not None:
        check = Checker(_NAME)
        if cu_seqlens is None:
            check.fail("max_seqlen must be None without cu_seqlens, got ", max_seqlen)
        check.that(max_seqlen >= 0, "max_seqlen must be at least 0, got ", max_seqlen)
        if not torch.compiler.is_compiling() and not is_under_torch_func():
            check.indices("the lengths in cu_seqlens", cu_seqlens.diff(), None, max_seqlen)


def _needs_packed_kernel(q: Tensor, k: Tensor, sinks: Tensor | None, visibility: _Visibility) -> bool:
    """Whether SDPA would need a mask with a row for each query."""
    if any(given is not None for given in (sinks, visibility.cu_seqlens, visibility.window)):
        return True
    return visibility.causal and (visibility.mask is not None or q.shape[2] != k.shape[2])


def _fits_packed_kernel(q: Tensor, k: Tensor, sinks: Tensor | None, visibility: _Visibility, scale: float) -> bool:
    mask, cu_seqlens = visibility[:2]
    if q.numel() == 0 or (cu_seqlens is not None and len(cu_seqlens) == 1):
        return False
    # The feature that hides a key needs room in the head, and must fit fp16.
    if mask is not None and (mask.shape[1] > 1 or q.shape[3] == MAX_HEAD_DIM or scale < 2**-8):
        return False
    return packed_attention.can_serve(q, q.shape[2], k.shape[2], sinks is not None, scale)


def _with_packed_kernel(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, visibility: _Visibility, scale: float, max_seqlen: int | None
) -> Tensor:
    """That kernel takes no mask, so one more feature gives each hidden key a logit too low to count.

    A hidden key's value is zero, and so a query that sees no other key gives zeros.
    """
    (q, k, v), dim = (each.transpose(1, 2) for each in (q, k, v)), q.shape[3]
    if visibility.mask is not None:
        is_hidden = ~visibility.mask[:, 0, :, None, None]
        spare = 8 - dim % 8
        penalty = pad(is_hidden.to(k.dtype) * (-_HIDDEN_LOGIT_ROOT / scale), (0, spare - 1))
        k = torch.cat([k.masked_fill(is_hidden, 0), penalty.expand(*k.shape[:3], spare)], 3)
        q, v = pad(q, (0, spare), value=_HIDDEN_LOGIT_ROOT), pad(v.masked_fill(is_hidden, 0), (0, spare))
    elif dim % 8:
        q, k, v = (pad(each, (0, -dim % 8)) for each in (q, k, v))
    out, _ = _packed_forward(q, k, v, sinks, None, *visibility[1:], scale, max_seqlen)
    return out[..., :dim].transpose(1, 2)


def _with_sdpa(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, visibility: _Visibility, scale: float) -> Tensor:
    """SDPA's flash kernel takes no mask and no sinks. With those, its memory-efficient kernel does the work."""
    (batch, heads, queries, dim), keys = q.shape, k.shape[2]
    if q.numel() == 0 or keys == 0:
        return q * 0 + (k.sum() + v.sum()) * 0  # Autograd expects the result to depend on all three.
    is_plain = all(given is None for given in (sinks, visibility.mask, visibility.cu_seqlens, visibility.window))
    if is_plain and (queries == keys or not visibility.causal) and (q.dtype != torch.float32 or heads == k.shape[1]):
        return scaled_dot_product_attention(q, k, v, is_causal=visibility.causal, scale=scale, enable_gqa=True)
    mask = visibility.mask
    if not _needs_packed_kernel(q, k, sinks, visibility) and mask is not None and mask.shape[1] == 1:
        # All queries see the same keys, so the heads that share a KV head can pass for more queries.
        is_blind, grouped = ~mask.any(2, keepdim=True)[:, None], q.reshape(batch, k.shape[1], -1, dim)
        attended = scaled_dot_product_attention(grouped, k, v, mask[:, None] | is_blind, scale=scale)
        return attended.masked_fill(is_blind, 0).reshape(q.shape)
    k, v = (side.repeat_interleave(heads // side.shape[1], 1) for side in (k, v))
    if is_plain and queries == keys:
        return scaled_dot_product_attention(q, k, v, is_causal=visibility.causal, scale=scale)
    visible = visibility.as_mask(queries, keys, q.device)
    is_blind = ~visible.any(3, keepdim=True)
    (q,), (k, v) = _without_padding(visible, q), _without_padding(visible.mT, k, v)
    if sinks is None:  # Some of the vendor's kernels give NaN for a query that sees nothing.
        return scaled_dot_product_attention(q, k, v, visible | is_blind, scale=scale).masked_fill(is_blind, 0)

    # A sink is one more key, with a value of zero. It meets the query in two more features, which hold the sink's logit
    # as a rounded part and its remainder.
    q, scale = (q, scale) if scale else (q * 0, 1.0)
    logits = (sinks / scale).clamp(_LOWEST_SINK, -_LOWEST_SINK)
    rounded = logits.to(q.dtype)
    features = pad(torch.stack([rounded, (logits - rounded).detach().to(q.dtype)], 1), (0, 6))
    q = torch.cat([q, features[:, None].expand(batch, -1, queries, -1)], 3)
    k = torch.cat([pad(k, (0, 8)), pad(k.new_ones(batch, heads, 1, 8), (dim, 0))], 2)
    attended = scaled_dot_product_attention(q, k, pad(v, (0, 8, 0, 1)), pad(visible, (0, 1), value=True), scale=scale)
    return attended[..., :dim].masked_fill(is_blind, 0)


# In the CPU's two ops, the tokens come before the heads, and the mask is [B, Sq, Sk].


def _forward_fake(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.float32)


def _by_head(q: Tensor, *others: Tensor) -> list[Tensor]:
    """Returns each as fp32 `[B, Hq, S, D]`."""
    return [each.float().transpose(1, 2).repeat_interleave(q.shape[2] // each.shape[2], 1) for each in (q, *others)]


def _without_padding(visible: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Zeros for the tokens whose row of `visible` is empty. They may hold NaN, which a factor of 0 would not remove."""
    return [each.masked_fill(~visible.any(3, keepdim=True), 0) for each in tensors]


def _forward_reference(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *args: Any) -> tuple[Tensor, Tensor]:
    (out, lse), visibility, scale = _forward_fake(q), _Visibility(*args[:4]), args[4]
    if visibility.cu_seqlens is not None:
        Checker(_NAME).starts("cu_seqlens", visibility.cu_seqlens, k.shape[1])
    if q.numel() == 0:
        return out, lse
    queries, keys, values = _by_head(q, k, v)
    visible = visibility.as_mask(q.shape[1], k.shape[1], q.device)
    attended, sums = attend(queries * scale, keys, _without_padding(visible.mT, values)[0], visible)
    attended, sums = with_sinks(attended.transpose(1, 2), sums.transpose(1, 2), sinks)
    return out.copy_(attended), lse.copy_(sums)


def _backward_fake(grad: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return q.new_empty(q.shape), k.new_empty(k.shape), k.new_empty(k.shape)


def _backward_reference(
    grad: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *args: Any
) -> tuple[Tensor, ...]:
    results, visibility, scale = _backward_fake(grad, out, lse, q, k), _Visibility(*args[:4]), args[4]
    if q.numel() == 0:
        return tuple(result.zero_() for result in results)
    queries, keys, values, grads, outs = _by_head(q, k, v, grad, out)
    visible = visibility.as_mask(q.shape[1], k.shape[1], q.device)
    (queries, grads), (keys, values) = (
        _without_padding(visible, queries, grads),
        _without_padding(visible.mT, keys, values),
    )
    probabilities = (queries @ keys.mT * scale - lse.transpose(1, 2)[..., None]).exp().masked_fill(~visible, 0)
    score_grads = probabilities * (grads @ values.mT - (grads * outs).sum(3, keepdim=True)) * scale
    by_head = score_grads @ keys, score_grads.mT @ queries, probabilities.mT @ grads
    for result, each in zip(results, by_head, strict=True):
        result.copy_(each.unflatten(1, (result.shape[2], -1)).sum(2).transpose(1, 2))
    return results


_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? mask, Tensor? cu_seqlens, bool causal, SymInt? window,"
    " float scale"
)
_forward = define(f"{_NAME}({_ARGUMENTS}) -> (Tensor, Tensor)", _forward_fake, _forward_reference, cpu_only=True)
_backward_op = define(
    f"{_NAME}_backward(Tensor grad, Tensor out, Tensor lse, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    _backward_fake,
    _backward_reference,
    cpu_only=True,
)
_backward_op = without_second_derivative(_backward_op, of=_NAME)


def _forward_by_reference(*args: Any) -> tuple[Tensor, Tensor]:
    return _forward_reference(*args[:-1])


def _backward_by_reference(grad: Tensor, out: Tensor, _: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """It finds the log-sum-exp itself, since AMD's library gives none."""
    return _backward_reference(grad, out, _forward_by_reference(*args)[1], *args[:-1])


def _packed_op(schema: str, fake: Any, launch: Any, reference: Any) -> Any:
    """A GPU's twin of one of the CPU's ops. The reference serves if the library has failed the first-use check."""
    table = Table(schema.partition("(")[0], Entry("flash", always, launch), Entry("reference", always, reference))
    return composition.define_composed(schema, fake, lambda *args: table(*args))


_packed_forward = _packed_op(
    f"{_NAME}({_ARGUMENTS}, SymInt? max_seqlen) -> (Tensor, Tensor)",
    _forward_fake,
    packed_attention.forward,
    _forward_by_reference,
)
_packed_backward = _packed_op(
    f"{_NAME}_backward(Tensor grad, Tensor out, Tensor lse, {_ARGUMENTS}, SymInt? max_seqlen)"
    " -> (Tensor, Tensor, Tensor)",
    _backward_fake,
    packed_attention.backward,
    _backward_by_reference,
)
_packed_backward = without_second_derivative(_packed_backward, of=_NAME)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:6])
    ctx.scalars = inputs[6:]


def _backward(ctx: Any, grad: Tensor, lse_grad: Tensor | None) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    out, lse, *_, sinks = saved[:6]
    sinks_grad = None
    if ctx.needs_input_grad[3]:
        shares = (sinks - lse.clamp_min(torch.finfo(lse.dtype).min)).exp()
        sinks_grad = -(shares * (grad.float() * out).masked_fill(out == 0, 0).sum(3)).sum((0, 1))
    op = _packed_backward if grad.is_cuda else _backward_op
    return *op(grad, *saved, *ctx.scalars), sinks_grad, *[None] * (2 + len(ctx.scalars))


_forward = with_gradient(_forward, _backward, _save)
_packed_forward = with_gradient(_packed_forward, _backward, _save)
