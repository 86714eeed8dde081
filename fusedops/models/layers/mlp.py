"""The dense SwiGLU MLP."""

from dataclasses import dataclass

from torch import Tensor

from fusedops.models.layers.projection import Joined, Projection
from fusedops.ops.delta_net import sigmoid_gate
from fusedops.ops.swiglu import swiglu, swiglu_fp8_quant


@dataclass(frozen=True, slots=True)
class MLP:
    gate_up: Joined
    down: Projection
    fp8_activations: bool

    def weight_bytes(self, tokens: int | None) -> int:
        return self.gate_up.nbytes + self.down.weight.nbytes

    def __call__(self, x: Tensor, residual: Tensor, gate: Tensor | None = None) -> Tensor:
        """Takes the normalised tokens, and adds their result to the fp32 residual in place, times any
        `sigmoid(gate)`."""
        first, *others = self.gate_up.parts
        if self.fp8_activations:
            y, scales = swiglu_fp8_quant(self.gate_up(x))
        elif others:
            y, scales = swiglu(self.gate_up(x), out_dtype=x.dtype), None
        else:
            y, scales = first.swiglu(x), None
        if gate is not None:
            y, scales = (sigmoid_gate(y, gate), None) if scales is None else (y, sigmoid_gate(scales, gate))
        return self.down.write_back(residual, y, scales)
