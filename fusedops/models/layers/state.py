"""What the layers keep from one step to the next. Each declares its own, and this allocates it."""

import collections
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops.models.layers.page_groups import PageGroups
from fusedops.weights.huge_pages import reserve_bytes

LayerState = tuple[Tensor, ...]
State = list[LayerState]


class Capacity(NamedTuple):
    """How much a state holds."""

    pages: int
    page_size: int
    slots: int = 0
    groups: PageGroups = PageGroups()


class PerToken(NamedTuple):
    """A tensor with an entry for each token, such as a layer's keys. It lies in pages."""

    heads: int
    width: int
    dtype: torch.dtype

    @property
    def token_bytes(self) -> int:
        return self.heads * self.width * self.dtype.itemsize

    def shape(self, capacity: Capacity) -> tuple[int, ...]:
        return capacity.pages, self.heads, capacity.page_size, self.width


class PerSequence(NamedTuple):
    """An fp32 tensor that sums up all of a sequence so far, such as a delta net's state. It lies in slots."""

    sizes: tuple[int, ...]

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    def shape(self, capacity: Capacity) -> tuple[int, ...]:
        return capacity.slots, *self.sizes


Declarations = Sequence[Sequence[PerToken | PerSequence]]  # For each layer.


def token_bytes(declarations: Declarations) -> int:
    return sum(tensor.token_bytes for layer in declarations for tensor in layer if isinstance(tensor, PerToken))


def page_token_bytes(declarations: Declarations, groups: PageGroups) -> int:
    """What one token of a page takes, over all the tensors that the groups share."""
    return token_bytes([declarations[owner] for owner in set(_owners(declarations, groups))])


def _owners(declarations: Declarations, groups: PageGroups) -> list[int]:
    """For each layer, the first whose tensors it shares. The n-th layers of a kind in all the groups share theirs."""
    counts: collections.Counter[Hashable] = collections.Counter()
    firsts: dict[Hashable, int] = {}
    owners = []
    for layer, kind in enumerate(map(tuple, declarations)):
        counts[kind, groups.group_of(layer)] += 1
        owners.append(firsts.setdefault((kind, counts[kind, groups.group_of(layer)]), layer))
    return owners


def sequence_bytes(declarations: Declarations) -> int:
    return sum(
        4 * math.prod(tensor.sizes) for layer in declarations for tensor in layer if isinstance(tensor, PerSequence)
    )


def allocate(declarations: Declarations, capacity: Capacity, device: torch.device, *, is_pool: bool = False) -> State:
    """Uninitialised, so on the CPU a page takes memory only once it is written. Raises MemoryError.

    A pool hands out short pages in order. Any other cache has a long page for each row, which is written sparsely.
    """
    owners = _owners(declarations, capacity.groups)
    try:
        # An allocation each: torch.compile mishandles writes to views of a shared one.
        owned = {
            owner: tuple(_untouched(tensor, capacity, device, is_pool) for tensor in declarations[owner])
            for owner in dict.fromkeys(owners)
        }
    except (OSError, RuntimeError, OverflowError, TypeError, ValueError) as error:
        raise MemoryError from error  # The last three come from a size that does not fit in 64 bits.
    return [owned[owner] for owner in owners]


def _untouched(tensor: PerToken | PerSequence, capacity: Capacity, device: torch.device, is_pool: bool) -> Tensor:
    shape, dtype = tensor.shape(capacity), tensor.dtype
    if device.type != "cpu":  # There all of it is committed anyway.
        return torch.empty(shape, dtype=dtype, device=device)
    fills_in_order = is_pool and isinstance(tensor, PerToken)
    return reserve_bytes(math.prod(shape) * dtype.itemsize, fills_in_order=fills_in_order).view(dtype).view(shape)


def matches(state: State, declarations: Declarations, capacity: Capacity, device: torch.device) -> bool:
    held = [[(tensor.shape, tensor.dtype, tensor.device) for tensor in layer] for layer in state]
    return held == [[(tensor.shape(capacity), tensor.dtype, device) for tensor in layer] for layer in declarations]
