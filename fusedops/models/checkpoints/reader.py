"""Reads this rank's share of each layer from a checkpoint, packing each weight as it comes."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops.checker import FP8, Checker, ceil_div
from fusedops.models.checkpoints.tensors import SCALE_SUFFIX, Checkpoint
from fusedops.models.config import Config
from fusedops.models.decoder import Layer
from fusedops.models.devices import traits_of
from fusedops.models.layers.attention import Attention
from fusedops.models.layers.experts import Experts
from fusedops.models.layers.mlp import MLP
from fusedops.models.layers.projection import Matrix, Projection
from fusedops.models.parallel import Ranks
from fusedops.weights.frozen_rows import FrozenRows
from fusedops.weights.layout import WeightFormat, scaled
from fusedops.weights.packed_weight import SCALE_BLOCK, PackedWeight, checked_rows
from fusedops.weights.quantise import WeightRows, quantise

_INT4_GROUP = 32


class _Block(NamedTuple):
    """Part of a stored matrix."""

    name: str
    rows: range
    columns: range
    expert: tuple[int, ...] = ()  # Which one, if the tensor stacks them.


@dataclass
class Reader:
    checkpoint: Checkpoint
    config: Config  # Of the whole model.
    ranks: Ranks
    device: torch.device
    dtype: torch.dtype
    quant: str | None
    keeps_rows: bool  # Whether 16-bit weights stay plain rows, for the vendor's GEMM.

    @property
    def _fp8_activations(self) -> bool:
        """A GPU's decode kernels multiply in 16 bits, so there they would only cost a launch and some accuracy."""
        return self.quant == "fp8" and not traits_of(self.device).is_gpu

    def layer(self, index: int) -> Layer:
        prefix = f"model.layers.{index}."

        def head_norm(name: str) -> Tensor | None:
            return self.vector(prefix + name) if prefix + name in self.checkpoint else None

        attention = Attention(
            qkv=self._column_parallel([f"{prefix}self_attn.{part}_proj" for part in "qkv"]),
            q_norm=head_norm("self_attn.q_norm.weight"),
            k_norm=head_norm("self_attn.k_norm.weight"),
            out=self._row_parallel(prefix + "self_attn.o_proj"),
            heads=self.config.heads // self.ranks.count,
            kv_heads=self.config.kv_heads // self.ranks.count,
            head_dim=self.config.head_dim,
            window=self.config.windows[index],
            eps=self.config.eps,
        )
        return Layer(
            attention_norm=self.vector(prefix + "input_layernorm.weight"),
            attention=attention,
            mlp_norm=self.vector(prefix + "post_attention_layernorm.weight"),
            mlp=(self._experts if self.config.sparse[index] else self._mlp)(prefix + "mlp."),
        )

    def vector(self, name: str, part: range | None = None) -> Tensor:
        return self.checkpoint.read(name, part or range(self.checkpoint.shape(name)[0])).to(self.device, torch.float32)

    def whole(self, name: str, quant: str | None) -> Matrix:
        rows, columns = self.checkpoint.shape(name)
        return self._packed([_Block(name, range(rows), range(columns))], quant)

    def _experts(self, prefix: str) -> Experts:
        config, each = self.config, range(self.config.experts)
        hidden, width = range(config.hidden), config.expert_intermediate
        if self.checkpoint.stacks_experts:
            halves = self.ranks.part(width), self.ranks.part(width, offset=width)
            gate_up = [_Block(f"{prefix}experts.gate_up_proj", rows, hidden, (e,)) for e in each for rows in halves]
            down = [_Block(f"{prefix}experts.down_proj", hidden, halves[0], (e,)) for e in each]
        else:
            gate_up = [self._own_rows(f"{prefix}experts.{e}.{half}_proj") for e in each for half in ("gate", "up")]
            down = [self._own_columns(f"{prefix}experts.{e}.down_proj") for e in each]
        return Experts(
            router=self.whole(prefix + "gate.weight", None),  # It is small, and a wrong choice costs much.
            gate_up=self._packed(gate_up, self.quant, config.experts),
            down=self._packed(down, self.quant, config.experts),
            top_k=config.top_k,
            normalise=config.normalise_top_k,
            fp8_activations=self._fp8_activations,
        )

    def _mlp(self, prefix: str) -> MLP:
        gate_up = self._column_parallel([prefix + "gate_proj", prefix + "up_proj"])
        return MLP(gate_up, self._row_parallel(prefix + "down_proj"), fp8_activations=self._fp8_activations)

    def _own_rows(self, projection: str) -> _Block:
        rows, columns = self.checkpoint.shape(f"{projection}.weight")
        return _Block(f"{projection}.weight", self.ranks.part(rows), range(columns))

    def _own_columns(self, projection: str) -> _Block:
        rows, columns = self.checkpoint.shape(f"{projection}.weight")
        return _Block(f"{projection}.weight", range(rows), self.ranks.part(columns))

    def _column_parallel(self, projections: list[str]) -> Projection:
        """Projections of the residual, joined. Ranks share out their outputs."""
        blocks = {f"{name}.bias": self._own_rows(name) for name in projections}
        biases = [self.vector(bias, block.rows) for bias, block in blocks.items() if bias in self.checkpoint]
        return Projection(self._packed(list(blocks.values()), self.quant), torch.cat(biases) if biases else None)

    def _row_parallel(self, projection: str) -> Projection:
        """A projection back to the residual. Ranks share out its inputs, and their sum must hold the bias once."""
        has_bias = self.ranks.rank == 0 and f"{projection}.bias" in self.checkpoint
        weight = self._packed([self._own_columns(projection)], self.quant)
        return Projection(weight, self.vector(f"{projection}.bias") if has_bias else None)

    def _packed(self, blocks: Sequence[_Block], quant: str | None, experts: int | None = None) -> Matrix:
        """The blocks, one below another, and then cut into equal matrices if they are experts."""
        starts = [0, *itertools.accumulate(len(block.rows) for block in blocks)]
        stays_fp8 = quant in (None, "fp8") and all(self.checkpoint.dtype(block.name) == FP8 for block in blocks)

        def read_rows(begin: int, end: int) -> WeightRows:
            spanned = range(bisect.bisect_right(starts, begin) - 1, bisect.bisect_left(starts, end))
            parts = [
                blocks[i]._replace(rows=blocks[i].rows[max(begin - starts[i], 0) : end - starts[i]]) for i in spanned
            ]
            pieces = [self._stored_rows(part) for part in parts]
            if stays_fp8:
                scales = _join([piece.scales for piece in pieces if piece.scales is not None])
                return WeightRows(WeightFormat.FP8, _join([piece.values for piece in pieces]), scales, SCALE_BLOCK)
            real = [values if scales is None else scaled(values, scales, group) for _, values, scales, group in pieces]
            rows = _join([piece.to(torch.float32 if quant else self.dtype) for piece in real])
            return quantise(rows, quant, _INT4_GROUP, Checker("load"), " or ".join(part.name for part in parts))

        as_rows = self.keeps_rows and quant is None and not stays_fp8
        return (FrozenRows if as_rows else PackedWeight)(
            [starts[-1]] if experts is None else [experts, starts[-1] // experts], read_rows
        )

    def _stored_rows(self, block: _Block) -> WeightRows:
        name, rows, columns, expert = block
        values = self.checkpoint.read(name, *expert, rows, columns).to(self.device)
        if values.dtype != FP8:
            return WeightRows(WeightFormat.PLAIN, values)
        if len(columns) % SCALE_BLOCK and len(columns) < self.checkpoint.shape(name)[-1]:
            raise ValueError(
                f"load: among {self.ranks.count} ranks each has {len(columns)} inputs of {name},"
                f" which its FP8 blocks of {SCALE_BLOCK} do not divide"
            )
        down, across = (range(span.start // SCALE_BLOCK, ceil_div(span.stop, SCALE_BLOCK)) for span in (rows, columns))
        scales = self.checkpoint.read(name + SCALE_SUFFIX, *expert, down, across)
        scales = scales[torch.arange(rows.start, rows.stop) // SCALE_BLOCK - down.start].to(self.device, torch.float32)
        return checked_rows(Checker("load"), name, WeightRows(WeightFormat.FP8, values, scales, SCALE_BLOCK))


def _join(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
