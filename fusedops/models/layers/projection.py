"""A linear layer's parameters."""

from typing import NamedTuple

from torch import Tensor

from fusedops.weights.frozen_rows import FrozenRows
from fusedops.weights.packed_weight import PackedWeight

Matrix = PackedWeight | FrozenRows


class Projection(NamedTuple):
    weight: Matrix
    bias: Tensor | None
