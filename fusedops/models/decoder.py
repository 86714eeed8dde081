"""The forward pass, for prefill, decode and both at once. It does no work on the host, and knows no generation."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops.models.architecture import Architecture, Weights
from fusedops.models.devices import free_bytes, traits_of
from fusedops.models.layers.batch import Batch
from fusedops.models.layers.page_groups import PageGroups, by_window
from fusedops.models.layers.parallel import Ranks
from fusedops.models.layers.rope import Rotations
from fusedops.models.layers.state import Declarations, State, sequence_bytes, token_bytes
from fusedops.ops.routing import MAX_ROUTES


class Embedded(NamedTuple):
    """What PyTorch's own ops make of a step's tokens and positions."""

    residual: Tensor
    rotations: Rotations

    def tensors(self) -> list[Tensor]:
        return [self.residual, *itertools.chain.from_iterable(self.rotations.values())]


class Decoder:
    def __init__(
        self, architecture: Architecture, weights: Weights, ranks: Ranks, cache_dtype: torch.dtype, context: int
    ) -> None:
        self.embedding, self.blocks, self.final_norm, self.head = weights
        self.ranks, self.cache_dtype, self.context, self.vocab = ranks, cache_dtype, context, architecture.vocab
        self.dtype, self.device = self.final_norm.dtype, self.final_norm.weight.device
        self.attention_heads = max((each.heads for each in architecture.attentions), default=0) // ranks.count
        self.is_recurrent = sequence_bytes(self.declarations()) > 0
        self.chunk_tokens = self._fitting_chunk_tokens()  # The most tokens that one step should have.
        self._embedding_scale = architecture.embedding_scale
        ropes = dict.fromkeys(each.rope for each in architecture.attentions)
        self._rope_tables = {rope: rope.table_on(self.device) for rope in ropes}

    def declarations(self) -> Declarations:
        return [block.attention.state(self.cache_dtype) for block in self.blocks]

    def page_groups(self) -> PageGroups:
        """A window that covers the whole context counts as none."""
        windows = (block.attention.keys_read(self.context) for block in self.blocks)
        return by_window([window if window < self.context else None for window in windows])

    def weight_bytes(self, tokens: int | None = None) -> int:
        """What a step of so many tokens reads of the blocks, or with None all that they hold."""
        return sum(block.attention.weight_bytes() + block.mlp.weight_bytes(tokens) for block in self.blocks)

    def bytes_per_step(self, lengths: Sequence[int]) -> int:
        total = self.head.weight.nbytes + self.weight_bytes(len(lengths))
        for block, declared in zip(self.blocks, self.declarations(), strict=True):
            keys = sum(map(block.attention.keys_read, lengths))
            total += keys * token_bytes([declared]) + 2 * len(lengths) * sequence_bytes([declared])
        return total

    def embed(self, batch: Batch) -> Embedded:
        residual = self.embedding._look_up(batch.tokens)
        if self._embedding_scale != 1:
            residual = residual * self._embedding_scale
        return Embedded(residual, {rope: table.at(batch.positions) for rope, table in self._rope_tables.items()})

    def run_blocks(self, embedded: Embedded, batch: Batch, state: State) -> Tensor:
        """For one rank, and with all tokens wanted, this uses only fused ops and views, so a CPU can record it."""
        return self.head(self.final_states(embedded, batch, state))

    def final_states(self, embedded: Embedded, batch: Batch, state: State) -> Tensor:
        """Adds the batch's tokens to the state, and returns the head's input for the wanted ones."""
        return self.from_last_mlp(self.up_to_last_mlp(embedded, batch, state), batch.wanted)

    def up_to_last_mlp(self, embedded: Embedded, batch: Batch, state: State) -> Tensor:
        """The part that every token needs, since later tokens attend to it. Returns the residual."""
        residual, rotations = embedded
        for layer, (block, block_state) in enumerate(zip(self.blocks, state, strict=True)):
            residual = block.attend(residual, batch.for_layer(layer), rotations, block_state)
            if block is not self.blocks[-1]:
                residual = block.feed_forward(residual)
        return residual

    def from_last_mlp(self, residual: Tensor, wanted: Tensor | None) -> Tensor:
        return self.final_norm(self.blocks[-1].feed_forward(residual if wanted is None else residual[wanted]))

    def _fitting_chunk_tokens(self) -> int:
        """A chunk is as long as the device profits from, if its activations fit in an eighth of the free memory."""
        least, most = traits_of(self.device).chunk_tokens
        if least == most:
            return least
        # The widest moment of a layer holds about four fp32 copies of a token's largest activation.
        widest = max(layer.widest_activation for block in self.blocks for layer in (block.attention, block.mlp))
        routes = max(1, *(block.mlp.routes_per_token for block in self.blocks))
        fitting = min(free_bytes(self.device) // 8 // (16 * widest), MAX_ROUTES // routes)
        return self.ranks.least(min(max(fitting, least), most), self.device)
