"""Prefill on a GPU, as a chain of CUDA graphs with attention between them.

Attention and delta nets mix the tokens of each sequence, so their best kernels depend on how a step's tokens fall into
sequences. They run eagerly. All else treats each token alike, so one chain of graphs serves every step of its size.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops.models.layers.batch import Batch, Mixer, Step
from fusedops.models.runtime.executors import bucket_for
from fusedops.models.runtime.program import Outcome, Program
from fusedops.models.runtime.sampling import Sampler
from fusedops.models.runtime.transfers import Upload
from fusedops.native.recording import GraphChain


class _Gap(NamedTuple):
    """The work between two graphs. The first leaves `inputs`, and the second reads `outputs`."""

    mixer: Mixer
    inputs: Tensor
    outputs: Tensor

    def run(self, batch: Batch) -> None:
        count = len(batch.tokens)
        self.outputs[:count] = self.mixer(self.inputs[:count], batch)


class _Chain(NamedTuple):
    graphs: GraphChain[Tensor]  # Its result is the residual before the last MLP.
    gaps: list[_Gap]


class CudaGraphPieces:
    """The last MLP, the head and the sampler take only the wanted tokens, so they run eagerly too."""

    def __init__(self, program: Program) -> None:
        self._program, self._buckets = program, program.traits.piecewise_buckets
        self._chains: dict[int, _Chain] = {}
        # What passes into and out of the graphs. All layers and buckets share these, so none keeps its activations.
        self._buffers: dict[tuple[str, tuple[int, ...], torch.dtype], Tensor] = {}

    def run(self, step: Step, samplers: Sequence[Sampler] | None) -> Outcome | None:
        program, shape = self._program, step.shape
        if shape.decodes or (bucket := bucket_for(shape.tokens, self._buckets)) is None:
            return None
        job = program.job(step, samplers, shape, step.parts_by_kind())
        inputs = Upload(job.arrays, program.decoder.device).tensors
        return program.run(job, inputs, functools.partial(self._final_states, bucket))

    def _final_states(self, bucket: int, batch: Batch) -> Tensor:
        # Graphs share their memory, and a block of it can serve smaller tensors later, but never a larger one. So the
        # largest size grows by doubling, which keeps the memory of all under twice what that one needs.
        if bucket > max(self._chains, default=0):
            size = min(1 << (bucket - 1).bit_length(), self._buckets[-1])
            self._chains[size] = self._capture(self._padding(size, batch))
        if bucket not in self._chains:
            self._chains[bucket] = self._capture(self._padding(bucket, batch))
        count, chain, padded = len(batch.tokens), self._chains[bucket], self._padding(bucket, batch)
        padded.tokens[:count], padded.positions[:count] = batch.tokens, batch.positions
        padded.slots[:, :count] = batch.slots
        residual = chain.graphs.replay_around(lambda index: chain.gaps[index].run(batch))
        return self._program.decoder.from_last_mlp(residual[:count], batch.wanted)

    def _padding(self, bucket: int, batch: Batch) -> Batch:
        """A batch in the graphs' own buffers, whose tokens have no slots, so that it changes no state."""
        tokens, positions = (self._buffer(name, (), torch.int32)[:bucket] for name in ("tokens", "positions"))
        # The buffer is read as a row of slots for each group of layers.
        groups = len(batch.slots)
        slots = self._buffer("slots", (groups,), torch.int32).view(groups, -1)[:, :bucket]
        return batch._replace(tokens=tokens, positions=positions, slots=slots.fill_(-1))

    def _capture(self, padding: Batch) -> _Chain:
        decoder, bucket, gaps = self._program.decoder, len(padding.tokens), list[_Gap]()

        def buffered(name: str, x: Tensor) -> Tensor:
            return self._buffer(name, tuple(x.shape[1:]), x.dtype)[:bucket].copy_(x)

        def run(end_graph: Callable[[], None]) -> Tensor:
            def leave_gap(mixer: Mixer, x: Tensor, width: int, dtype: torch.dtype) -> Tensor:
                gaps.append(_Gap(mixer, buffered("inputs", x), self._buffer("outputs", (width,), dtype)[:bucket]))
                end_graph()
                return gaps[-1].outputs

            batch = padding._replace(leave_gap=leave_gap)
            return buffered("residual", decoder.up_to_last_mlp(decoder.embed(batch), batch, self._program.state))

        run(lambda: None)  # Whatever is set up on first use, our buffers included, cannot be set up during a capture.
        gaps.clear()
        earlier = next((chain.graphs for chain in self._chains.values()), None)
        return _Chain(GraphChain(run, decoder.device, earlier), gaps)

    def _buffer(self, name: str, sizes: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """It has a row for each token of the largest bucket."""
        if (key := (name, sizes, dtype)) not in self._buffers:
            device = self._program.decoder.device
            self._buffers[key] = torch.zeros(self._buckets[-1], *sizes, dtype=dtype, device=device)
        return self._buffers[key]
