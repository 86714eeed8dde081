"""Tensor parallelism: each rank holds a share of every layer's heads and MLP columns."""

from typing import Any

import torch
from torch import Tensor, distributed


class Ranks:
    """The processes that run one model together. Without a group there is only this one."""

    def __init__(self, group: Any = None) -> None:
        if group is not None and not (distributed.is_available() and isinstance(group, distributed.ProcessGroup)):
            raise ValueError(f"load: process_group must be a ProcessGroup that this process is in, got {group!r}")
        self._group = group
        self.rank, self.count = (0, 1) if group is None else (group.rank(), group.size())

    def share(self, count: int, what: str) -> range:
        """This rank's part of so many heads or columns, which must divide evenly."""
        if count % self.count:
            raise ValueError(f"load: the model's {count} {what} do not divide among {self.count} ranks")
        return self.part(count)

    def part(self, size: int, offset: int = 0) -> range:
        return range(offset + size * self.rank // self.count, offset + size * (self.rank + 1) // self.count)

    def can_be_recorded(self, device: torch.device) -> bool:
        """Only a GPU's graph can hold a collective, and only one of NCCL's."""
        return self.count == 1 or (device.type == "cuda" and "nccl" in distributed.get_backend(self._group))

    def addend(self, residual: Tensor) -> Tensor:
        """What this rank's part of a block is added to. The ranks' sum must hold the residual once."""
        return residual if self.rank == 0 else residual.zero_()

    def sum(self, partial: Tensor) -> Tensor:
        if self.count > 1:
            distributed.all_reduce(partial, group=self._group)
        return partial

    def agree_on(self, tokens: Tensor) -> Tensor:
        """Returns rank 0's tokens. The other ranks have their own random numbers, and perhaps their own rounding."""
        if self.count > 1:
            distributed.broadcast(tokens, group=self._group, group_src=0)
        return tokens

    def least(self, size: int, device: torch.device) -> int:
        """The smallest of the ranks' sizes. Each has its own free memory, but all must schedule alike."""
        if self.count == 1:
            return size
        sizes = torch.tensor([size], device=device)
        distributed.all_reduce(sizes, distributed.ReduceOp.MIN, self._group)
        return int(sizes)
