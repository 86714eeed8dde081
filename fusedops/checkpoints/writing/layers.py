"""Turns packed weights back into the tensors of a checkpoint's layers."""

import collections
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.checkpoints.packing import Place
from fusedops.checkpoints.stored.mxfp4 import BLOCK
from fusedops.checkpoints.writing.compressed_tensors import Scheme, quantization_config, stored_tensors
from fusedops.weights.bit_fields import join_nibbles, to_e8m0
from fusedops.weights.formats import WeightRows, joined

_FLOAT_ROWS = 4096  # So many rows are widened to fp32 at a time.


class Stack(NamedTuple):
    """One transposed tensor that holds a layer of every expert, or two layers whose outputs alternate."""

    name: str
    layers: Sequence[Sequence[str]]  # The names that these have on their own, for each expert.


class LayerWriter:
    """Layers go in compressed-tensors if they are quantised. Those of a stack go back into it if it can hold them."""

    def __init__(
        self, places: Sequence[Place], stacks: Sequence[Stack], dtype: torch.dtype, in_float: Collection[str]
    ) -> None:
        """The layers named by `in_float` are written in `dtype`, however they are held."""
        self._dtype, self._places = dtype, collections.defaultdict(list)
        for place in sorted(places, key=lambda place: place.first_row):
            self._places[place.layer].append(place)
        self._quants = {place.layer: None if place.layer in in_float else place.weight.quant for place in places}
        self._schemes: dict[str, Scheme | None] = {}

        # A stack holds floats, or MXFP4 if no other layer is quantised, since a config names only one method.
        stacked = {layer for stack in stacks for layers in stack.layers for layer in layers}
        self._is_mxfp4 = bool(stacks) and all(
            quant == "mxfp4" and self._places[layer][0].weight.shape[-1] % BLOCK == 0 if layer in stacked else not quant
            for layer, quant in self._quants.items()
        )
        fits = self._is_mxfp4 or not any(self._quants[layer] for layer in stacked)
        self._stacks, self._single = stacks if fits else (), [n for n in self._quants if not fits or n not in stacked]

    def tensors(self) -> Iterator[dict[str, Tensor]]:
        """Yields those of one layer or one stack at a time."""
        for layer in self._single:
            if self._quants[layer] is None:
                self._schemes[layer] = None
                yield {f"{layer}.weight": self._floats(layer)}
            else:
                self._schemes[layer], tensors = stored_tensors(self._codes(layer), self._dtype)
                yield {f"{layer}.{name}": tensor.contiguous() for name, tensor in tensors.items()}
        for stack in self._stacks:
            if self._is_mxfp4:
                blocks, scales = zip(*(self._mxfp4(layers) for layers in stack.layers), strict=True)
                yield {f"{stack.name}_blocks": torch.stack(blocks), f"{stack.name}_scales": torch.stack(scales)}
            else:
                yield {stack.name: torch.stack([_alternating(map(self._floats, own)).T for own in stack.layers])}

    def quantization_config(self, head: str) -> dict[str, Any] | None:
        """Describes what `tensors` has yielded. A tied head has no tensor, but must be listed as a float layer too."""
        if self._is_mxfp4:
            return {"quant_method": "mxfp4", "modules_to_not_convert": [*dict.fromkeys([*self._single, head])]}
        return quantization_config({head: None} | self._schemes) if any(self._schemes.values()) else None

    def _floats(self, layer: str) -> Tensor:
        spans = (
            (p, p.rows[i : i + _FLOAT_ROWS]) for p in self._places[layer] for i in range(0, len(p.rows), _FLOAT_ROWS)
        )
        return torch.cat([_rows(*span).real().to(self._dtype) for span in spans])

    def _codes(self, layer: str) -> WeightRows:
        return joined([_rows(place, place.rows) for place in self._places[layer]])

    def _mxfp4(self, layers: Sequence[str]) -> tuple[Tensor, Tensor]:
        each = [self._codes(layer) for layer in layers]
        blocks = _alternating(join_nibbles(rows.values) for rows in each).unflatten(1, (-1, BLOCK // 2))
        return blocks, _alternating(to_e8m0(rows.scales) for rows in each if rows.scales is not None)


def _rows(place: Place, rows: range) -> WeightRows:
    ids = torch.arange(rows.start, rows.stop, device=place.weight.device)
    return place.weight._unpacked(ids, place.expert).to("cpu")


def _alternating(matrices: Iterator[Tensor]) -> Tensor:
    """Takes a row from each matrix in turn."""
    return torch.stack(list(matrices), 1).flatten(0, 1)
