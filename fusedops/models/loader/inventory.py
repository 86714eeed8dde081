"""The source that loads nothing, and only reports the tensors that a model asks for."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedops.checkpoints.checkpoint import Expected
from fusedops.models.architecture import Architecture
from fusedops.models.layers.parallel import Ranks
from fusedops.models.layers.projection import Joined, Projection
from fusedops.models.layers.source import ExpertLayers, Linear, Rows

_NO_WEIGHT: Any = None
_UNLOADED = Projection(_NO_WEIGHT)


@dataclass
class Inventory:
    """Each tensor is reported as it is asked for, so a config of absurd sizes fails at its first missing one."""

    report: Callable[[Expected], None]
    ranks: Ranks
    stored: Container[str] | None = None  # The names in the checkpoint, if there is one, which show its experts' form.
    dtype: torch.dtype = torch.float32

    def vector(self, name: str, *shape: int, typical: float = 0.0) -> Tensor:
        self.report(Expected(name, shape, "vector", typical=typical))
        return torch.zeros((), dtype=torch.float32, device="cpu").expand(shape)  # Meta tensors would import 70 MB.

    def column_parallel(self, parts: Sequence[Rows]) -> Joined:
        return Joined(tuple(map(self.row_parallel, dict.fromkeys(part.layer for part in parts))))

    def row_parallel(self, layer: Linear) -> Projection:
        self.report(Expected(f"{layer.name}.weight", (layer.outputs, layer.inputs), "matrix"))
        if layer.bias:
            self.report(Expected(f"{layer.name}.bias", (layer.outputs,), "vector"))
        return _UNLOADED

    def experts(self, layers: ExpertLayers) -> tuple[tuple[Projection, ...], Projection]:
        if layers.interleaved if self.stored is None else layers.is_stacked_in(self.stored):
            sizes = (2 * layers.width, layers.hidden), (layers.hidden, layers.width)
            for name, (outputs, inputs) in zip(layers.stack_names, sizes, strict=True):
                if layers.interleaved:
                    self.report(Expected(name, (layers.experts, inputs, outputs), "transposed"))
                else:
                    self.report(Expected(name, (layers.experts, outputs, inputs), "matrix"))
        else:
            for expert in range(layers.experts):
                for layer in layers.linears(expert):
                    self.row_parallel(layer)
        return (_UNLOADED,), _UNLOADED

    def embedding_and_head(self, embedding: Linear, head: Linear, tied: bool) -> tuple[Projection, Projection]:
        for own, other in ((embedding, head), (head, embedding)):
            tied_to = f"{other.name}.weight" if tied else None
            self.report(Expected(f"{own.name}.weight", (own.outputs, own.inputs), "matrix", tied_to))
        return _UNLOADED, _UNLOADED

    def rounds_inputs_to_fp8(self, down: Projection) -> bool:
        return False


def tensors_of(architecture: Architecture) -> list[Expected]:
    """Every tensor of an unquantised checkpoint, in the form in which such models are published."""
    found: list[Expected] = []
    architecture.load(Inventory(found.append, Ranks()))
    return found
