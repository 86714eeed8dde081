"""The scales of GGUF's formats, which stay about as small as their files have them."""

from typing import NamedTuple

import torch
from torch import Tensor

RUN = 32  # The inputs that share a pair of multipliers.


class ScaleLines(NamedTuple):
    """A group has several 16-bit lines: an fp16 scale, perhaps an fp16 offset, and perhaps a line for each run with two
    int8 multipliers. The first multiplies the scale. The second multiplies the offset, or with `halves` takes the place
    of the first for the run's last 16 inputs."""

    offsets: bool = False
    multipliers: bool = False
    halves: bool = False

    def per_group(self, group: int) -> int:
        return 1 + self.offsets + self.multipliers * group // RUN

    def floats(self, lines: Tensor, group: int) -> Tensor:
        """The scales and any offsets, as fp16 `[..., groups, 1 or 2]`."""
        return self._by_group(lines, group)[..., : 1 + self.offsets].view(torch.float16)

    def applied(self, values: Tensor, lines: Tensor, group: int) -> Tensor:
        """The real weights, from fp32 values. Each rounding is the one that the gguf package makes."""
        floats = self.floats(lines, group).float()
        first, second = floats[..., :1], floats[..., -1:]
        if self.multipliers:
            pairs = self._by_group(lines, group)[..., 1 + self.offsets :]
            first, second = first * pairs.to(torch.int8), second * (pairs >> 8)

        def for_each_input(factors: Tensor, span: int) -> Tensor:
            return factors.flatten(values.dim() - 1).repeat_interleave(span, -1)[..., : values.shape[-1]]

        if self.halves:
            return values * for_each_input(torch.stack([first, second], -1), RUN // 2)
        scaled = values * for_each_input(first, RUN)
        return scaled + for_each_input(second, RUN) if self.offsets else scaled

    def _by_group(self, lines: Tensor, group: int) -> Tensor:
        return lines.unflatten(-1, (lines.shape[-1] // self.per_group(group), self.per_group(group)))
