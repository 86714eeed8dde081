"""Tensor parallelism: each rank holds a share of every layer's heads and MLP columns."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, distributed

from fusedops.models.config import Config


class Ranks:
    """The processes that run one model together. Without a group there is only this one."""

    def __init__(self, group: Any = None) -> None:
        if group is not None and not (distributed.is_available() and isinstance(group, distributed.ProcessGroup)):
            raise ValueError(f"load: process_group must be a ProcessGroup that this process is in, got {group!r}")
        self._group = group
        self.rank, self.count = (0, 1) if group is None else (group.rank(), group.size())

    def share_of(self, config: Config) -> Config:
        sizes = {"heads": "attention heads", "kv_heads": "KV heads"}
        if not all(config.sparse):
            sizes["intermediate"] = "MLP columns"
        if any(config.sparse):
            sizes["expert_intermediate"] = "columns of each expert"
        if config.shared_intermediate:
            sizes["shared_intermediate"] = "columns of the shared expert"

        def share(count: int, name: str) -> int:
            if count % self.count:
                raise ValueError(f"load: the model's {count} {name} do not divide among {self.count} ranks")
            return count // self.count

        shares: dict[str, Any] = {field: share(getattr(config, field), name) for field, name in sizes.items()}
        key_heads = share(config.delta.key_heads, "key heads of a delta net")
        delta = config.delta._replace(key_heads=key_heads, heads=config.delta.heads // self.count)
        return dataclasses.replace(config, delta=delta, **shares)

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
        """Rank 0's choice. The others have their own random numbers, and perhaps their own rounding."""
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
