"""The two kinds of block that follow attention. Each takes the normalised tokens, and adds to the fp32 residual."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops.ops.gemm import down_proj_writeback, preshuffle_gemm
from fusedops.ops.grouped_gemm import grouped_gemm
from fusedops.ops.routing import combine_routes, route_tokens
from fusedops.ops.swiglu import swiglu, swiglu_fp8_quant
from fusedops.weights.packed_weight import PackedWeight


class Projection(NamedTuple):
    weight: PackedWeight
    bias: Tensor | None


def _activated(gate_up: Tensor, weights: Tensor | None, dtype: torch.dtype, fp8: bool) -> tuple[Tensor, Tensor | None]:
    """The down projection's input, and its scales."""
    if fp8:
        return swiglu_fp8_quant(gate_up, weights=weights)
    return swiglu(gate_up, weights=weights, out_dtype=dtype), None


@dataclass(frozen=True, slots=True)
class MLP:
    gate_up: Projection
    down: Projection
    fp8_activations: bool

    def weight_bytes(self, tokens: int | None) -> int:
        return self.gate_up.weight.nbytes + self.down.weight.nbytes

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        gate_up = preshuffle_gemm(x, self.gate_up.weight, bias=self.gate_up.bias, out_dtype=torch.float32)
        y, scales = _activated(gate_up, None, x.dtype, self.fp8_activations)
        return down_proj_writeback(y, self.down.weight, residual, x_scale=scales, bias=self.down.bias)


@dataclass(frozen=True, slots=True)
class Experts:
    router: PackedWeight
    gate_up: PackedWeight
    down: PackedWeight
    top_k: int
    normalise: bool
    fp8_activations: bool

    def weight_bytes(self, tokens: int | None) -> int:
        """What so many tokens are expected to read if they choose evenly, or with None all of them."""
        share = 1 if tokens is None else 1 - (1 - self.top_k / self.router.shape[0]) ** tokens
        return self.router.nbytes + round(share * (self.gate_up.nbytes + self.down.nbytes))

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        logits = preshuffle_gemm(x, self.router, out_dtype=torch.float32)
        rows, weights, sizes, places = route_tokens(x, logits, self.top_k, normalize=self.normalise)
        gate_up = grouped_gemm(rows, self.gate_up, sizes, out_dtype=torch.float32)
        y, scales = _activated(gate_up, weights, x.dtype, self.fp8_activations)
        results = grouped_gemm(y, self.down, sizes, x_scale=scales, out_dtype=torch.float32)
        return combine_routes(residual, results, places)
