"""The table of `flash_varlen_attention`. For long prompts, the pages are gathered for one of the vendor's kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.gpu import kernels, vendor
from fusedops.gpu.table import Entry, Table, always
from fusedops.gpu.vendor import Library
from fusedops.native.first_use import LIBRARY

_LEAST_QUERIES = 128  # For a sequence, on average.
_MOST_GATHERED_BYTES = 1 << 30
# cuDNN builds a plan for each new length, which takes far longer than the attention, so it gets only a few lengths.
CUDNN_QUERIES_STEP = 512


class Attention(NamedTuple):
    """The op's arguments."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    k_scale: Tensor | None
    v_scale: Tensor | None
    q_starts: Tensor
    seq_lens: Tensor
    block_table: Tensor | None
    window: int | None
    scale: float | None
    max_keys: int | None
    max_queries: int | None
    cached_keys: int | None
    return_lse: bool
    sinks: Tensor | None

    @property
    def capacity(self) -> int:
        """The longest that a sequence may be."""
        addressed = self.k_cache.shape[2] * (1 if self.block_table is None else self.block_table.shape[1])
        return addressed if self.max_keys is None else min(addressed, self.max_keys)

    @property
    def most_keys(self) -> int:
        """In all sequences together."""
        most = len(self.seq_lens) * self.capacity
        return most if self.cached_keys is None else min(most, len(self.q) + self.cached_keys)

    @property
    def has_window(self) -> bool:
        return self.window is not None and self.window < self.capacity

    def gathered(self, most_keys: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        cache = self.k_cache, self.v_cache, self.k_scale, self.v_scale
        sequences = self.q_starts, self.seq_lens, self.block_table
        return kernels.gather_keys(self.q, *cache, *sequences, self.window, self.max_keys, most_keys)


def _can_gather(call: Attention, library: Library) -> bool:
    q, (_, kv_heads, _, dim) = call.q, call.k_cache.shape
    return (
        call.max_keys is not None
        and not call.return_lse
        and q.element_size() == 2
        and dim % 8 == 0
        and q.numel() > 0
        and call.k_cache.numel() > 0
        and 0 < 4 * call.most_keys * kv_heads * dim <= _MOST_GATHERED_BYTES
        and kernels.is_aligned(q)
        and library in vendor.libraries_of(q.device)
    )


def _flash_accepts(call: Attention) -> bool:
    onto_cache = Library.FLASH_ATTENTION if call.cached_keys == 0 else Library.FLASH_ATTENTION_ONTO_CACHE
    return _can_gather(call, onto_cache if call.sinks is None else Library.FLASH_ATTENTION_WITH_SINKS)


def _flash(call: Attention) -> tuple[Tensor, Tensor]:
    """SDPA's flash kernel, in its form for packed sequences."""
    q, (keys, values, q_offsets, key_offsets) = call.q, call.gathered(call.most_keys)
    left, right = (call.window - 1, 0) if call.window and call.has_window else (None, None)
    max_queries = len(q) if call.max_queries is None else min(len(q), call.max_queries)
    out, lse, *_ = torch.ops.aten._flash_attention_forward(
        q, keys, values, q_offsets, key_offsets, max_queries, call.capacity, 0.0, True, False,
        scale=q.shape[2] ** -0.5 if call.scale is None else call.scale, window_size_left=left, window_size_right=right,
    )  # fmt: skip
    if call.sinks is not None:
        # A sink takes its share of the softmax and adds no value. The log-sum-exp is [heads, tokens].
        out.mul_((lse.T - call.sinks).sigmoid()[:, :, None])
    return _without_padding(out, q_offsets)


def _cudnn_accepts(call: Attention) -> bool:
    """cuDNN's kernel for packed sequences takes no grouped heads, so this is its dense one, on one new prompt."""
    is_one_prompt = len(call.seq_lens) == 1 and call.cached_keys == 0 and len(call.q) > 1
    is_plain = (
        call.sinks is None and not call.has_window and call.q.shape[2] <= 128 and (call.scale is None or call.scale > 0)
    )
    return is_one_prompt and is_plain and _can_gather(call, Library.CUDNN_ATTENTION)


def _cudnn(call: Attention) -> tuple[Tensor, Tensor]:
    keys, values, q_offsets, key_offsets = call.gathered(len(call.q))
    for side in (keys, values):
        kernels.zero_tail(side, key_offsets)  # The padding is masked, but zero times NaN would be NaN.
    by_head = (each.transpose(0, 1)[None] for each in (call.q, keys, values))
    out, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        *by_head, None, False, 0.0, True, False, scale=call.scale
    )
    return _without_padding(out[0].transpose(0, 1).contiguous(), q_offsets)


def _without_padding(out: Tensor, q_offsets: Tensor) -> tuple[Tensor, Tensor]:
    kernels.zero_tail(out, q_offsets)
    return out, out.new_empty(0, dtype=torch.float32)


def contest_of(call: Attention) -> str | None:
    if len(call.seq_lens) != 1 or len(call.q) % CUDNN_QUERIES_STEP:
        return None
    return f"{torch.cuda.get_device_properties(call.q.device).name}, attention over one prompt"


table = Table(
    "flash_varlen_attention",
    Entry("cudnn", _cudnn_accepts, _cudnn, pays=lambda call: False),  # It serves where it has been timed as fastest.
    Entry("flash", _flash_accepts, _flash, pays=lambda call: len(call.q) >= _LEAST_QUERIES * len(call.seq_lens)),
    Entry("general", always, lambda call: torch.ops.fusedops_gpu.flash_varlen_attention.default(*call)),
    suite=LIBRARY,
    contest=contest_of,
)


def has_few_queries(*args: Any) -> bool:
    call = Attention(*args)
    return table.forced is None and (call.max_keys is None or call.q.dim() != 3 or len(call.q) < _LEAST_QUERIES)


def flash_varlen_attention(_: Any, *args: Any) -> tuple[Tensor, Tensor]:
    return table(Attention(*args))
