"""The dense gated MLP."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from fusedops.models.layers.projection import Joined, Projection
from fusedops.models.layers.source import Linear, Source, side_by_side
from fusedops.ops.gate import sigmoid_gate
from fusedops.ops.swiglu import swiglu, swiglu_fp8_quant


@dataclass(frozen=True)
class MLP:
    width: int
    activation: str = "silu"
    bias: bool = False
    name: str = "mlp"
    inputs: tuple[str, ...] = ("gate_proj", "up_proj")  # A single name stands for one layer that holds both.

    def load(self, source: Source, block: str, hidden: int) -> "MLPLayer":
        prefix, own = f"{block}.{self.name}", source.ranks.share(self.width, "MLP columns")
        halves = side_by_side(prefix, self.inputs, [self.width] * 2, hidden, self.bias)
        gate_up = source.column_parallel([half.part(own) for half in halves])
        down = source.row_parallel(Linear(f"{prefix}.down_proj", hidden, self.width, self.bias))
        return MLPLayer(gate_up, down, self.activation, source.rounds_inputs_to_fp8(down))


@dataclass(frozen=True, slots=True)
class MLPLayer:
    gate_up: Joined
    down: Projection
    activation: str
    fp8_activations: bool

    routes_per_token: ClassVar[int] = 0

    @property
    def widest_activation(self) -> int:
        return 2 * self.down.weight.shape[-1]

    def weight_bytes(self, tokens: int | None) -> int:
        return self.gate_up.nbytes + self.down.weight.nbytes

    def __call__(self, x: Tensor, residual: Tensor | None, gate: Tensor | None = None) -> Tensor:
        """Adds to the residual in place. With a `gate`, the result is first multiplied by its sigmoid."""
        first, *others = self.gate_up.parts
        if self.fp8_activations:
            y, scales = swiglu_fp8_quant(self.gate_up(x), activation=self.activation)
        elif others:
            y, scales = swiglu(self.gate_up(x), activation=self.activation, out_dtype=x.dtype), None
        else:
            y, scales = first.swiglu(x, self.activation), None
        if gate is not None:
            y, scales = (sigmoid_gate(y, gate), None) if scales is None else (y, sigmoid_gate(scales, gate))
        return self.down(y, scales) if residual is None else self.down.write_back(residual, y, scales)
