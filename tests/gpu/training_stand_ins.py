"""The pretend device's kernels for the vendor's ops that training calls, written from PyTorch's source.

They take tensors on the host. Whatever the library would leave unwritten is NaN.
"""

import contextlib
import itertools
import math
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from . import stand_ins
from .pretend.tensors import DeviceTensor

aten = torch.ops.aten
_FLASH_OP = aten._flash_attention_forward


def _addmm(total, left, right, out_dtype, *, beta=1, out):
    assert left.dtype == right.dtype != torch.float32
    assert total.dtype == out.dtype == out_dtype == torch.float32
    assert not torch.backends.cuda.matmul.allow_fp16_accumulation
    stand_ins.calls.append(stand_ins.Call("addmm", len(left)))
    return out.copy_(left.float() @ right.float() + (beta * total if beta else 0))


def _sequences(q, k, v, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, left, right):
    """Yields each sequence's queries and keys, as slices, and which keys each query sees."""
    assert q.dtype == k.dtype == v.dtype != torch.float32
    assert cum_seq_q.dtype == cum_seq_k.dtype == torch.int32
    assert len(cum_seq_q) == len(cum_seq_k) > 1
    assert (q.shape[2] % 8, dropout_p) == (0, 0)
    assert q.shape[2] <= 256
    assert max_q > 1, "the library would swap the heads and the queries"
    for x in (q, k, v):
        assert (x.stride(2), x.stride(1) % 8, x.stride(0) % 8, x.data_ptr() % 16) == (1, 0, 0, 0)
    left, right = (math.inf if side is None or side >= max_k else side for side in (left, 0 if is_causal else right))
    bounds = (itertools.starmap(slice, itertools.pairwise(ends.tolist())) for ends in (cum_seq_q, cum_seq_k))
    for queries, keys in zip(*bounds, strict=True):
        count, length = queries.stop - queries.start, keys.stop - keys.start
        assert 0 <= count <= min(max_q, len(q) - queries.start)
        assert 0 <= length <= min(max_k, len(k) - keys.start)
        # FlashAttention aligns the last query with the last key. On ROCm, AOTriton may align the first with the first.
        age = (torch.arange(count) + (0 if torch.version.hip else length - count))[:, None] - torch.arange(length)
        yield queries, keys, (age <= left) & (age >= -right)


def _by_head(like, *tensors):
    return [x.float().transpose(0, 1).repeat_interleave(like.shape[1] // x.shape[1], 0) for x in tensors]


def _in_the_librarys_layout(lse):
    """On ROCm it has varied between releases, so only the library's own backward pass can rely on it."""
    return lse.flip(0, 1) if torch.version.hip else lse


def _flash_attention_forward(q, k, v, *sizes, scale, window_size_left=None, window_size_right=None):
    stand_ins.calls.append(stand_ins.Call("_flash_attention_forward", len(q)))
    out, lse = torch.full_like(q, math.nan), torch.full((q.shape[1], len(q)), math.nan)
    for queries, keys, visible in _sequences(q, k, v, *sizes[:6], window_size_left, window_size_right):
        own_q, own_k, own_v = _by_head(q, q[queries], k[keys], v[keys])
        scores = (own_q @ own_k.mT * scale).masked_fill(~visible, -math.inf)
        out[queries], lse[:, queries] = (scores.softmax(2) @ own_v).transpose(0, 1), scores.logsumexp(2)
    return (
        out,
        _in_the_librarys_layout(lse),
        *(torch.empty(size, dtype=torch.uint64) for size in (2, ())),
        q.new_empty(0),
    )


def _flash_attention_backward(grad, q, k, v, out, lse, *sizes, scale, window_size_left=None, window_size_right=None):
    """Like the library, it takes the probabilities from `lse` and their correction from `out`."""
    stand_ins.calls.append(stand_ins.Call("_flash_attention_backward", len(q)))
    assert (lse.shape, lse.is_contiguous(), grad.dtype) == ((q.shape[1], len(q)), True, q.dtype)
    results, lse = [torch.full_like(x, math.nan) for x in (q, k, v)], _in_the_librarys_layout(lse)
    for queries, keys, visible in _sequences(q, k, v, *sizes[:6], window_size_left, window_size_right):
        own_q, own_k, own_v, own_grad, own_out = _by_head(q, q[queries], k[keys], v[keys], grad[queries], out[queries])
        probabilities = (own_q @ own_k.mT * scale - lse[:, queries, None]).exp().masked_fill(~visible, 0)
        score_grads = probabilities * (own_grad @ own_v.mT - (own_grad * own_out).sum(2, keepdim=True)) * scale
        by_head = score_grads @ own_k, score_grads.mT @ own_q, probabilities.mT @ own_grad
        for result, rows, each in zip(results, (queries, keys, keys), by_head, strict=True):
            result[rows] = each.unflatten(0, (result.shape[1], -1)).sum(1).transpose(0, 1)
    return tuple(results)


KERNELS = {
    aten.addmm.dtype_out: _addmm,
    aten._flash_attention_forward.default: _flash_attention_forward,
    aten._flash_attention_backward.default: _flash_attention_backward,
}


class _FusedSdpa(torch.autograd.Function):
    """A fused kernel keeps its inputs, and no scores."""

    @staticmethod
    def forward(ctx, q, k, v, mask, options):
        stand_ins.calls.append(stand_ins.Call("scaled_dot_product_attention", q.shape[2]))
        ctx.save_for_backward(q, k, v, mask)
        ctx.options = options
        return DeviceTensor(_FusedSdpa.on_host(ctx, (q, k, v), mask)[0].detach().to(q.dtype))

    @staticmethod
    def backward(ctx, grad):
        *inputs, mask = ctx.saved_tensors
        grads = torch.autograd.grad(*_FusedSdpa.on_host(ctx, inputs, mask), grad.on_host.float())
        return *(DeviceTensor(each.to(grad.dtype)) for each in grads), None, None

    @staticmethod
    def on_host(ctx, inputs, mask):
        with torch.inference_mode(False), torch.enable_grad():
            leaves = [x.on_host.clone().float().requires_grad_() for x in inputs]
            mask = None if mask is None else mask.on_host.clone()
            return torch.nn.functional.scaled_dot_product_attention(*leaves, mask, **ctx.options), leaves


class _TakesSdpa(TorchFunctionMode):
    """PyTorch chooses SDPA's kernel in C++, from the properties of a real device, so the call is taken before that."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        options = dict(kwargs or {})
        if function is torch.nn.functional.scaled_dot_product_attention and isinstance(args[0], DeviceTensor):
            return _FusedSdpa.apply(*args[:3], args[3] if args[3:] else options.pop("attn_mask", None), options)
        return function(*args, **options)


def _on_either_side(function, tensors):
    if not isinstance(tensors[0], DeviceTensor):
        return function(*tensors)
    return DeviceTensor(function(*(tensor.on_host for tensor in tensors)))


@contextlib.contextmanager
def installed():
    """The other stand-ins expect to be called from within an op, where the tensors are on the host already."""
    mm, grouped_mm = torch.mm, torch._grouped_mm
    with (
        _TakesSdpa(),
        mock.patch.object(aten, "_flash_attention_forward", _FLASH_OP),
        mock.patch.object(torch, "mm", lambda *args, **more: (mm if "out" in more else aten.mm)(*args, **more)),
        mock.patch.object(torch, "_grouped_mm", lambda *args: _on_either_side(grouped_mm, args)),
    ):
        yield
