"""The private op that gates attention's result, or a shared expert's."""

from torch import Tensor

from fusedops.ops.registry import define


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    """`x * sigmoid(gate)`, for `[T, H]` in any float dtype. `gate` is `[T, H]` or `[T, 1]`."""
    return _sigmoid_gate(x, gate)


_sigmoid_gate = define(
    "sigmoid_gate(Tensor x, Tensor gate) -> Tensor",
    lambda x, gate: x.new_empty(x.shape),
    lambda x, gate: x.new_empty(x.shape).copy_(x * gate.sigmoid()),
)
