"""The gated activations. Each is `g * sigmoid(g * (linear + cubic * g**2)) * (u + up_offset)`, for a gate g and up u.

csrc/activations.h has the same table. A schema names an activation by its index here.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops.checker import Checker


class Activation(NamedTuple):
    name: str
    linear: float = 1.0
    cubic: float = 0.0
    up_offset: float = 0.0

    def logit(self, gate: Tensor) -> Tensor:
        """The argument of the sigmoid."""
        return gate * (self.linear + self.cubic * gate * gate if self.cubic else self.linear)

    def logit_slope(self, gate: Tensor) -> Tensor | float:
        return self.linear + 3 * self.cubic * gate * gate if self.cubic else self.linear

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        return gate / (1 + torch.exp(-self.logit(gate))) * (up + self.up_offset)


_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)  # GELU's (1 + tanh(z)) / 2 is sigmoid(2z).
ACTIVATIONS = (
    Activation("silu"),
    Activation("gelu_tanh", _GELU_SLOPE, 0.044715 * _GELU_SLOPE),
    Activation("gpt_oss", 1.702, up_offset=1.0),
)
_NAMES = tuple(activation.name for activation in ACTIVATIONS)


def activation_index(op: str, name: str) -> int:
    if name not in _NAMES:
        Checker(op).fail("activation must be one of ", ", ".join(_NAMES), ", got ", repr(name))
    return _NAMES.index(name)


def check_gating(check: Checker, activation: int, clamp: float | None) -> None:
    check.that(0 <= activation < len(ACTIVATIONS), "activation must be a known one, got ", activation)
    check.that(clamp is None or clamp > 0, "clamp must be above 0, got ", clamp)
