"""A mixture of experts, each a SwiGLU MLP."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fusedops.models.layers.projection import Matrix
from fusedops.ops.gemm import preshuffle_gemm
from fusedops.ops.grouped_gemm import grouped_gemm
from fusedops.ops.routing import combine_routes, route_tokens
from fusedops.ops.swiglu import swiglu, swiglu_fp8_quant
from fusedops.weights.frozen_rows import FrozenRows

_VENDOR_ROWS_PER_EXPERT = 64  # From here on the vendor's grouped product is the faster, and it gives only bf16.


@dataclass(frozen=True, slots=True)
class Experts:
    router: Matrix
    gate_up: Matrix
    down: Matrix
    top_k: int
    normalise: bool
    fp8_activations: bool

    def weight_bytes(self, tokens: int | None) -> int:
        """What so many tokens are expected to read if they choose evenly, or with None all of them."""
        share = 1 if tokens is None else 1 - (1 - self.top_k / self.router.shape[0]) ** tokens
        return self.router.nbytes + round(share * (self.gate_up.nbytes + self.down.nbytes))

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        """Takes the normalised tokens, and returns the fp32 residual with their result added."""
        logits = preshuffle_gemm(x, self.router, out_dtype=torch.float32)
        rows, weights, sizes, places = route_tokens(x, logits, self.top_k, normalize=self.normalise)
        many_rows = isinstance(self.gate_up, FrozenRows) and len(rows) >= _VENDOR_ROWS_PER_EXPERT * len(sizes)
        sums_dtype = torch.bfloat16 if many_rows and x.dtype == torch.bfloat16 else torch.float32
        gate_up = grouped_gemm(rows, self.gate_up, sizes, out_dtype=sums_dtype)
        if self.fp8_activations:
            y, scales = swiglu_fp8_quant(gate_up, weights=weights)
        else:
            y, scales = swiglu(gate_up, weights=weights, out_dtype=x.dtype), None
        results = grouped_gemm(y, self.down, sizes, x_scale=scales, out_dtype=sums_dtype)
        return combine_routes(residual, results, places)
