"""Stand-ins for the PyTorch functions that reach a vendor's library, with that vendor's conditions and conventions.

Whatever the library would leave unwritten is NaN.
"""

import contextlib
import itertools
import math
from typing import NamedTuple
from unittest import mock

import torch


class Call(NamedTuple):
    name: str
    rows: int


calls: list[Call] = []
_PYTORCHS_ADDMM = torch.addmm
computes = True  # Otherwise a call is only checked and logged.


def _check_cublas(x, weight, out, out_dtype):
    """cuBLAS may add partial sums in 16 bits unless PyTorch's flags forbid it."""
    flags = torch.backends.cuda.matmul
    assert not flags.allow_bf16_reduced_precision_reduction
    assert not flags.allow_fp16_reduced_precision_reduction
    assert x.dtype == weight.dtype != torch.float32
    assert (out.shape, out.dtype) == ((len(x), weight.shape[1]), out_dtype or x.dtype)


def _mm(x, weight, *, out=None, out_dtype=None):
    if out is None:  # The call is PyTorch's own, or a reference's.
        return torch.ops.aten.mm(x, weight)
    _check_cublas(x, weight, out, out_dtype)
    calls.append(Call("mm", len(x)))
    return out.copy_(x.float() @ weight.float()) if computes else out


def _addmm(residual, x, weight, out_dtype=None, **options):
    out = options.get("out")
    if out is None or out.is_cuda:  # The pretend device has a kernel for calls that come from outside our ops.
        return _PYTORCHS_ADDMM(residual, x, weight, *([out_dtype] if out_dtype else []), **options)
    assert list(options) == ["out"]
    _check_cublas(x, weight, out, out_dtype)
    assert residual.dtype == out.dtype
    calls.append(Call("addmm" if residual is out else "copy and addmm", len(x)))
    return out.copy_(x.float() @ weight.float() + residual) if computes else out


def _scaled_mm(x, weight, x_scale, weight_scale, *, out_dtype, out):
    chip, (m, k), n = torch.cuda.get_device_properties(), x.shape, weight.shape[1]
    assert chip.gcnArchName.startswith("gfx950") if torch.version.hip else (chip.major, chip.minor) >= (8, 9)
    assert x.dtype == weight.dtype == torch.float8_e4m3fn
    assert (x.stride(1), weight.stride(0), k % 16, n % 16) == (1, 1, 0, 0)
    assert (out.shape, out.dtype, out.is_contiguous()) == ((m, n), out_dtype, True)
    if x_scale.numel() > 1:  # A scale for each 128 inputs, of each row and of each output.
        assert (chip.major, torch.version.hip, m % 4, k % 128) == (9, None, 0, 0)
        assert (x_scale.shape, x_scale.stride()) == ((m, k // 128), (1, m))
        assert (weight_scale.shape, weight_scale.stride()) == ((k // 128, n), (n, 1))
        x_scale, weight_scale = x_scale.repeat_interleave(128, 1), weight_scale.repeat_interleave(128, 0)
    calls.append(Call("_scaled_mm", len(x)))
    return out.copy_((x.float() * x_scale) @ (weight.float() * weight_scale)) if computes else out


def _grouped_along_k(left, right, offs):
    """Only in this layout may a group be empty, or have a size that is no multiple of 8."""
    assert (left.stride(0), left.stride(1) % 8, right.stride(0) % 8, right.stride(1)) == (1, 0, 0, 1)
    calls.append(Call("_grouped_mm", len(right)))
    ends = [0, *offs.tolist()]
    assert ends == sorted(ends)
    assert ends[-1] <= len(right)
    return torch.stack([left[:, a:b].float() @ right[a:b].float() for a, b in itertools.pairwise(ends)]).to(left.dtype)


def _grouped_mm(x, weight, offs=None, bias=None, out_dtype=None):
    assert not torch.version.hip, "PyTorch would read the offsets on the host"
    assert torch.cuda.get_device_properties().major in (9, 10), "PyTorch would read the offsets on the host"
    assert (x.dtype, weight.dtype, offs.dtype) == (torch.bfloat16, torch.bfloat16, torch.int32)
    if weight.dim() == 2:
        return _grouped_along_k(x, weight, offs)
    calls.append(Call("_grouped_mm", len(x)))
    out, ends = x.new_full((len(x), weight.shape[2]), math.nan), [0, *offs.tolist()]
    if computes:
        assert ends == sorted(ends)
        assert ends[-1] <= len(x)
        for matrix, (begin, end) in zip(weight, itertools.pairwise(ends), strict=True):
            out[begin:end] = x[begin:end].float() @ matrix.float()
    return out


def _flash_attention(
    q, k, v, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, return_debug_mask,
    *, scale=None, window_size_left=None, window_size_right=None,
):  # fmt: skip
    assert q.dtype == k.dtype == v.dtype != torch.float32
    assert cum_seq_q.dtype == cum_seq_k.dtype == torch.int32
    assert (q.shape[2] % 8, is_causal, dropout_p) == (0, True, 0)
    calls.append(Call("_flash_attention_forward", len(q)))
    out, lse = torch.full_like(q, math.nan), torch.full((q.shape[1], len(q)), math.nan)
    sequences = (map(slice, ends[:-1], ends[1:]) for ends in (cum_seq_q.tolist(), cum_seq_k.tolist()))
    for queries, keys in zip(*sequences, strict=True) if computes else ():
        count, length = queries.stop - queries.start, keys.stop - keys.start
        assert 0 <= count <= min(max_q, len(q) - queries.start)
        assert 0 <= length <= min(max_k, len(k) - keys.start)
        # FlashAttention aligns the last query with the last key. On ROCm, AOTriton may align the first with the first.
        age = (torch.arange(count) + (0 if torch.version.hip else length - count))[:, None] - torch.arange(length)
        visible = (age >= 0) & (age <= (length if window_size_left is None else window_size_left))
        heads_first = (t.transpose(0, 1).float() for t in (q[queries], k[keys], v[keys]))
        attended = torch.nn.functional.scaled_dot_product_attention(*heads_first, visible, scale=scale, enable_gqa=True)
        out[queries] = attended.transpose(0, 1)
        scores = torch.einsum(
            "qhd,khd->hqk", q[queries].float(), k[keys].float().repeat_interleave(q.shape[1] // k.shape[1], 1)
        )
        lse[:, queries] = (scores * scale).masked_fill(~visible, -math.inf).logsumexp(2)
    return out, None if torch.version.hip else lse, *(torch.empty(0) for _ in range(3))


def _cudnn_attention(q, k, v, bias, compute_log_sumexp, dropout_p, is_causal, return_debug_mask, *, scale=None):
    """It takes [batch, heads, tokens, D], and its result lies as q does. A masked value is multiplied by zero."""
    assert not torch.version.hip
    assert q.dtype == k.dtype == v.dtype != torch.float32
    assert (q.stride(3), q.shape[3] % 8, q.shape[2], bias, dropout_p, is_causal) == (1, 0, k.shape[2], None, 0, True)
    assert q.shape[3] <= 128
    calls.append(Call("cudnn_attention", q.shape[2]))
    out = torch.full_like(q, math.nan)
    if computes:
        keys, values = (each.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
        scores = q.float() @ keys.mT * (scale or q.shape[3] ** -0.5)
        out.copy_(scores.masked_fill(torch.ones_like(scores[0, 0]).triu(1) > 0, -math.inf).softmax(3) @ values)
    return out, *[None] * 8


# PyTorch's own modules look these up when they are imported.
_cudnn_attention.default = torch.ops.aten._scaled_dot_product_cudnn_attention.default
_cudnn_attention.overloads = _flash_attention.overloads = list


@contextlib.contextmanager
def installed():
    calls.clear()
    with (
        mock.patch.multiple(torch, mm=_mm, addmm=_addmm, _scaled_mm=_scaled_mm, _grouped_mm=_grouped_mm),
        mock.patch.object(torch.ops.aten, "_flash_attention_forward", _flash_attention),
        mock.patch.object(torch.ops.aten, "_scaled_dot_product_cudnn_attention", _cudnn_attention),
    ):
        yield
