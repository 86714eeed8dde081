"""A mixture of experts, each a SwiGLU MLP."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fusedops.models.layers.mlp import MLP
from fusedops.models.layers.projection import Joined, Projection
from fusedops.ops.grouped_gemm import grouped_gemm
from fusedops.ops.routing import combine_routes, route_tokens
from fusedops.ops.swiglu import swiglu, swiglu_fp8_quant
from fusedops.weights.frozen_rows import FrozenRows

_VENDOR_ROWS_PER_EXPERT = 64  # From here on the vendor's grouped product is the faster, and it gives only bf16.


@dataclass(frozen=True, slots=True)
class Experts:
    router: Joined  # And then the shared expert's gate, if there is one.
    gate_up: tuple[Projection, ...]  # Joined, or apart if a checkpoint stores them in different formats.
    down: Projection
    top_k: int
    normalise: bool
    fp8_activations: bool
    shared: MLP | None = None

    def weight_bytes(self, tokens: int | None) -> int:
        """What so many tokens are expected to read if they choose evenly, or with None all of them."""
        share = 1 if tokens is None else 1 - (1 - self.top_k / self.down.weight.shape[0]) ** tokens
        always = self.router.nbytes + (0 if self.shared is None else self.shared.weight_bytes(tokens))
        return always + round(share * sum(part.weight.nbytes for part in (*self.gate_up, self.down)))

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        """Takes the normalised tokens, and returns the fp32 residual with their result added."""
        logits, count = self.router(x), self.down.weight.shape[0]
        if self.shared is not None:
            residual = self.shared(x, residual, logits[:, count:])
        rows, weights, sizes, places = route_tokens(x, logits[:, :count], self.top_k, normalize=self.normalise)
        many_rows = isinstance(self.down.weight, FrozenRows) and len(rows) >= _VENDOR_ROWS_PER_EXPERT * len(sizes)
        sums_dtype = torch.bfloat16 if many_rows and x.dtype == torch.bfloat16 else torch.float32

        def multiplied(part: Projection, inputs: Tensor, scales: Tensor | None = None) -> Tensor:
            return grouped_gemm(part.inputs(inputs, sizes), part.weight, sizes, x_scale=scales, out_dtype=sums_dtype)

        gate, *ups = (multiplied(part, rows) for part in self.gate_up)
        up = ups[0] if ups else None
        if self.fp8_activations:
            y, scales = swiglu_fp8_quant(gate, up=up, weights=weights)
        else:
            y, scales = swiglu(gate, up=up, weights=weights, out_dtype=x.dtype), None
        return combine_routes(residual, multiplied(self.down, y, scales), places)
