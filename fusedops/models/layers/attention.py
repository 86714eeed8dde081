"""Softmax attention over a paged KV cache, from the QKV projection to the output projection."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from fusedops.models.layers.batch import Batch
from fusedops.models.layers.norm import Norm
from fusedops.models.layers.projection import Joined, Projection
from fusedops.models.layers.rope import Rope, Rotations
from fusedops.models.layers.source import Linear, Source, side_by_side
from fusedops.models.layers.state import LayerState, PerToken
from fusedops.ops.attention_step import qk_norm_rope_attention
from fusedops.ops.cache_write import qk_norm_rope_cache
from fusedops.ops.gate import sigmoid_gate
from fusedops.ops.varlen_attention import flash_varlen_attention


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    window: int | None = None
    scale: float | None = None  # The factor on the scores, which is by default `head_dim ** -0.5`.
    qk_norm: Norm | None = None  # It normalises each head of q and of k.
    qkv_bias: bool = False
    out_bias: bool = False
    gated: bool = False  # Each head of q has its features, and then as many logits of a gate on its result.
    sinks: bool = False
    inputs: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # A single name stands for one layer that holds all three.

    def load(self, source: Source, block: str, hidden: int) -> "AttentionLayer":
        prefix, dim, q_stride = f"{block}.self_attn", self.head_dim, self.head_dim * (1 + self.gated)
        heads, kv_heads = (
            source.ranks.share(self.heads, "attention heads"),
            source.ranks.share(self.kv_heads, "KV heads"),
        )
        widths = self.heads * q_stride, self.kv_heads * dim, self.kv_heads * dim
        q, k, v = side_by_side(prefix, self.inputs, widths, hidden, self.qkv_bias)
        features = self.rope.feature_order()
        rows = [
            *q.of_heads(heads, q_stride, features),
            *k.of_heads(kv_heads, dim, features),
            *v.of_heads(kv_heads, dim, [range(dim)]),
            *q.of_heads(heads, q_stride, [range(dim, q_stride)]),  # These are the gates, if there are any.
        ]

        def norm_weight(name: str) -> Tensor | None:
            if self.qk_norm is None:
                return None
            weight = self.qk_norm.load(source, f"{prefix}.{name}", dim).weight
            return torch.cat([weight[part.start : part.stop] for part in features])

        return AttentionLayer(
            settings=self,
            heads=len(heads),
            kv_heads=len(kv_heads),
            qkv=source.column_parallel(rows),
            q_norm=norm_weight("q_norm"),
            k_norm=norm_weight("k_norm"),
            sinks=source.vector(f"{prefix}.sinks", self.heads)[heads.start : heads.stop] if self.sinks else None,
            out=source.row_parallel(Linear(f"{prefix}.o_proj", hidden, self.heads * dim, self.out_bias)),
        )


@dataclass(frozen=True, slots=True)
class AttentionLayer:
    settings: Attention
    # These two count this rank's heads.
    heads: int
    kv_heads: int
    qkv: Joined  # Its outputs are q, k and v, and then the gates, if there are any.
    q_norm: Tensor | None
    k_norm: Tensor | None
    sinks: Tensor | None
    out: Projection

    @property
    def widest_activation(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.settings.head_dim

    def state(self, cache_dtype: torch.dtype) -> tuple[PerToken, ...]:
        """Declares the keys and the values."""
        return (PerToken(self.kv_heads, self.settings.head_dim, cache_dtype),) * 2

    def weight_bytes(self) -> int:
        return self.qkv.nbytes + self.out.weight.nbytes

    def keys_read(self, length: int) -> int:
        """How many cached tokens a decode step reads, for a sequence of that length."""
        return min(length, self.settings.window or length)

    def __call__(
        self, x: Tensor, residual: Tensor | None, batch: Batch, rotations: Rotations, state: LayerState
    ) -> Tensor:
        settings, (k_cache, v_cache), (cos, sin) = self.settings, state, rotations[self.settings.rope]
        eps = 0.0 if settings.qk_norm is None else settings.qk_norm.eps
        projected, width = self.qkv(x), (self.heads + 2 * self.kv_heads) * settings.head_dim
        qkv = projected[:, :width].unflatten(1, (-1, settings.head_dim))
        slots = batch.slots[batch.group]
        if batch.q_starts is None:
            assert batch.arrivals is not None
            block_table = batch.block_table[batch.group]
            attended = qk_norm_rope_attention(
                qkv, cos, sin, k_cache, v_cache, slots, batch.seq_lens, block_table, batch.arrivals,
                q_weight=self.q_norm, k_weight=self.k_norm, eps=eps, out_dtype=x.dtype,
                window=settings.window, max_keys=batch.max_keys, scale=settings.scale, sinks=self.sinks,
            ).flatten(1)  # fmt: skip
        else:
            q, k, v = qkv.split_with_sizes((self.heads, self.kv_heads, self.kv_heads), 1)
            q = qk_norm_rope_cache(
                q, k, v, cos, sin, k_cache, v_cache, slots,
                q_weight=self.q_norm, k_weight=self.k_norm, eps=eps, out_dtype=x.dtype,
            )  # fmt: skip
            attend = functools.partial(self._attend, state, batch.group)
            attended = batch.mix(attend, q, self.heads * settings.head_dim, x.dtype)
        y = sigmoid_gate(attended, projected[:, width:]) if settings.gated else attended
        return self.out(y) if residual is None else self.out.added_to(residual, y)

    def _attend(self, state: LayerState, group: int, q: Tensor, batch: Batch) -> Tensor:
        assert batch.part_starts is not None
        parts = [
            flash_varlen_attention(
                q[part.tokens], state[0], state[1], batch.part_starts[part.starts], batch.seq_lens[part.rows],
                block_table=batch.block_table[group, part.rows], window=self.settings.window,
                scale=self.settings.scale, sinks=self.sinks,
                max_keys=part.max_keys, max_queries=part.max_queries, cached_keys=part.cached_keys,
            )
            for part in batch.parts
        ]  # fmt: skip
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).flatten(1)
