"""CPU kernels for the PyTorch ops that reach a vendor's library, with the conditions that the GPU's impose.

Whatever the library would leave unwritten is NaN.
"""

import itertools
import math

import torch

from fusedops.native import vendor

_aten = torch.library.Library("aten", "IMPL")


def _mm(x, weight, out_dtype, *, out):
    assert x.dtype == weight.dtype != out_dtype == out.dtype == torch.float32
    assert out.shape == (len(x), weight.shape[1])
    return out.copy_(x.float() @ weight.float())


def _grouped_mm(x, weight, offs=None, bias=None, out_dtype=None):
    assert (x.dtype, weight.dtype, offs.dtype) == (torch.bfloat16, torch.bfloat16, torch.int32)
    ends = [0, *offs.tolist()]
    assert ends == sorted(ends)
    assert ends[-1] <= len(x)
    out = x.new_full((len(x), weight.shape[2]), math.nan)
    for matrix, (begin, end) in zip(weight, itertools.pairwise(ends), strict=True):
        out[begin:end] = x[begin:end].float() @ matrix.float()
    return out


def _flash_attention(
    q, k, v, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, return_debug_mask,
    *, scale=None, window_size_left=None, window_size_right=None,
):  # fmt: skip
    assert q.dtype == k.dtype == v.dtype != torch.float32
    assert (cum_seq_q.dtype, cum_seq_k.dtype, q.shape[2] % 8, is_causal, dropout_p) == (
        torch.int32,
        torch.int32,
        0,
        True,
        0,
    )
    out = torch.full_like(q, math.nan)
    for queries, keys in zip(
        *(map(slice, ends[:-1], ends[1:]) for ends in (cum_seq_q.tolist(), cum_seq_k.tolist())), strict=True
    ):
        count, length = queries.stop - queries.start, keys.stop - keys.start
        assert 0 <= count <= min(max_q, len(q) - queries.start)
        assert 0 <= length <= min(max_k, len(k) - keys.start)
        age = torch.arange(length - count, length)[:, None] - torch.arange(length)
        visible = (age >= 0) & (age <= (length if window_size_left is None else window_size_left))
        heads_first = (t.transpose(0, 1).float() for t in (q[queries], k[keys], v[keys]))
        attended = torch.nn.functional.scaled_dot_product_attention(*heads_first, visible, scale=scale, enable_gqa=True)
        out[queries] = attended.transpose(0, 1)
    return out, *(torch.empty(0) for _ in range(4))


def install():
    """Makes the CPU stand for a GPU that has every library."""
    _aten.impl("mm.dtype_out", _mm, "CPU")
    _aten.impl("_grouped_mm", _grouped_mm, "CPU")
    _aten.impl("_flash_attention_forward", _flash_attention, "CPU")
    vendor.libraries_of = lambda device: set(vendor.Library)
