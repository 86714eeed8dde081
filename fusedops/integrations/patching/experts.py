"""A mixture's experts in a patched model. The router stays transformers' own, so that its losses and outputs do too."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.integrations.patching.modules import Packed
from fusedops.integrations.patching.shared_weight import Part, SharedWeight, Storage
from fusedops.ops.activations import ACTIVATIONS
from fusedops.ops.experts import fused_experts

_BIASES = ("gate_up_proj_bias", "down_proj_bias")


class Gating(NamedTuple):
    activation: str
    clamp: float | None
    interleaved: bool


def is_experts(module: torch.nn.Module) -> bool:
    """transformers marks each module that follows its interface for experts with these."""
    return all(hasattr(module, name) for name in ("has_gate", "is_transposed", "_apply_gate"))


def why_left(module: Any) -> str | None:
    weights = {name for name, _ in module.named_parameters()} - set(_BIASES if module.has_bias else ())
    if not module.has_gate or module.has_post_expert_norm or weights != {"gate_up_proj", "down_proj"}:
        return "they are not plain gated MLPs"
    return None if gating_of(module) else "their activation is not one that `swiglu` has"


def gating_of(module: Any) -> Gating | None:
    """Finds which of our formulas the module's own gives, on values from 0.01 to 1000 of either sign."""
    width = module.gate_up_proj.shape[2 if module.is_transposed else 1]
    uniform = torch.rand(2, 8192 // width + 1, width, generator=torch.Generator().manual_seed(0), device="cpu").float()
    probe = 10 ** (5 * uniform[0] - 2) * (uniform[1] - 0.5).sign()
    expected = module._apply_gate(probe.clone())
    limits = (getattr(module, name, None) for name in ("limit", "swiglu_limit"))
    clamps = [None, *(float(limit) for limit in limits if isinstance(limit, (int, float)) and limit > 0)]
    for activation, clamp, interleaved in itertools.product(ACTIVATIONS, clamps, (False, True)):
        gate, up = (probe[:, ::2], probe[:, 1::2]) if interleaved else probe.chunk(2, 1)
        gate, up = (gate, up) if clamp is None else (gate.clamp_max(clamp), up.clamp(-clamp, clamp))
        if ((activation(gate, up) - expected).abs() <= 1e-5 * (1 + gate.abs()) * (1 + up.abs())).all():
            return Gating(activation.name, clamp, interleaved)
    return None


def storages(module: Any, quant: str | None) -> dict[str, Storage]:
    gating, storage = gating_of(module), Storage(quant, module.is_transposed)
    return {"gate_up_proj": storage._replace(interleaved=bool(gating and gating.interleaved)), "down_proj": storage}


class Experts(Packed):
    gate_up_proj_bias: Tensor | None
    down_proj_bias: Tensor | None

    def __init__(self, original: Any, quant: str | None) -> None:
        super().__init__()
        self.num_experts = len(original.down_proj)
        self.gating: Any = gating_of(original)
        self.gate_up, self.down = (
            SharedWeight([getattr(original, name)], storage) for name, storage in storages(original, quant).items()
        )
        self.gate_up_proj, self.down_proj = Part(self.gate_up), Part(self.down)
        for name in _BIASES:
            self.register_parameter(name, getattr(original, name) if original.has_bias else None)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        bias = self.gate_up_proj_bias
        if bias is not None and self.gating.interleaved:
            bias = torch.cat([bias[:, ::2], bias[:, 1::2]], 1)
        return fused_experts(
            hidden_states,
            self.gate_up.packed,
            self.down.packed,
            top_k_index,
            top_k_weights,
            gate_up_bias=bias,
            down_bias=self.down_proj_bias,
            activation=self.gating.activation,
            clamp=self.gating.clamp,
        )
