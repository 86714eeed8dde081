"""The options that the four SwiGLU ops share: their check, and the formulas in fp32."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops.checker import Checker
from fusedops.ops.activations import ACTIVATIONS, activation_index, check_gating

SWIGLU_OPTIONS = (
    "Tensor? weights, Tensor? expert_ends, float? clamp, float routed_scale, int expert_alignment, int activation"
)


class SwigluOptions(NamedTuple):
    """The arguments that all four schemas end with."""

    weights: Tensor | None
    expert_ends: Tensor | None
    clamp: float | None
    routed_scale: float
    expert_alignment: int
    activation: int

    def check(self, check: Checker, x: Tensor, up: Tensor | None, x_dtypes: Sequence[torch.dtype]) -> list[int]:
        """Returns the shape of y."""
        halves = x.dim() >= 1 and (up is not None or x.shape[-1] % 2 == 0)
        check.that(halves, "x must have shape [..., 2H], got ", x)
        check.dtype("x", x.dtype, x_dtypes)
        check.tensor("up", up, x.shape, "that of x", [x.dtype])
        check_gating(check, self.activation, self.clamp)
        check.tensor("weights", self.weights, x.shape[:-1], "the rows of x", [torch.float32])
        check.that(self.expert_alignment >= 1, "expert_alignment must be at least 1, got ", self.expert_alignment)
        if self.expert_ends is not None:
            check.rank("expert_ends", self.expert_ends, 1, "[E]")
            check.dtype("expert_ends", self.expert_ends.dtype, [torch.int32])
        return [*x.shape[:-1], x.shape[-1] // 2 if up is None else x.shape[-1]]

    def padding(self, check: Checker, x: Tensor) -> Tensor:
        """Bool `[..., 1]`: the rows that no expert owns."""
        shape, rows = (*x.shape[:-1], 1), x.shape[:-1].numel()
        if self.expert_ends is None:
            return x.new_zeros(shape, dtype=torch.bool)
        ends = self.expert_ends.long()
        previous = torch.cat([ends.new_zeros(1), ends])[:-1]
        if ends.is_cpu and (bad := ends[(ends < previous) | (ends > rows)]).numel():
            check.fail("expert_ends must not decrease and must be from 0 to ", rows, ", got ", int(bad[0]))
        starts = -(-previous // self.expert_alignment) * self.expert_alignment
        row = torch.arange(rows, device=x.device)[:, None]
        return ~((row >= starts) & (row < ends)).any(1).view(shape)

    def forward(self, gate: Tensor, up: Tensor, padding: Tensor) -> Tensor:
        return (self.activated(gate, up) * self._row_weight()).masked_fill(padding, 0)

    def clamp_counts(self, gate: Tensor, up: Tensor, padding: Tensor) -> Tensor:
        kinds = (gate > self._limit(), up > self._limit(), up < -self._limit(), torch.ones_like(up, dtype=torch.bool))
        return torch.stack([(kind & ~padding).sum() for kind in kinds])

    def backward(self, gate: Tensor, up: Tensor, grad: Tensor, padding: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of the joined gate and up, and of the weights."""
        g, u = self._clamped(gate, up)
        activation = ACTIVATIONS[self.activation]
        s = 1 / (1 + torch.exp(-activation.logit(g)))
        t = grad * self._row_weight() * s
        gate_grad = t * (u + activation.up_offset) * (1 + g * (1 - s) * activation.logit_slope(g))
        gate_grad = gate_grad.masked_fill(gate > self._limit(), 0)
        up_grad = (t * g).masked_fill(up.abs() > self._limit(), 0)
        weights_grad = self.routed_scale * (grad * self.activated(gate, up)).masked_fill(padding, 0).sum(-1)
        return torch.cat([gate_grad, up_grad], -1).masked_fill(padding, 0), weights_grad

    def _limit(self) -> float:
        return torch.inf if self.clamp is None else self.clamp

    def _clamped(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        return gate.clamp(max=self._limit()), up.clamp(-self._limit(), self._limit())

    def activated(self, gate: Tensor, up: Tensor) -> Tensor:
        return ACTIVATIONS[self.activation](*self._clamped(gate, up))

    def _row_weight(self) -> Tensor | float:
        return self.routed_scale if self.weights is None else self.weights[..., None] * self.routed_scale


def swiglu_options(
    op: str,
    weights: Tensor | None,
    expert_ends: Tensor | None,
    clamp: float | None,
    routed_scale: float | None,
    expert_alignment: int,
    activation: str,
) -> tuple[Tensor | None, Tensor | None, float | None, float, int, int]:
    """The public keyword arguments as the schemas take them."""
    routed_scale = 1.0 if routed_scale is None else routed_scale
    return weights, expert_ends, clamp, routed_scale, expert_alignment, activation_index(op, activation)


def gating_alone(activation: int, clamp: float | None) -> SwigluOptions:
    """The options that a GEMM's epilogue has: it weights no rows, and none is padding."""
    return SwigluOptions(None, None, clamp, 1.0, 1, activation)


def gate_and_up(x: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor]:
    """Both in fp32."""
    if up is None:
        width = x.shape[-1] // 2
        x, up = x[..., :width], x[..., width:]
    return x.float(), up.float()
