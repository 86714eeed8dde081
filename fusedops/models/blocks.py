"""How a block wires its norms and its two layers to the residual, which stays in fp32."""

from dataclasses import dataclass

from torch import Tensor

from fusedops.models.layers.attention import Attention, AttentionLayer
from fusedops.models.layers.batch import Batch
from fusedops.models.layers.delta_net import DeltaNet, DeltaNetLayer
from fusedops.models.layers.experts import Experts, ExpertsLayer
from fusedops.models.layers.mlp import MLP, MLPLayer
from fusedops.models.layers.norm import Norm, NormLayer
from fusedops.models.layers.parallel import Ranks
from fusedops.models.layers.rope import Rotations
from fusedops.models.layers.source import Source
from fusedops.models.layers.state import LayerState


@dataclass(frozen=True)
class PreNorm:
    """`h += layer(norm(h))`, for the attention and then for the MLP."""

    norm: Norm
    attention: Attention | DeltaNet
    mlp: MLP | Experts

    def load(self, source: Source, name: str, hidden: int) -> "PreNormBlock":
        return PreNormBlock(
            ranks=source.ranks,
            before_attention=self.norm.load(source, f"{name}.input_layernorm", hidden),
            attention=self.attention.load(source, name, hidden),
            before_mlp=self.norm.load(source, f"{name}.post_attention_layernorm", hidden),
            mlp=self.mlp.load(source, name, hidden),
        )


@dataclass(frozen=True, slots=True)
class PreNormBlock:
    """Each layer's last GEMM adds the residual."""

    ranks: Ranks
    before_attention: NormLayer
    attention: AttentionLayer | DeltaNetLayer
    before_mlp: NormLayer
    mlp: MLPLayer | ExpertsLayer

    def attend(self, residual: Tensor, batch: Batch, rotations: Rotations, state: LayerState) -> Tensor:
        x = self.before_attention(residual)
        return self.ranks.sum(self.attention(x, self.ranks.addend(residual), batch, rotations, state))

    def feed_forward(self, residual: Tensor) -> Tensor:
        x = self.before_mlp(residual)
        return self.ranks.sum(self.mlp(x, self.ranks.addend(residual)))


@dataclass(frozen=True)
class Sandwich:
    """`h += norm(layer(norm(h)))`, for the attention and then for the MLP."""

    norm: Norm
    attention: Attention
    mlp: MLP

    def load(self, source: Source, name: str, hidden: int) -> "SandwichBlock":
        return SandwichBlock(
            ranks=source.ranks,
            before_attention=self.norm.load(source, f"{name}.input_layernorm", hidden),
            attention=self.attention.load(source, name, hidden),
            after_attention=self.norm.load(source, f"{name}.post_attention_layernorm", hidden),
            before_mlp=self.norm.load(source, f"{name}.pre_feedforward_layernorm", hidden),
            mlp=self.mlp.load(source, name, hidden),
            after_mlp=self.norm.load(source, f"{name}.post_feedforward_layernorm", hidden),
        )


@dataclass(frozen=True, slots=True)
class SandwichBlock:
    """The norm after each layer adds the residual. It needs the layer's whole result, so the ranks sum that first."""

    ranks: Ranks
    before_attention: NormLayer
    attention: AttentionLayer
    after_attention: NormLayer
    before_mlp: NormLayer
    mlp: MLPLayer
    after_mlp: NormLayer

    def attend(self, residual: Tensor, batch: Batch, rotations: Rotations, state: LayerState) -> Tensor:
        attended = self.attention(self.before_attention(residual), None, batch, rotations, state)
        return self.after_attention.added_to(residual, self.ranks.sum(attended))

    def feed_forward(self, residual: Tensor) -> Tensor:
        return self.after_mlp.added_to(residual, self.ranks.sum(self.mlp(self.before_mlp(residual), None)))


Block = PreNormBlock | SandwichBlock
