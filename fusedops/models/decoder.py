"""The forward pass, for prefill, decode and both at once. It does no work on the host, and knows no generation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops.models.batch import Batch
from fusedops.models.config import Config
from fusedops.models.layers.attention import Attention, Rotations
from fusedops.models.layers.delta_net import DeltaNet
from fusedops.models.layers.experts import Experts
from fusedops.models.layers.mlp import MLP
from fusedops.models.layers.projection import Matrix, Projection
from fusedops.models.parallel import Ranks
from fusedops.models.state import Declarations, State, sequence_bytes, token_bytes
from fusedops.ops.norm import rms_norm


class Layer(NamedTuple):
    attention_norm: Tensor
    attention: Attention | DeltaNet
    mlp_norm: Tensor
    mlp: MLP | Experts

    def weight_bytes(self, tokens: int | None = None) -> int:
        """What a step of so many tokens reads, or with None all that the layer holds."""
        return self.attention.weight_bytes() + self.mlp.weight_bytes(tokens)


class Embedded(NamedTuple):
    """What PyTorch's own ops make of a step's tokens and positions."""

    residual: Tensor
    cos: Tensor
    sin: Tensor


@dataclass(eq=False)
class Decoder:
    config: Config  # Of this rank's share.
    ranks: Ranks
    dtype: torch.dtype
    cache_dtype: torch.dtype
    embedding: Matrix
    rope_frequencies: Tensor  # For every pair of features: zero for those that do not rotate.
    rope_gains: Tensor | None  # Factors on cos and sin.
    layers: list[Layer]
    final_norm: Tensor
    head: Projection
    chunk_tokens: int  # The most that one step should have.

    @property
    def device(self) -> torch.device:
        return self.final_norm.device

    @property
    def is_recurrent(self) -> bool:
        return any(self.config.recurrent)

    def declarations(self) -> Declarations:
        return [layer.attention.state(self.cache_dtype) for layer in self.layers]

    def bytes_per_step(self, lengths: Sequence[int]) -> int:
        total = self.head.weight.nbytes + sum(layer.weight_bytes(len(lengths)) for layer in self.layers)
        for declared, window in zip(self.declarations(), self.config.windows, strict=True):
            keys = sum(min(length, window or length) for length in lengths)
            total += keys * token_bytes([declared]) + 2 * len(lengths) * sequence_bytes([declared])
        return total

    def forward(self, batch: Batch, state: State) -> Tensor:
        """Adds the batch's tokens to the state, and returns the fp32 logits of the wanted ones."""
        return self.run_layers(self.embed(batch), batch, state)

    def embed(self, batch: Batch) -> Embedded:
        angles, gains = torch.outer(batch.positions, self.rope_frequencies), self.rope_gains
        cos, sin = (angles.cos(), angles.sin()) if gains is None else (angles.cos() * gains, angles.sin() * gains)
        return Embedded(self.embedding._look_up(batch.tokens), cos, sin)

    def run_layers(self, embedded: Embedded, batch: Batch, state: State) -> Tensor:
        """For one rank, and with all tokens wanted, this uses only fused ops and views, so a CPU can record it."""
        residual, rotations, ranks = embedded.residual, Rotations(embedded.cos, embedded.sin), self.ranks

        def normalised(weight: Tensor) -> Tensor:
            return rms_norm(residual, weight, eps=self.config.eps, out_dtype=self.dtype)

        for layer, layer_state in zip(self.layers, state, strict=True):
            x = normalised(layer.attention_norm)
            residual = ranks.sum(layer.attention(x, ranks.addend(residual), batch, rotations, layer_state))
            if batch.wanted is not None and layer is self.layers[-1]:
                residual = residual[batch.wanted]  # The other tokens feed nothing more.
            x = normalised(layer.mlp_norm)
            residual = ranks.sum(layer.mlp(x, ranks.addend(residual)))
        return self.head(normalised(self.final_norm))
