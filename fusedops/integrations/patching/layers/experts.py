"""The experts of an MoE. The router stays transformers' own, so that its losses and outputs do too."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.integrations.patching import probing, speed
from fusedops.integrations.patching.frozen_weight import FrozenWeight
from fusedops.integrations.patching.layers.linear import HoldsWeights
from fusedops.integrations.patching.overriding import override, stock_class
from fusedops.integrations.patching.probing import Finding, Gating
from fusedops.integrations.patching.shared_weight import Storage
from fusedops.ops.experts import fused_experts
from fusedops.ops.swiglu import swiglu

_BIASES = ("gate_up_proj_bias", "down_proj_bias")


class Formula(NamedTuple):
    gating: Gating
    transposed: bool
    interleaved: bool  # The gate's and up's outputs alternate.

    def storages(self, quant: str | None) -> dict[str, Storage]:
        return {
            "gate_up_proj": Storage(quant, self.transposed, self.interleaved),
            "down_proj": Storage(quant, self.transposed),
        }


class Experts(HoldsWeights):
    gate_up_proj: Any
    down_proj: Any

    def forward(self, hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
        """Unless a weight is packed, transformers' GEMMs serve where they are faster, around our activation."""
        formula, weights = self._fused, {"gate_up_proj": self.gate_up_proj, "down_proj": self.down_proj}
        ids, shares = *routing, *named.values()
        ids, shares = (shares, ids) if ids.is_floating_point() else (ids, shares)
        is_packed = any(isinstance(weight, FrozenWeight) for weight in weights.values())
        if not is_packed and not self._beats_stock(hidden_states, ids, *weights.values()):
            return super().forward(hidden_states, *routing, **named)
        gate_up, down = (
            weights[name].packed if isinstance(weights[name], FrozenWeight) else storage.to_rows(weights[name])
            for name, storage in formula.storages(None).items()
        )
        bias, down_bias = (getattr(self, name) if self.has_bias else None for name in _BIASES)
        if bias is not None and formula.interleaved:
            bias = torch.cat([bias[:, ::2], bias[:, 1::2]], 1)
        options = {"gate_up_bias": bias, "down_bias": down_bias, **formula.gating._asdict()}
        return fused_experts(hidden_states, gate_up, down, ids, shares, **options).to(hidden_states.dtype)

    def _beats_stock(self, x: Tensor, ids: Tensor, gate_up: Tensor, down: Tensor) -> bool:
        if _needs_a_copy(self._fused) or self._is_expert_parallel or not speed.are_plain(x, gate_up, down):
            return False
        return x.dtype == gate_up.dtype == down.dtype and speed.beats_grouped_mm(x, down, ids.numel() / len(down))

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        if not speed.fuses_elementwise(gate_up):
            return super()._apply_gate(gate_up)  # type: ignore[misc]
        gate, up = (gate_up[..., ::2], gate_up[..., 1::2]) if self._fused.interleaved else (gate_up, None)
        return swiglu(gate, up=up, **self._fused.gating._asdict())


def _needs_a_copy(formula: Formula) -> bool:
    """Whether our kernels cannot read the plain weights where they lie."""
    return formula.transposed or formula.interleaved


def is_experts(module: torch.nn.Module) -> bool:
    """transformers marks each module that follows its interface for experts with these."""
    return all(hasattr(module, name) for name in ("has_gate", "is_transposed", "_apply_gate"))


def find_formula(module: Any) -> Formula | str:
    """Or else says why there is none."""
    if not stock_class(module).__module__.startswith("transformers.models."):
        return f"{type(module).__name__} may have a forward pass of its own"
    weights = {name for name, _ in module.named_parameters()} - set(_BIASES if module.has_bias else ())
    if not module.has_gate or module.has_post_expert_norm or weights != {"gate_up_proj", "down_proj"}:
        return "they are not plain gated MLPs"
    with probing.probe():
        width = module.gate_up_proj.shape[2 if module.is_transposed else 1]
        x = probing.spread(8192 // width + 1, width)
        result = probing.stand_in(module)._apply_gate(x.clone())
        for interleaved, (gate, up) in ((False, x.chunk(2, 1)), (True, (x[:, ::2], x[:, 1::2]))):
            if gating := probing.find_gating(module, gate, up, result):
                return Formula(gating, module.is_transposed, interleaved)
    return "their activation is not one that `swiglu` has"


def convert(module: Any) -> Iterator[Finding]:
    if not is_experts(module):
        return
    if isinstance(formula := find_formula(module), str):
        yield Finding("experts", "fused_experts", formula)
        return
    override(module, Experts, formula)
    if _needs_a_copy(formula):
        yield Finding("experts", "swiglu, between transformers' GEMMs", speed.why_not_elementwise)
    else:
        yield Finding("experts", "fused_experts where it is faster, and else swiglu", speed.why_not_elementwise)
