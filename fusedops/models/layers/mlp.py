"""The dense SwiGLU MLP."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fusedops.models.layers.projection import Projection
from fusedops.ops.gemm import down_proj_writeback, preshuffle_gemm, swiglu_gemm
from fusedops.ops.swiglu import swiglu_fp8_quant


@dataclass(frozen=True, slots=True)
class MLP:
    gate_up: Projection
    down: Projection
    fp8_activations: bool

    def weight_bytes(self, tokens: int | None) -> int:
        return self.gate_up.weight.nbytes + self.down.weight.nbytes

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        """Takes the normalised tokens, and adds their result to the fp32 residual in place."""
        weight, bias = self.gate_up
        if self.fp8_activations:
            y, scales = swiglu_fp8_quant(preshuffle_gemm(x, weight, bias=bias, out_dtype=torch.float32))
        else:
            y, scales = swiglu_gemm(x, weight, bias=bias), None
        return down_proj_writeback(y, self.down.weight, residual, x_scale=scales, bias=self.down.bias)
