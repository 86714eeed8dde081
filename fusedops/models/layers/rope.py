"""The angles by which RoPE turns a head's features."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class RopeTable(NamedTuple):
    """Has an entry for every pair of a head's features, and lies on the model's device."""

    frequencies: Tensor
    gains: Tensor | None

    def at(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns cos and sin, with a row for each position."""
        angles, gains = torch.outer(positions, self.frequencies), self.gains
        return (angles.cos(), angles.sin()) if gains is None else (angles.cos() * gains, angles.sin() * gains)


@dataclass(frozen=True, eq=False)
class Rope:
    """Layers that have the same object share a step's cos and sin."""

    head_dim: int
    frequencies: Tensor  # The angle per position of each pair of features that rotates.
    gain: float  # A factor on cos and sin.
    context: int  # The number of positions for which these angles are the model's own.

    def switched_off(self) -> "Rope":
        """For a layer that uses no positions."""
        return Rope(self.head_dim, torch.zeros_like(self.frequencies), 1.0, self.context)

    def feature_order(self) -> list[range]:
        """The order in which q and k must hold a head's features.

        The kernels rotate feature `i` with feature `i + D/2`. Where RoPE covers only some features, this puts their two
        halves at those places, and the other pairs get a frequency of zero. A dot product does not mind an order that q
        and k share.
        """
        dim, half = self.head_dim, len(self.frequencies)
        if 2 * half == dim:
            return [range(dim)]
        return [range(half), range(2 * half, dim // 2 + half), range(half, 2 * half), range(dim // 2 + half, dim)]

    def table_on(self, device: torch.device) -> RopeTable:
        unrotated = 0, self.head_dim // 2 - len(self.frequencies)
        gains = pad(torch.full_like(self.frequencies, self.gain), unrotated, value=1)
        return RopeTable(pad(self.frequencies, unrotated).to(device), None if self.gain == 1 else gains.to(device))


Rotations = Mapping[Rope, tuple[Tensor, Tensor]]  # A step's cos and sin, for each RoPE of the model.
