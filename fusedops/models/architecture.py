"""A whole model as its family describes it, before any tensor is read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusedops.models.blocks import Block, PreNorm, Sandwich
from fusedops.models.layers.attention import Attention
from fusedops.models.layers.norm import Norm, NormLayer
from fusedops.models.projection import Projection
from fusedops.models.source import Linear, Source
from fusedops.weights.frozen_rows import FrozenWeight

EMBEDDING, FINAL_NORM, HEAD = "model.embed_tokens", "model.norm", "lm_head"


class Weights(NamedTuple):
    embedding: FrozenWeight
    blocks: list[Block]
    final_norm: NormLayer
    head: Projection


@dataclass(frozen=True)
class Architecture:
    vocab: int
    hidden: int
    tied: bool  # The head is the embedding.
    blocks: Sequence[PreNorm | Sandwich]
    final_norm: Norm
    embedding_scale: float = 1.0

    @property
    def attentions(self) -> list[Attention]:
        """The settings of the layers that have a KV cache."""
        return [block.attention for block in self.blocks if isinstance(block.attention, Attention)]

    def load(self, source: Source, after_each_block: Callable[[], object] = lambda: None) -> Weights:
        table = Linear(EMBEDDING, self.vocab, self.hidden)
        embedding, head = source.embedding_and_head(table, table._replace(name=HEAD), self.tied)
        blocks: list[Block] = []
        for index, block in enumerate(self.blocks):
            blocks.append(block.load(source, f"model.layers.{index}", self.hidden))
            after_each_block()
        return Weights(embedding.weight, blocks, self.final_norm.load(source, FINAL_NORM, self.hidden), head)
