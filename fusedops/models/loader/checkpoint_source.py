"""The source that reads a checkpoint, and packs this rank's share of each weight."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fusedops.checker import Checker
from fusedops.checkpoints.checkpoint import Checkpoint
from fusedops.checkpoints.packing import Packer, Piece
from fusedops.checkpoints.writing.layers import Stack
from fusedops.models.devices import traits_of
from fusedops.models.layers.parallel import Ranks
from fusedops.models.layers.projection import Joined, Projection
from fusedops.models.layers.source import ExpertLayers, Linear, Rows


@dataclass
class CheckpointSource:
    """The checkpoint must have claimed the model's tensors already, through an `Inventory`."""

    checkpoint: Checkpoint
    ranks: Ranks
    dtype: torch.dtype
    packer: Packer
    quant: str | None
    # Saving needs these two, and the packer's places.
    vectors: dict[str, Tensor] = field(default_factory=dict)
    stacks: list[Stack] = field(default_factory=list)

    def vector(self, name: str, *shape: int, typical: float = 0.0) -> Tensor:
        if name not in self.vectors:
            self.vectors[name] = self.checkpoint.vectors[name].read(name)
        return self.vectors[name].to(self.packer.device, torch.float32)

    def column_parallel(self, parts: Sequence[Rows]) -> Joined:
        """Adjacent parts become one weight, unless they differ in format."""
        groups = [[parts[0]]]
        for rows in parts[1:]:
            if not self._piece(rows).joins(self._piece(groups[-1][0]), self.quant):
                groups.append([])
            groups[-1].append(rows)
        has_bias = len(groups) > 1 or any(rows.layer.bias for rows in parts)

        def projection(group: list[Rows]) -> Projection:
            bias = torch.cat([self._bias(rows) for rows in group]) if has_bias else None
            return self._packed([self._piece(rows) for rows in group], self.quant, bias=bias)

        return Joined(tuple(map(projection, groups)))

    def row_parallel(self, layer: Linear) -> Projection:
        """The sum over the ranks must hold the bias once, so only the first rank has it."""
        bias = self._bias(layer.rows) if layer.bias else None
        return self._packed([self._own_columns(layer)], self.quant, bias=bias if self.ranks.rank == 0 else None)

    def experts(self, layers: ExpertLayers) -> tuple[tuple[Projection, ...], Projection]:
        gates, ups, downs = zip(*(self._expert(layers, expert) for expert in range(layers.experts)), strict=True)
        pairs = list(zip(gates, ups, strict=True))
        if layers.interleaved:
            gate_up_name, down_name = layers.stack_names
            self.stacks.append(Stack(gate_up_name, [(gate.layer, up.layer) for gate, up in pairs]))
            self.stacks.append(Stack(down_name, [(down.layer,) for down in downs]))
        is_joined = all(gate.joins(up, self.quant) for gate, up in pairs)
        parts = [[piece for pair in pairs for piece in pair]] if is_joined else [list(gates), list(ups)]
        *gate_up, down = (self._packed(part, self.quant, layers.experts) for part in (*parts, downs))
        return tuple(gate_up), down

    def embedding_and_head(self, embedding: Linear, head: Linear, tied: bool) -> tuple[Projection, Projection]:
        quant = self.quant and "int8"  # An fp8 or 4-bit head costs far more accuracy than it saves time.
        table = self._packed([self._piece(embedding.rows)], quant)
        Checker("load").that(table.order is None, "an embedding in activation order (desc_act) is not supported")
        # Some tied checkpoints store the head as well. If it differs, it is used, as in transformers.
        if tied and self.checkpoint.are_equal(f"{embedding.name}.weight", f"{head.name}.weight"):
            return table, table
        return table, self._packed([self._piece(head.rows)], quant)

    def rounds_inputs_to_fp8(self, down: Projection) -> bool:
        """A GPU's decode kernels multiply in 16 bits, so there it would only cost a launch and some accuracy."""
        return self.quant == "fp8" and not traits_of(self.packer.device).is_gpu and down.order is None

    def _packed(
        self, pieces: Sequence[Piece], quant: str | None, experts: int | None = None, bias: Tensor | None = None
    ) -> Projection:
        weight, order = self.packer.pack(pieces, quant, experts)
        return Projection(weight, bias, order)

    def _expert(self, layers: ExpertLayers, expert: int) -> tuple[Piece, Piece, Piece]:
        (gate, up, down), own, hidden = layers.linears(expert), self.ranks.part(layers.width), range(layers.hidden)
        if not layers.is_stacked_in(self.checkpoint.tensors):
            return self._piece(gate.rows.part(own)), self._piece(up.rows.part(own)), self._own_columns(down)
        gate_ups, downs = (self.checkpoint.matrices[name] for name in layers.stack_names)
        gate_rows, up_rows = layers.stacked_rows(own)
        return (
            Piece(gate_ups, gate_rows, hidden, gate.name, own.start, (expert,)),
            Piece(gate_ups, up_rows, hidden, up.name, own.start, (expert,)),
            Piece(downs, hidden, own, down.name, 0, (expert,)),
        )

    def _piece(self, rows: Rows) -> Piece:
        layer, indices = rows
        matrix = self.checkpoint.matrices[f"{layer.name}.weight"]
        return Piece(matrix, indices, range(layer.inputs), layer.name, indices.start, is_sensitive=layer.is_sensitive)

    def _own_columns(self, layer: Linear) -> Piece:
        return self._piece(layer.rows)._replace(columns=self.ranks.part(layer.inputs))

    def _bias(self, rows: Rows) -> Tensor:
        """Returns zeros for a layer that has none."""
        layer, indices = rows
        if not layer.bias:
            return torch.zeros(len(indices), dtype=torch.float32, device=self.packer.device)
        return self.vector(f"{layer.name}.bias")[indices.start : indices.stop]
