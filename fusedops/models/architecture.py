"""A whole model as its family describes it, before any tensor is read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusedops.models.blocks import Block, PreNorm, Sandwich
from fusedops.models.layers.attention import Attention
from fusedops.models.layers.norm import Norm, NormLayer
from fusedops.models.layers.projection import Projection
from fusedops.models.layers.source import Linear, Source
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
        embedding, head = self.load_embedding_and_head(source)
        blocks: list[Block] = []
        for index in range(len(self.blocks)):
            blocks.append(self.load_block(source, index))
            after_each_block()
        return Weights(embedding, blocks, self.load_final_norm(source), head)

    def load_embedding_and_head(self, source: Source) -> tuple[FrozenWeight, Projection]:
        table = Linear(EMBEDDING, self.vocab, self.hidden)
        embedding, head = source.embedding_and_head(table, table._replace(name=HEAD), self.tied)
        return embedding.weight, head

    def load_block(self, source: Source, index: int) -> Block:
        return self.blocks[index].load(source, f"model.layers.{index}", self.hidden)

    def load_final_norm(self, source: Source) -> NormLayer:
        return self.final_norm.load(source, FINAL_NORM, self.hidden)
