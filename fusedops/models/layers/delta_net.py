"""A gated delta net, from its input projections to its output projection."""

import dataclasses
import functools
import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from fusedops.models.layers.batch import Batch
from fusedops.models.layers.parallel import Ranks
from fusedops.models.layers.projection import Joined, Projection
from fusedops.models.layers.rope import Rotations
from fusedops.models.layers.source import Linear, Rows, Source
from fusedops.models.layers.state import LayerState, PerSequence
from fusedops.ops.delta_net import Recurrence, causal_conv, delta_net


@dataclass(frozen=True)
class DeltaNet:
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    taps: int  # The number of tokens that the convolution spans.
    eps: float
    by_key_head: bool = False  # The checkpoint joins the input projections, and groups their rows by key head.

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def values(self) -> int:
        return self.heads * self.value_dim

    @property
    def channels(self) -> int:
        """The convolution has a channel for each feature of q, k and v."""
        return 2 * self.keys + self.values

    def load(self, source: Source, block: str, hidden: int) -> "DeltaNetLayer":
        prefix, ranks = f"{block}.linear_attn", source.ranks
        key_heads, heads = ranks.share(self.key_heads, "key heads of a delta net"), ranks.part(self.heads)
        rows = (self._grouped_inputs if self.by_key_head else self._separate_inputs)(f"{prefix}.in_proj", hidden, ranks)
        conv_weight = source.vector(f"{prefix}.conv1d.weight", self.channels, 1, self.taps)
        return DeltaNetLayer(
            sizes=dataclasses.replace(self, key_heads=len(key_heads), heads=len(heads)),
            inputs=source.column_parallel(rows),
            conv_weight=torch.cat([conv_weight[c.start : c.stop, 0] for c in self._own_channels(ranks)]).T.contiguous(),
            a_log=source.vector(f"{prefix}.A_log", self.heads, typical=1)[heads.start : heads.stop],
            dt_bias=source.vector(f"{prefix}.dt_bias", self.heads, typical=-3)[heads.start : heads.stop],
            norm=source.vector(f"{prefix}.norm.weight", self.value_dim, typical=1),
            out=source.row_parallel(Linear(f"{prefix}.out_proj", hidden, self.values)),
        )

    def _own_channels(self, ranks: Ranks) -> list[range]:
        """A rank's q, k and v, where all of q comes first, then k, and then v."""
        return [ranks.part(self.keys), ranks.part(self.keys, self.keys), ranks.part(self.values, 2 * self.keys)]

    def _separate_inputs(self, name: str, hidden: int, ranks: Ranks) -> list[Rows]:
        qkv, z = Linear(f"{name}_qkv", self.channels, hidden), Linear(f"{name}_z", self.values, hidden)
        b, a = (Linear(f"{name}_{part}", self.heads, hidden, is_sensitive=True) for part in "ba")
        shares = (layer.rows.part(ranks.part(layer.outputs)) for layer in (z, b, a))
        return [*map(qkv.rows.part, self._own_channels(ranks)), *shares]

    def _grouped_inputs(self, name: str, hidden: int, ranks: Ranks) -> list[Rows]:
        def ungrouped(layer: Linear, widths: list[int]) -> list[Rows]:
            parts = itertools.starmap(range, itertools.pairwise(itertools.accumulate(widths, initial=0)))
            own = ranks.part(self.key_heads)
            return [rows for part in parts for rows in layer.rows.of_heads(own, sum(widths), [part])]

        group = self.heads // self.key_heads
        qkvz = Linear(f"{name}_qkvz", self.channels + self.values, hidden)
        ba = Linear(f"{name}_ba", 2 * self.heads, hidden, is_sensitive=True)
        return ungrouped(qkvz, [self.key_dim] * 2 + [group * self.value_dim] * 2) + ungrouped(ba, [group] * 2)


@dataclass(frozen=True, slots=True)
class DeltaNetLayer:
    sizes: DeltaNet  # These count this rank's heads.
    inputs: Joined  # Its outputs are q, k, v, z, b and a.
    conv_weight: Tensor  # [taps, channels]
    a_log: Tensor
    dt_bias: Tensor
    norm: Tensor
    out: Projection

    @property
    def widest_activation(self) -> int:
        return self.sizes.channels

    def state(self, cache_dtype: torch.dtype) -> tuple[PerSequence, ...]:
        """Declares the convolution's last inputs, and each head's matrix."""
        sizes = self.sizes
        return PerSequence((sizes.taps - 1, sizes.channels)), PerSequence((sizes.heads, sizes.key_dim, sizes.value_dim))

    def weight_bytes(self) -> int:
        return self.inputs.nbytes + self.out.weight.nbytes

    def keys_read(self, length: int) -> int:
        return 0

    def __call__(
        self, x: Tensor, residual: Tensor | None, batch: Batch, rotations: Rotations, state: LayerState
    ) -> Tensor:
        y = batch.mix(functools.partial(self._recur, state, x.dtype), self.inputs(x), self.sizes.values, x.dtype)
        return self.out(y) if residual is None else self.out.added_to(residual, y)

    def _recur(self, state: LayerState, dtype: torch.dtype, projected: Tensor, batch: Batch) -> Tensor:
        assert batch.state_reads is not None
        assert batch.state_writes is not None
        sizes, recurrence = self.sizes, Recurrence(batch.q_starts, batch.state_reads, batch.state_writes)
        qkv, z, b, a = projected.split_with_sizes((sizes.channels, sizes.values, sizes.heads, sizes.heads), 1)
        qkv = causal_conv(qkv, self.conv_weight, state[0], recurrence)
        return delta_net(
            qkv, z, a, b, self.a_log, self.dt_bias, self.norm, state[1], recurrence, eps=sizes.eps, out_dtype=dtype
        )
