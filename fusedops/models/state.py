"""What the layers keep from one step to the next. Each declares its own, and this allocates it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

LayerState = tuple[Tensor, ...]
State = list[LayerState]


class PerToken(NamedTuple):
    """A tensor with an entry for each token, such as a layer's keys. It lies in pages."""

    heads: int
    width: int
    dtype: torch.dtype

    @property
    def token_bytes(self) -> int:
        return self.heads * self.width * self.dtype.itemsize

    def shape(self, pages: int, page_size: int) -> tuple[int, ...]:
        return pages, self.heads, page_size, self.width


Declarations = Sequence[Sequence[PerToken]]  # For each layer.


def token_bytes(declarations: Declarations) -> int:
    return sum(tensor.token_bytes for layer in declarations for tensor in layer)


def allocate(declarations: Declarations, pages: int, page_size: int, device: torch.device) -> State:
    """Uninitialised, so on the CPU a page takes memory only once it is written. Raises MemoryError."""
    try:
        # An allocation each: torch.compile mishandles writes to views of a shared one.
        return [
            tuple(torch.empty(tensor.shape(pages, page_size), dtype=tensor.dtype, device=device) for tensor in layer)
            for layer in declarations
        ]
    except (RuntimeError, TypeError) as error:  # The second is for a size past 64 bits.
        raise MemoryError from error


def matches(state: State, declarations: Declarations, device: torch.device) -> bool:
    held = [[PerToken(tensor.shape[1], tensor.shape[3], tensor.dtype) for tensor in layer] for layer in state]
    return state[0][0].device == device and held == [list(layer) for layer in declarations]
