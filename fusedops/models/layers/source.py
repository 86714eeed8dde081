"""What a layer asks for its tensors.

A layer names each of its tensors once, in its `load`. `CheckpointSource` answers with packed weights. `Inventory` only
notes what was asked for, which serves to check a checkpoint before loading it, and to make one of seeded weights.
"""

import itertools
from collections.abc import Container, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fusedops.models.layers.parallel import Ranks
from fusedops.models.layers.projection import Joined, Projection


class Linear(NamedTuple):
    """A linear layer of the checkpoint."""

    name: str
    outputs: int
    inputs: int
    bias: bool = False
    is_sensitive: bool = False  # `quant` leaves such a layer alone, since it is small and much depends on it.

    @property
    def rows(self) -> "Rows":
        return Rows(self, range(self.outputs))


class Rows(NamedTuple):
    """Adjacent outputs of a linear layer."""

    layer: Linear
    indices: range

    def part(self, within: range) -> "Rows":
        return Rows(self.layer, self.indices[within.start : within.stop])

    def of_heads(self, heads: range, stride: int, features: Sequence[range]) -> list["Rows"]:
        """Those features of each of those heads, which lie `stride` rows apart. Adjacent ranges are joined."""
        ranges: list[range] = []
        for head, part in itertools.product(heads, features):
            start, stop = head * stride + part.start, head * stride + part.stop
            ranges.append(range(ranges.pop().start if ranges and ranges[-1].stop == start else start, stop))
        return [self.part(own) for own in ranges if own]


def side_by_side(prefix: str, names: Sequence[str], widths: Sequence[int], inputs: int, bias: bool) -> list[Rows]:
    """Projections of one input. The checkpoint has a layer for each, or with only one name, one layer for them all."""
    if len(names) > 1:
        return [Linear(f"{prefix}.{name}", width, inputs, bias).rows for name, width in zip(names, widths, strict=True)]
    whole = Linear(f"{prefix}.{names[0]}", sum(widths), inputs, bias)
    return [Rows(whole, range(*ends)) for ends in itertools.pairwise(itertools.accumulate(widths, initial=0))]


class ExpertLayers(NamedTuple):
    """The gate, up and down projections of all the experts. A checkpoint has a layer for each, or two stacks."""

    prefix: str
    experts: int
    hidden: int
    width: int
    names: tuple[str, str, str]  # What an expert's three layers are called, where it has layers of its own.
    interleaved: bool  # The stacks are transposed, and the gate's outputs alternate with up's.

    @property
    def stack_names(self) -> tuple[str, str]:
        return f"{self.prefix}.gate_up_proj", f"{self.prefix}.down_proj"

    def is_stacked_in(self, stored: Container[str]) -> bool:
        return any(self.stack_names[1] + suffix in stored for suffix in ("", "_blocks"))

    def linears(self, expert: int) -> tuple[Linear, Linear, Linear]:
        (gate, up, down), hidden, width = (
            (f"{self.prefix}.{expert}.{name}" for name in self.names),
            self.hidden,
            self.width,
        )
        return Linear(gate, width, hidden), Linear(up, width, hidden), Linear(down, hidden, width)

    def stacked_rows(self, own: range) -> tuple[range, range]:
        """Where the first stack has those outputs of the gate, and those of up."""
        if self.interleaved:
            return range(2 * own.start, 2 * own.stop, 2), range(2 * own.start + 1, 2 * own.stop, 2)
        return own, range(self.width + own.start, self.width + own.stop)


class Source(Protocol):
    ranks: Ranks
    dtype: torch.dtype  # Of the weights and activations.

    def vector(self, name: str, *shape: int, typical: float = 0.0) -> Tensor:
        """A small tensor, whole and in fp32. Seeded weights put its entries around `typical`."""

    def column_parallel(self, parts: Sequence[Rows]) -> Joined:
        """Projections of the residual, with their outputs side by side. The rows are this rank's share."""

    def row_parallel(self, layer: Linear) -> Projection:
        """A projection back to the residual, from this rank's share of its inputs."""

    def experts(self, layers: ExpertLayers) -> tuple[tuple[Projection, ...], Projection]:
        """This rank's share of the gate and up, as one projection or as two, and of down. They have no biases."""

    def embedding_and_head(self, embedding: Linear, head: Linear, tied: bool) -> tuple[Projection, Projection]:
        """Both are whole on every rank."""

    def rounds_inputs_to_fp8(self, down: Projection) -> bool:
        """Whether an MLP should quantise what it gives to that projection."""
