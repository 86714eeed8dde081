"""Runs sample texts through one block at a time, so that the float model is never whole in memory."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops.checkpoints.packing import Packer
from fusedops.models.blocks import Block
from fusedops.models.devices import traits_of
from fusedops.models.layers import state
from fusedops.models.layers.batch import Batch, BatchShape, Step
from fusedops.models.layers.parallel import Ranks
from fusedops.models.layers.span import Span
from fusedops.models.loader.checkpoint_source import CheckpointSource
from fusedops.models.loader.opening import Opened
from fusedops.models.runtime.transfers import Upload
from fusedops.sizes import ceil_div
from fusedops.weights.frozen_rows import FrozenWeight

_CHUNK_SAMPLES = 8

# Takes a chunk's number and its residual, which it leaves as it is, and returns the new residual.
Layer = Callable[[int, Tensor], Tensor]


class Layerwise:
    def __init__(self, opened: Opened, device: torch.device, samples: Sequence[Sequence[int]]) -> None:
        """The samples are equally long."""
        self._opened, self._device, page_size = opened, device, traits_of(device).page_size
        self._pages = ceil_div(len(samples[0]), page_size)
        self._capacity = state.Capacity(_CHUNK_SAMPLES * self._pages, page_size, _CHUNK_SAMPLES)
        self._batches = [
            self._batch_of(samples[i : i + _CHUNK_SAMPLES]) for i in range(0, len(samples), _CHUNK_SAMPLES)
        ]
        self._tables = {each.rope: each.rope.table_on(device) for each in opened.architecture.attentions}

    def float_source(self) -> CheckpointSource:
        """A source keeps all that it has loaded, so each block needs a new one."""
        dtype = self._opened.dtype
        return CheckpointSource(self._opened.checkpoint, Ranks(), dtype, Packer(self._device, dtype, False, 32), None)

    def embed(self, table: FrozenWeight) -> list[Tensor]:
        """Returns each chunk's residual."""
        return [table._look_up(batch.tokens) * self._opened.architecture.embedding_scale for batch in self._batches]

    def layers_of(self, block: Block) -> tuple[Layer, Layer]:
        (own_state,) = state.allocate([block.attention.state(self._opened.dtype)], self._capacity, self._device)

        def attend(chunk: int, residual: Tensor) -> Tensor:
            batch = self._batches[chunk]
            rotations = {rope: table.at(batch.positions) for rope, table in self._tables.items()}
            return block.attend(residual.clone(), batch, rotations, own_state)

        return attend, lambda _, residual: block.feed_forward(residual.clone())

    def _batch_of(self, samples: Sequence[Sequence[int]]) -> Batch:
        length, pages = len(samples[0]), self._pages
        step = Step(
            [
                Span(
                    row,
                    0,
                    list(tokens),
                    array("i", range(row * pages, (row + 1) * pages)),
                    length,
                    saves=[(length, row)],
                )
                for row, tokens in enumerate(samples)
            ]
        )
        parts, shape = step.parts_by_kind(), BatchShape(len(step.tokens), len(samples), length, decodes=False)
        tensors: dict[str, Any] = Upload(step.arrays(shape, parts, self._capacity, 0), self._device).tensors
        return Batch(**tensors, max_keys=length, parts=parts)
