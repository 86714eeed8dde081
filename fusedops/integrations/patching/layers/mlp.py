"""Gated MLPs. Their projections are still called as modules, so that adapters and hooks can wrap them."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.integrations.patching import probing, speed
from fusedops.integrations.patching.layers.linear import Linear
from fusedops.integrations.patching.overriding import Override, has_hooks, override
from fusedops.integrations.patching.probing import Finding, Gating
from fusedops.integrations.patching.recomputing import call_without_keeping_input
from fusedops.ops import autocast
from fusedops.ops.gemm import swiglu_gemm
from fusedops.ops.swiglu import swiglu


class Formula(NamedTuple):
    """The children by name. Without `up`, the layer `gate` gives the gate and then up."""

    gate: str
    up: str | None
    down: str
    gating: Gating
    activations: tuple[tuple[str, type], ...]  # The children that `swiglu` stands in for, and their classes.


class GatedMLP(Override):
    def forward(self, x: Tensor) -> Tensor:
        formula = self._fused
        children: dict[str, Any] = self._modules
        gate, up, down = (children.get(name) for name in formula[:3])
        activation, clamp = formula.gating
        if gate is None or down is None or self._is_edited():
            return super().forward(x)
        if _are_packed_together(gate, up):
            packed, bias = gate.weight.matrix.packed, gate._siblings.bias()
            return down(swiglu_gemm(x, packed, bias=bias, activation=activation, clamp=clamp))
        if not speed.fuses_elementwise(x):
            return super().forward(x)
        gates, ups = gate(x), None if up is None else up(x)
        if not speed.are_plain(gates) or (ups is not None and not (speed.are_plain(ups) and ups.shape == gates.shape)):
            return super().forward(x)
        gates, ups = autocast.promoted(gates, ups)  # The backward pass has no autocast to do it.
        return call_without_keeping_input(
            down, lambda gates, ups: swiglu(gates, up=ups, activation=activation, clamp=clamp), gates, ups
        )

    def _is_edited(self) -> bool:
        """Whether the activation has been replaced since, or has a hook that must run."""
        for name, kind in self._fused.activations:
            child: Any = self._modules.get(name)
            if type(child) is not kind or has_hooks(child) or (child.training and vars(child).get("p")):
                return True
        return False


def _are_packed_together(gate: Any, up: Any) -> bool:
    if not isinstance(gate, Linear) or gate._siblings is None or gate._siblings.layers[-1] is not up:
        return False
    return gate._siblings.are_intact() and not has_hooks(gate) and not has_hooks(up)


def convert(module: Any) -> Iterator[Finding]:
    if (formula := find_formula(module)) is not None:
        override(module, GatedMLP, formula)
        yield Finding("gated activation", "swiglu", speed.why_not_elementwise)
    elif any(name in module._modules for name in ("gate_proj", "gate_up_proj")) and "down_proj" in module._modules:
        yield Finding("gated activation", "swiglu", "its formula is not one that `swiglu` has")


class _Projection:
    """Stands in for a linear layer. It notes its inputs, and gives seeded results."""

    def __init__(self, layer: Any) -> None:
        self.inputs: list[Tensor] = []
        self.result = probing.spread(2, 8, layer.out_features)

    def __call__(self, x: Tensor) -> Tensor:
        self.inputs.append(x)
        self.returned = self.result.clone()
        return self.returned


def find_formula(module: Any) -> Formula | None:
    layers = {name: child for name, child in module._modules.items() if hasattr(child, "out_features")}
    others = {name: child for name, child in module._modules.items() if name not in layers}
    if len(layers) not in (2, 3) or module._parameters or not probing.takes_one_argument(module):
        return None
    if any(child is None or has_hooks(child) or list(child.parameters()) for child in others.values()):
        return None
    with probing.probe():
        projections = {name: _Projection(layer) for name, layer in layers.items()}
        members = {name: probing.stand_in(child) for name, child in others.items()}
        x = torch.randn(2, 8, 8, dtype=torch.float32)
        result = probing.stand_in(module, **projections, **members).forward(x)
        if any(len(projection.inputs) != 1 for projection in projections.values()):
            return None
        for *sources, down in itertools.permutations(projections):
            last, firsts = projections[down], [projections[name] for name in sources]
            returns_down = result is last.returned and torch.equal(result, last.result)
            if not returns_down or any(first.inputs[0] is not x for first in firsts):
                continue
            gate, up = [first.result for first in firsts] if len(firsts) == 2 else firsts[0].result.chunk(2, -1)
            if gating := probing.find_gating(module, gate, up, last.inputs[0]):
                activations = tuple((name, type(child)) for name, child in others.items())
                return Formula(sources[0], sources[1] if len(sources) == 2 else None, down, gating, activations)
    return None
