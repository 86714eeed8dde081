"""What a loaded model remembers of its checkpoint, so that it can be saved as one."""

from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from fusedops.models.layers.projection import Matrix


class Place(NamedTuple):
    """Where some rows of a checkpoint's layer went."""

    layer: str
    first_row: int  # In that layer.
    weight: Matrix
    expert: int | None  # Which of the weight's matrices.
    rows: range  # In that matrix.
    is_in_order: bool  # Whether the inputs are in the layer's own order.


class Origin(NamedTuple):
    folder: Path  # For the tokenizer's files, which are too large to hold.
    had_tokenizer: bool
    repository: str | None  # Its id on the hub, from which those may still have to be downloaded.
    generation_config: dict[str, Any] | None
    places: list[Place]
    vectors: dict[str, Tensor]  # The norms and biases as they were stored, on the CPU.
