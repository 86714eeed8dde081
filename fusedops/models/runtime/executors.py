"""The ways to run a step: op by op, by replaying a CPU's list of kernels, or by replaying a CUDA graph.

A replay needs the sizes that were recorded, so it pads its step to a bucket, and each bucket is recorded on first use.
"""

import functools
from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from fusedops.models.layers.batch import Batch, BatchShape, Step
from fusedops.models.runtime.program import Job, Outcome, Program, embeds
from fusedops.models.runtime.sampling import Plan, Sampler
from fusedops.models.runtime.transfers import Upload
from fusedops.native.recording import Graph, Recording

# A recording serves rows up to this long, or 4, 16, ... times as long. A GPU picks its attention kernel by that.
_LEAST_MAX_KEYS = 1024
# A prefill in one graph attends with one kernel for all its rows. Past this length the best kernel for each row pays.
_MOST_PREFILL_KEYS = 4096
_PREFILL_ROWS = (16, 64, 256)  # Buckets for its rows and its logits. The head takes 16 rows about as fast as one.


class Executor(Protocol):
    def run(self, step: Step, samplers: Sequence[Sampler] | None) -> Outcome | None:
        """Returns None, having done nothing, for a step that it cannot run."""


class Eager:
    """Calls each op from Python. It runs any step, with no padding."""

    def __init__(self, program: Program) -> None:
        self._program = program

    def run(self, step: Step, samplers: Sequence[Sampler] | None) -> Outcome:
        program, shape, parts = self._program, step.shape, None
        if program.traits.is_gpu:
            parts = step.parts_by_kind()
        elif program.traits.repeats_exactly and step.has_lone_prompt_token:
            shape, parts = shape._replace(decodes=False), step.parts_by_arithmetic()
        job = program.job(step, samplers, shape, parts)
        return program.run(job, Upload(job.arrays, program.decoder.device).tensors)


class CpuReplay:
    """Replays the kernels of the layers and the head. The embedding and the sampler use PyTorch's ops, so run apart."""

    def __init__(self, program: Program, max_keys: int) -> None:
        self._program, self._max_keys = program, max_keys
        # Each recording comes with the buffers that it reads.
        self.recordings: dict[BatchShape, tuple[list[Tensor], Recording]] = {}

    def run(self, step: Step, samplers: Sequence[Sampler] | None) -> Outcome | None:
        program = self._program
        shape = _decode_bucket(program, step, self._max_keys)
        if shape is None or embeds(samplers) or step.has_lone_prompt_token:
            return None
        job = program.job(step, samplers, shape)
        inputs = Upload(job.arrays, program.decoder.device).tensors
        batch = program.batch(job, inputs)
        return program.outcome(job, inputs, batch, self._logits(shape, batch))

    def _logits(self, shape: BatchShape, batch: Batch) -> Tensor:
        decoder = self._program.decoder
        embedded = decoder.embed(batch)
        inputs = [*embedded.tensors(), *(field for field in batch if isinstance(field, Tensor))]
        if shape in self.recordings:
            buffers, recording = self.recordings[shape]
            for buffer, values in zip(buffers, inputs, strict=True):
                buffer.copy_(values)
            if recording.replay():
                return recording.result
        earlier = next((recording for _, recording in self.recordings.values()), None)
        recording = Recording(functools.partial(decoder.run_blocks, embedded, batch, self._program.state), earlier)
        self.recordings[shape] = inputs, recording
        return recording.result


class CudaGraphs:
    """Replays one graph for the whole step, from the embedding to the sampler."""

    def __init__(self, program: Program, max_rows: int, max_keys: int, *, with_prefill: bool) -> None:
        self._program, self._max_keys, buckets = program, max_keys, program.traits.buckets
        self._with_prefill = with_prefill
        self._most_rows = bucket_for(max_rows, buckets) or buckets[-1]
        # Each graph comes with the buffer that it reads.
        self._graphs: dict[tuple[BatchShape, Plan | None], tuple[Upload, Graph[Outcome]]] = {}

    def run(self, step: Step, samplers: Sequence[Sampler] | None) -> Outcome | None:
        shape = _decode_bucket(self._program, step, self._max_keys)
        if shape is None and self._with_prefill and samplers is not None:
            shape = _prefill_bucket(self._program, step, self._max_keys)
        if shape is None or embeds(samplers):
            return None
        job = self._program.job(step, samplers, shape)
        if not self._graphs and (self._most_rows > shape.rows or not shape.decodes):
            # Graphs share their memory, and a block of it can serve smaller tensors later, but never a larger one.
            self._capture(self._program.empty_job(self._most_rows, shape.max_keys))
        if (shape, job.plan) not in self._graphs:
            return self._capture(job)
        inputs, graph = self._graphs[shape, job.plan]
        inputs.refill(job.arrays)
        return graph.replay()

    def _capture(self, job: Job) -> Outcome:
        """Runs the step, once, and keeps a graph of it."""
        device = self._program.decoder.device
        inputs, earlier = Upload(job.arrays, device), next((graph for _, graph in self._graphs.values()), None)
        run = functools.partial(self._program.run, job, inputs.tensors)
        outcome = run()  # Whatever is set up on first use cannot be set up during a capture.
        self._graphs[job.shape, job.plan] = inputs, Graph(run, device, earlier)
        return outcome


def bucket_for(size: int, buckets: Sequence[int]) -> int | None:
    return next((bucket for bucket in buckets if bucket >= size), None)


def _decode_bucket(program: Program, step: Step, max_keys: int) -> BatchShape | None:
    """The padded shape of a step that decodes, or that checks a few draft tokens in each row."""
    exact, traits = step.shape, program.traits
    bucket = bucket_for(exact.tokens, traits.buckets)
    if bucket is None or exact.wanted is not None or not (exact.decodes or step.counts.max() <= traits.cheap_tokens):
        return None
    return BatchShape(bucket, bucket, _keys_bucket(exact.max_keys, max_keys), exact.decodes)


def _prefill_bucket(program: Program, step: Step, max_keys: int) -> BatchShape | None:
    """The padded shape of a step with short prompts, and perhaps decoding rows beside them."""
    exact = step.shape
    tokens = bucket_for(exact.tokens, program.traits.prefill_buckets)
    rows = bucket_for(max(exact.rows, len(step.wanted)), _PREFILL_ROWS)
    if tokens is None or rows is None or exact.max_keys > _MOST_PREFILL_KEYS:
        return None
    rows = min(rows, tokens)
    return BatchShape(tokens, rows, _keys_bucket(exact.max_keys, max_keys), decodes=False, wanted=rows)


def _keys_bucket(longest: int, max_keys: int) -> int:
    bucket = _LEAST_MAX_KEYS
    while bucket < longest:
        bucket *= 4
    return min(bucket, max_keys)
