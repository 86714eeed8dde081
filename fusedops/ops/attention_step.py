"""The private op that is all of a decode step's attention, so that a GPU can make it one launch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.ops.attention import flash_decode_attention
from fusedops.ops.cache_write import qk_norm_rope_cache
from fusedops.ops.registry import define


class StepArguments(NamedTuple):
    out: Tensor
    k_cache: Tensor
    v_cache: Tensor
    arrivals: Tensor
    qkv: Tensor
    cos: Tensor
    sin: Tensor
    slots: Tensor
    seq_lens: Tensor
    block_table: Tensor
    q_weight: Tensor | None
    k_weight: Tensor | None
    eps: float
    window: int | None
    max_keys: int | None
    scale: float | None
    sinks: Tensor | None

    def split_heads(self) -> tuple[Tensor, Tensor, Tensor]:
        kv_heads = self.k_cache.shape[1]
        q, k, v = self.qkv.split_with_sizes((self.out.shape[1], kv_heads, kv_heads), 1)
        return q, k, v

    def seq_starts(self) -> Tensor | None:
        return None if self.window is None else (self.seq_lens - self.window).clamp_min(0)


def qk_norm_rope_attention(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    arrivals: Tensor,
    *,
    out_dtype: torch.dtype,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    window: int | None = None,
    max_keys: int | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`qk_norm_rope_cache`, and then `flash_decode_attention` on its queries. Returns `[B, Hq, D]`.

    A GPU reads `seq_lens`, `block_table` and the old keys while the kernels before this one may still run. Some
    kernel that is not lean must therefore have run since they were written, as the embedding's do in every step.

    Args:
        qkv: `[B, Hq + 2 Hkv, D]`, one new token for each row.
        cos, sin: a row for each token.
        slots: where position `seq_lens[b] - 1` lies. A padding row has a length of 0 and a negative slot.
        arrivals: int32 `[B * Hq]` zeros, with which a GPU's blocks count each other. They are left as zeros.
        max_keys: a bound on `seq_lens`, from which a GPU chooses its kernel.
    """
    out = qkv.new_empty(qkv.shape[0], qkv.shape[1] - 2 * k_cache.shape[1], qkv.shape[2], dtype=out_dtype)
    _step(
        out, k_cache, v_cache, arrivals, qkv, cos, sin, slots, seq_lens, block_table, q_weight, k_weight, eps, window,
        max_keys, scale, sinks,
    )  # fmt: skip
    return out


def _reference(*args: Any) -> None:
    step = StepArguments(*args)
    caches, starts = (step.k_cache, step.v_cache), step.seq_starts()
    q = qk_norm_rope_cache(
        *step.split_heads(), step.cos, step.sin, *caches, step.slots,
        q_weight=step.q_weight, k_weight=step.k_weight, eps=step.eps, out_dtype=step.out.dtype,
    )  # fmt: skip
    step.out.copy_(
        flash_decode_attention(
            q,
            *caches,
            step.seq_lens,
            seq_starts=starts,
            block_table=step.block_table,
            scale=step.scale,
            sinks=step.sinks,
        )
    )


_step = define(
    "qk_norm_rope_attention(Tensor(a!) out, Tensor(b!) k_cache, Tensor(c!) v_cache, Tensor(d!) arrivals, Tensor qkv,"
    " Tensor cos, Tensor sin, Tensor slots, Tensor seq_lens, Tensor block_table, Tensor? q_weight, Tensor? k_weight,"
    " float eps, int? window, SymInt? max_keys, float? scale, Tensor? sinks) -> ()",
    lambda *_: None,
    _reference,
)
