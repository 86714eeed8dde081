"""Fits a checkpoint's groups of inputs to the kernels, whose groups are adjacent, aligned, and of a few sizes.

Most checkpoints fit as they are. Activation order (GPTQ's `desc_act`) scatters the groups, and a rank's share of the
inputs may cut through one. The inputs are then sorted by group, and each group is padded to a size that the kernels
have. The weights keep their codes and scales, and x is gathered into the same order before each GEMM.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fusedops.checkpoints.stored.matrix import Codes
from fusedops.weights.formats import WHOLE_ROW, WeightFormat, WeightRows


class InputOrder(NamedTuple):
    group: int
    stored_groups: Tensor  # For each packed group, the checkpoint's.
    inputs: Tensor | None = None  # For each packed input, the original one. None if they are in order.
    is_padding: Tensor | None = None

    def apply(self, weight_format: WeightFormat, codes: Codes) -> WeightRows:
        values, scales = codes.values, codes.scales[:, self.stored_groups]
        zero_points = None if codes.zero_points is None else codes.zero_points[:, self.stored_groups]
        if self.inputs is not None and self.is_padding is not None:
            zeros = 0 if zero_points is None else zero_points.repeat_interleave(self.group, 1)
            values = torch.where(self.is_padding, zeros, values.view(torch.uint8)[:, self.inputs]).view(values.dtype)
        return WeightRows(weight_format, values, scales, self.group, zero_points)


def input_orders(matrices: Sequence[Tensor], sizes: Sequence[int]) -> list[InputOrder]:
    """Takes the group of each input, for some matrices. Their orders have one of the `sizes`, and the same length."""
    if WHOLE_ROW in sizes and all(_is_constant_within(groups, len(groups)) for groups in matrices):
        return [InputOrder(WHOLE_ROW, groups[:1]) for groups in matrices]
    largest_first = sorted(set(sizes) - {WHOLE_ROW}, reverse=True)
    for size in largest_first:
        if all(_is_constant_within(groups, size) for groups in matrices):
            return [InputOrder(size, groups[::size]) for groups in matrices]

    def padded_length(size: int) -> int:
        return max(int(_chunks_of_each_group(groups, size).sum()) for groups in matrices) * size

    size = min(largest_first, key=padded_length)
    chunks = padded_length(size) // size
    return [_sorted(groups.long(), size, chunks) for groups in matrices]


def _is_constant_within(groups: Tensor, size: int) -> bool:
    return torch.equal(groups, groups[::size].repeat_interleave(size)[: len(groups)])


def _chunks_of_each_group(groups: Tensor, size: int) -> Tensor:
    return (groups.bincount() + size - 1) // size


def _sorted(groups: Tensor, size: int, total_chunks: int) -> InputOrder:
    counts, chunks = groups.bincount(), _chunks_of_each_group(groups, size)
    sorted_groups, originals = groups.sort(stable=True)
    padding_before = (chunks * size - counts).cumsum(0) - (chunks * size - counts)
    places = torch.arange(len(groups)) + padding_before[sorted_groups]
    inputs = torch.full((total_chunks * size,), -1).index_put_((places,), originals)
    is_padding = inputs < 0
    # Padding repeats an input of its own chunk, so it does not widen the range to which a CPU rounds x.
    firsts = inputs[::size].clamp_min(0).repeat_interleave(size)
    stored_groups = pad(torch.repeat_interleave(chunks), (0, total_chunks - int(chunks.sum())))
    return InputOrder(size, stored_groups, torch.where(is_padding, firsts, inputs), is_padding)
