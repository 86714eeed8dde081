"""A mixture of experts, each a gated MLP."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from fusedops.models.layers.mlp import MLP, MLPLayer
from fusedops.models.layers.projection import Joined, Projection
from fusedops.models.layers.source import ExpertLayers, Linear, Source
from fusedops.ops.grouped_gemm import grouped_gemm
from fusedops.ops.routing import combine_routes, route_tokens
from fusedops.ops.swiglu import swiglu, swiglu_fp8_quant
from fusedops.weights.frozen_rows import FrozenRows

_VENDOR_ROWS_PER_EXPERT = 64  # From here on the vendor's grouped product is the faster, and it gives only bf16.


@dataclass(frozen=True)
class Experts:
    count: int
    width: int
    top_k: int
    normalize: bool = True  # The softmax is over a token's chosen experts, rather than over all of them.
    activation: str = "silu"
    clamp: float | None = None
    bias: bool = False  # The router has a bias, and so has each projection of an expert.
    shared_width: int = 0  # The width of one more expert, which every token takes through a gate of its own.
    # The rest say how a checkpoint holds the layer. ExpertLayers explains the last two.
    name: str = "mlp"
    router: str = "gate"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    interleaved: bool = False

    def load(self, source: Source, block: str, hidden: int) -> "ExpertsLayer":
        prefix, own = f"{block}.{self.name}", source.ranks.share(self.width, "columns of each expert")
        routers, shared = [Linear(f"{prefix}.{self.router}", self.count, hidden, self.bias, is_sensitive=True)], None
        if self.shared_width:
            routers.append(Linear(f"{prefix}.shared_expert_gate", 1, hidden, is_sensitive=True))
            shared = MLP(self.shared_width, self.activation, name="shared_expert").load(source, prefix, hidden)
        router = source.column_parallel([layer.rows for layer in routers])

        layers = ExpertLayers(f"{prefix}.experts", self.count, hidden, self.width, self.projections, self.interleaved)
        gate_up, down = source.experts(layers)
        if self.bias:
            gate_up_bias, down_bias = (
                source.vector(f"{name}_bias", self.count, outputs)
                for name, outputs in zip(layers.stack_names, (2 * self.width, hidden), strict=True)
            )
            halves = [gate_up_bias[:, rows.start : rows.stop : rows.step] for rows in layers.stacked_rows(own)]
            biases = torch.cat(halves, 1).chunk(len(gate_up), 1)
            gate_up = tuple(dataclasses.replace(part, bias=bias) for part, bias in zip(gate_up, biases, strict=True))
            # The sum over the ranks must hold this bias once.
            down = dataclasses.replace(down, bias=down_bias if source.ranks.rank == 0 else None)
        return ExpertsLayer(self, router, gate_up, down, source.rounds_inputs_to_fp8(down), shared)


@dataclass(frozen=True, slots=True)
class ExpertsLayer:
    settings: Experts
    router: Joined  # It gives one logit for each expert, and then the shared expert's gate, if there is one.
    gate_up: tuple[Projection, ...]  # The two are one projection, unless a checkpoint stores them in different formats.
    down: Projection
    fp8_activations: bool = False
    shared: MLPLayer | None = None

    @property
    def routes_per_token(self) -> int:
        return self.settings.top_k

    @property
    def widest_activation(self) -> int:
        _, hidden, width = self.down.weight.shape
        return self.settings.top_k * max(2 * width, hidden)

    def weight_bytes(self, tokens: int | None) -> int:
        """What so many tokens are expected to read if they choose evenly, or with None all that the layer holds."""
        share = 1 if tokens is None else 1 - (1 - self.settings.top_k / self.settings.count) ** tokens
        always = self.router.nbytes + (0 if self.shared is None else self.shared.weight_bytes(tokens))
        return always + round(share * sum(part.weight.nbytes for part in (*self.gate_up, self.down)))

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        settings, logits, count = self.settings, self.router(x), self.settings.count
        if self.shared is not None:
            residual = self.shared(x, residual, logits[:, count:])
        rows, weights, sizes, places = route_tokens(x, logits[:, :count], settings.top_k, normalize=settings.normalize)
        has_many_rows = isinstance(self.down.weight, FrozenRows) and len(rows) >= _VENDOR_ROWS_PER_EXPERT * count
        sums_dtype = torch.bfloat16 if has_many_rows and x.dtype == torch.bfloat16 else torch.float32

        def multiplied(part: Projection, inputs: Tensor, scales: Tensor | None = None) -> Tensor:
            inputs = part.inputs(inputs, sizes)
            return grouped_gemm(inputs, part.weight, sizes, x_scale=scales, bias=part.bias, out_dtype=sums_dtype)

        gate, *ups = (multiplied(part, rows) for part in self.gate_up)
        up, activation, clamp = ups[0] if ups else None, settings.activation, settings.clamp
        if self.fp8_activations:
            y, scales = swiglu_fp8_quant(gate, up=up, activation=activation, clamp=clamp)
        else:
            y, scales = swiglu(gate, up=up, activation=activation, clamp=clamp, out_dtype=x.dtype), None
        return combine_routes(residual, multiplied(self.down, y, scales), places, weights=weights)
