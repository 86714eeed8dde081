"""Quantises a model a projection at a time, each on the inputs that the rounded model before it gives."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fusedops.calibration.layerwise import Layer, Layerwise
from fusedops.calibration.rounding import Statistics
from fusedops.checker import Checker
from fusedops.checkpoints.packing import Packer, Piece
from fusedops.models.architecture import Weights
from fusedops.models.decoder import Decoder
from fusedops.models.layers.parallel import Ranks
from fusedops.models.layers.projection import Projection
from fusedops.models.loader.checkpoint_source import CheckpointSource
from fusedops.models.loader.opening import Opened
from fusedops.models.model import Model
from fusedops.weights.formats import QUANT_FORMATS, WeightRows
from fusedops.weights.huge_pages import release_freed_memory
from fusedops.weights.packed_weight import PackedWeight
from fusedops.weights.quantizers import quantize

LEAST_EXPERT_TOKENS = 128  # An expert that saw fewer is rounded plainly.


@dataclass(frozen=True, slots=True, eq=False)
class _Tapped(Projection):
    """A projection that shows its inputs to whoever listens. Its weight is in float until it has been rounded."""

    listeners: list[Callable[["_Tapped", Tensor, Tensor | None], None]] = field(default_factory=list)

    def inputs(self, x: Tensor, group_sizes: Tensor | None = None) -> Tensor:
        for listener in self.listeners:
            listener(self, x, group_sizes)
        return x


class _Heard(Exception):
    """Ends a layer's run at the projection whose inputs were wanted."""


@dataclass
class _CalibratingSource(CheckpointSource):
    listeners: list[Callable[[_Tapped, Tensor, Tensor | None], None]] = field(default_factory=list)

    def _packed(
        self, pieces: Sequence[Piece], quant: str | None, experts: int | None = None, bias: Tensor | None = None
    ) -> Projection:
        weight, order = self.packer.pack(pieces, None, experts)
        if order is not None:
            raise ValueError("a checkpoint in activation order (desc_act) cannot be calibrated; use the float model")
        is_rounded = pieces[0].own_quant(quant) == self.quant  # The embedding and the head are saved in float anyway.
        return _Tapped(weight, bias, None, self.listeners) if is_rounded else Projection(weight, bias)

    def round_layer(self, layer: Layer, exact: list[Tensor], drifted: list[Tensor]) -> None:
        """Rounds the layer's projections in the order in which it calls them, and moves both residuals past it."""
        exact_inputs: dict[int, tuple[_Tapped, list[Tensor]]] = {}

        def note(projection: _Tapped, x: Tensor, group_sizes: Tensor | None) -> None:
            _, inputs = exact_inputs.setdefault(id(projection), (projection, []))
            if group_sizes is None:  # The two models route a token differently, so an expert's rows do not pair up.
                inputs.append(x)

        self.listeners[:] = [note]
        exact[:] = map(layer, range(len(exact)), exact)
        for projection, inputs in exact_inputs.values():
            self._replace_weight(projection, self._rounded(projection, self._heard(layer, projection, drifted), inputs))
        drifted[:] = map(layer, range(len(drifted)), drifted)

    def _heard(self, layer: Layer, wanted: _Tapped, residuals: list[Tensor]) -> list[Sequence[Tensor]]:
        """For each chunk, the inputs of each of the projection's matrices."""
        chunks: list[Sequence[Tensor]] = []

        def note(projection: _Tapped, x: Tensor, group_sizes: Tensor | None) -> None:
            if projection is wanted:
                chunks.append([x] if group_sizes is None else x.split(group_sizes.tolist()))
                raise _Heard

        self.listeners[:] = [note]
        for chunk, residual in enumerate(residuals):
            with contextlib.suppress(_Heard):
                layer(chunk, residual)
        self.listeners.clear()
        return chunks

    def _rounded(self, projection: _Tapped, chunks: list[Sequence[Tensor]], exact: list[Tensor]) -> list[WeightRows]:
        assert self.quant is not None
        weight, group, matrices = projection.weight, self.packer.group_size, []
        for index, inputs in enumerate(zip(*chunks, strict=True)):
            statistics = Statistics(weight.shape[-1], weight.device)
            for x, exact_x in itertools.zip_longest(inputs, exact):
                if len(x):
                    statistics.add(x, exact_x)
            real = weight._unpacked(
                torch.arange(weight.shape[-2], device=weight.device), None if exact else index
            ).real()
            Checker("quantize").that(
                real.isfinite().all(), "a weight must be finite to be quantised, got NaN or infinity"
            )
            if exact or statistics.tokens >= LEAST_EXPERT_TOKENS:
                matrices.append(statistics.rounded(real, QUANT_FORMATS[self.quant], group))
            else:
                matrices.append(quantize(real, self.quant, group, Checker("quantize"), "an expert"))
        return matrices

    def _replace_weight(self, projection: _Tapped, matrices: list[WeightRows]) -> None:
        old, height, places = projection.weight, projection.weight.shape[-2], self.packer.places

        def read_rows(begin: int, end: int) -> WeightRows:
            return matrices[begin // height].map(lambda tensor: tensor[begin % height :][: end - begin])

        object.__setattr__(projection, "weight", new := PackedWeight(old.shape[:-1], read_rows))
        places[:] = [place._replace(weight=new) if place.weight is old else place for place in places]


@torch.no_grad()
def calibrated(
    opened: Opened, device: torch.device, quant: str, group_size: int, samples: Sequence[Sequence[int]]
) -> Model:
    from tqdm import trange

    architecture, runner, blocks = opened.architecture, Layerwise(opened, device, samples), []
    source = _CalibratingSource(
        opened.checkpoint, Ranks(), opened.dtype, Packer(device, opened.dtype, False, group_size), quant
    )
    embedding, head = architecture.load_embedding_and_head(source)
    exact, drifted = runner.embed(embedding), runner.embed(embedding)
    for index in trange(len(architecture.blocks), desc="calibrating", leave=False):
        blocks.append(architecture.load_block(source, index))
        for layer in runner.layers_of(blocks[-1]):
            source.round_layer(layer, exact, drifted)
        release_freed_memory()
    weights = Weights(embedding, blocks, architecture.load_final_norm(source), head)
    return Model(Decoder(architecture, weights, Ranks(), opened.dtype, opened.config.context), opened.origin(source))
