"""Softmax attention over a paged KV cache, from the QKV projection to the output projection."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops.models.batch import AttentionPart, Batch
from fusedops.models.layers.projection import Joined, Projection
from fusedops.models.state import LayerState, PerToken
from fusedops.ops.attention_step import qk_norm_rope_attention
from fusedops.ops.cache_write import qk_norm_rope_cache
from fusedops.ops.delta_net import sigmoid_gate
from fusedops.ops.varlen_attention import flash_varlen_attention


class Rotations(NamedTuple):
    """RoPE's tables, with a row for each token of a step."""

    cos: Tensor
    sin: Tensor


@dataclass(frozen=True, slots=True)
class Attention:
    qkv: Joined  # And then the gates, if it has them.
    q_norm: Tensor | None
    k_norm: Tensor | None
    out: Projection
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None
    eps: float
    is_gated: bool

    def state(self, cache_dtype: torch.dtype) -> tuple[PerToken, ...]:
        """The keys and the values."""
        return (PerToken(self.kv_heads, self.head_dim, cache_dtype),) * 2

    def weight_bytes(self) -> int:
        return self.qkv.nbytes + self.out.weight.nbytes

    def __call__(self, x: Tensor, residual: Tensor, batch: Batch, rotations: Rotations, state: LayerState) -> Tensor:
        """Takes the normalised tokens, and returns the fp32 residual with their result added."""
        (k_cache, v_cache), (cos, sin) = state, rotations
        projected, width = self.qkv(x), (self.heads + 2 * self.kv_heads) * self.head_dim
        qkv = projected[:, :width].unflatten(1, (-1, self.head_dim))
        if batch.q_starts is None:
            assert batch.arrivals is not None
            attended = qk_norm_rope_attention(
                qkv, cos, sin, k_cache, v_cache, batch.slots, batch.seq_lens, batch.block_table, batch.arrivals,
                q_weight=self.q_norm, k_weight=self.k_norm, eps=self.eps, out_dtype=x.dtype,
                window=self.window, max_keys=batch.max_keys,
            )  # fmt: skip
        else:
            q, k, v = qkv.split_with_sizes((self.heads, self.kv_heads, self.kv_heads), 1)
            q = qk_norm_rope_cache(
                q, k, v, cos, sin, k_cache, v_cache, batch.slots,
                q_weight=self.q_norm, k_weight=self.k_norm, eps=self.eps, out_dtype=x.dtype,
            )  # fmt: skip
            parts = [self._attend(q, state, batch, part) for part in batch.parts]
            attended = parts[0] if len(parts) == 1 else torch.cat(parts)
        y = sigmoid_gate(attended.flatten(1), projected[:, width:]) if self.is_gated else attended.flatten(1)
        return self.out.added_to(residual, y)

    def _attend(self, q: Tensor, state: LayerState, batch: Batch, part: AttentionPart) -> Tensor:
        assert batch.part_starts is not None
        return flash_varlen_attention(
            q[part.tokens], state[0], state[1], batch.part_starts[part.starts], batch.seq_lens[part.rows],
            block_table=batch.block_table[part.rows], window=self.window,
            max_keys=part.max_keys, max_queries=part.max_queries, cached_keys=part.cached_keys,
        )  # fmt: skip
