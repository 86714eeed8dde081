"""Runs steps of a decoder on one state. A small step is padded to a bucket, which is recorded once and replayed."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedops import native
from fusedops.models import sampling
from fusedops.models.batch import Batch, BatchShape, Span, batch_arrays, in_chunks
from fusedops.models.decoder import Decoder
from fusedops.models.devices import traits_of
from fusedops.models.sampling import Draw, Plan, Sampled
from fusedops.models.state import Room, State
from fusedops.models.transfers import Download, Upload
from fusedops.native import recording
from fusedops.ops.autocast import without_autocast

# A recording serves rows up to this long, or 4, 16, ... times as long. A GPU picks its attention kernel by that.
_LEAST_MAX_KEYS = 1024


class Choice(NamedTuple):
    """What came of one draw."""

    token: int  # -1 if the logits were not finite.
    logprobs: list[tuple[int, float]]  # If any draw asked: the chosen or scored token's, and then the likeliest.


class Choices:
    """A step's choices, which the device may still be working on."""

    def __init__(self, sampled: Sampled, count: int) -> None:
        self._download = Download(*(tensor[:count] for tensor in sampled if tensor is not None))

    def wait(self) -> list[Choice]:
        tokens, *reported = self._download.wait()
        pairs = [list(zip(*row, strict=True)) for row in zip(*reported, strict=True)] or [[]] * len(tokens)
        return list(map(Choice, tokens, pairs))


class Runner:
    def __init__(self, decoder: Decoder, state: State, room: Room) -> None:
        self._decoder, self._state, self._traits = decoder, state, traits_of(decoder.device)
        self._page_size, self._capacity = room.page_size, room.pages * room.page_size
        self._can_record = decoder.ranks.can_be_recorded(decoder.device) and not native.why_no_kernels(
            decoder.device.type
        )
        # Each recording comes with the buffers that it reads.
        self._graphs: dict[tuple[BatchShape, Plan | None], tuple[Upload, recording.GraphRecording]] = {}
        self._recordings: dict[BatchShape, tuple[list[Tensor], recording.Recording]] = {}
        # A 0, and then the tokens that the last step chose, which the next one can take without the host.
        self._chosen = torch.zeros(1 + decoder.chunk_tokens, dtype=torch.int32, device=decoder.device)

    @property
    def runs_ahead(self) -> bool:
        """Whether it pays to start a step before the choices of the last one have reached the host."""
        return self._traits.is_gpu

    @property
    def is_recurrent(self) -> bool:
        return self._decoder.is_recurrent

    @property
    def cheap_tokens(self) -> int:
        """The most tokens of a step whose time still goes mostly to reading the weights."""
        return self._traits.cheap_tokens

    def logits(self, spans: Sequence[Span]) -> Tensor:
        """Runs spans of any length, and returns their wanted logits as a new tensor."""
        wanted = sum(span.logits for span in spans)
        logits = torch.empty(wanted, self._decoder.config.vocab, dtype=torch.float32, device=self._decoder.device)
        done = 0
        for chunk in in_chunks(spans, self._decoder.chunk_tokens):
            count = sum(span.logits for span in chunk)
            logits[done : done + count] = self._step(chunk, None)[:count]
            done += count
        return logits

    def start(self, spans: Sequence[Span], draws: Sequence[Draw]) -> Choices:
        """Starts one step, with a draw for each wanted row of logits."""
        if not draws:
            self._step(spans, None)
            return Choices(Sampled(self._chosen), 0)
        sampled = self._step(spans, draws)
        if self.runs_ahead:
            self._chosen[1 : 1 + len(draws)] = sampled.tokens[: len(draws)]
        return Choices(sampled, len(draws))

    def start_in_chunks(self, spans: Sequence[Span], draws: Sequence[Draw]) -> list[Choices]:
        """The same for spans of any length, in as many steps as they need."""
        started, done = [], 0
        for chunk in in_chunks(spans, self._decoder.chunk_tokens):
            count = sum(span.logits for span in chunk)
            started.append(self.start(chunk, draws[done : done + count]))
            done += count
        return started

    @torch.inference_mode()
    @without_autocast
    def _step(self, spans: Sequence[Span], draws: Sequence[Draw] | None) -> Any:
        """Returns the logits, or with draws what was sampled. Either may be padded, and lasts until the next step."""
        config, (shape, records) = self._decoder.config, self._shape_of(spans)
        arrays, plan = batch_arrays(spans, shape, self._page_size, config.heads), None
        if self.runs_ahead:
            arrays["chosen_rows"] = np.maximum(-arrays["tokens"], 0)
            arrays["tokens"] = np.maximum(arrays["tokens"], 0)
        if draws is not None:
            plan = sampling.plan_for(draws, config.vocab, shape.max_keys)
            arrays |= sampling.draw_arrays(draws, shape.tokens if records else len(draws), plan, config.vocab)
        if records and self._traits.is_gpu:
            return self._replay_graph(arrays, shape, plan)
        forward = functools.partial(self._replay_layers, shape) if records else self._decoder.forward
        return self._run(Upload(arrays, self._decoder.device).tensors, shape, plan, forward)

    def _shape_of(self, spans: Sequence[Span]) -> tuple[BatchShape, bool]:
        """Also says whether the step is one to record. Prefill is not, since its sizes seldom repeat."""
        tokens, longest = sum(len(span.tokens) for span in spans), max(span.end for span in spans)
        decodes, all_wanted = tokens == len(spans), tokens == sum(span.logits for span in spans)
        bucket = next((size for size in self._traits.buckets if size >= tokens), None)
        is_short = max(len(span.tokens) for span in spans) <= self.cheap_tokens
        if bucket is None or not (all_wanted and is_short and self._can_record):
            return BatchShape(tokens, len(spans), longest, decodes), False
        max_keys = _LEAST_MAX_KEYS
        while max_keys < longest:
            max_keys *= 4
        return BatchShape(bucket, bucket, min(max_keys, self._capacity), decodes), True

    def _run(
        self,
        inputs: Mapping[str, Tensor],
        shape: BatchShape,
        plan: Plan | None,
        forward: Callable[[Batch, State], Tensor],
    ) -> Tensor | Sampled:
        fields: dict[str, Any] = {name: inputs[name] for name in Batch._fields if name in inputs}
        batch = Batch(**fields, max_keys=shape.max_keys)
        if self.runs_ahead:  # A row whose logits were not finite chose -1, and its request is about to end.
            batch = batch._replace(
                tokens=(batch.tokens + self._chosen.index_select(0, inputs["chosen_rows"])).clamp_min_(0)
            )
        logits = forward(batch, self._state)
        if plan is None:
            return logits
        last = batch.tokens, batch.positions
        if plan.history and batch.wanted is not None:
            last = batch.tokens[batch.wanted], batch.positions[batch.wanted]
        return sampling.sample(logits, inputs, plan, *last, self._decoder.ranks.agree_on)

    def _replay_graph(self, arrays: Mapping[str, np.ndarray], shape: BatchShape, plan: Plan | None) -> Any:
        """A GPU's graph holds the whole step, from the embedding to the sampler."""
        if (shape, plan) in self._graphs:
            inputs, graph = self._graphs[shape, plan]
            inputs.refill(arrays)
            graph.replay()
            return graph.result
        inputs, earlier = Upload(arrays, self._decoder.device), next((g for _, g in self._graphs.values()), None)
        run = functools.partial(self._run, inputs.tensors, shape, plan, self._decoder.forward)
        graph = recording.GraphRecording(run, self._decoder.device, earlier)
        self._graphs[shape, plan] = inputs, graph
        return graph.result

    def _replay_layers(self, shape: BatchShape, batch: Batch, state: State) -> Tensor:
        """A CPU's recording holds only the layers and the head, since the embedding is PyTorch's work."""
        embedded = self._decoder.embed(batch)
        inputs = [*embedded, *(field for field in batch if isinstance(field, Tensor))]
        if shape in self._recordings:
            buffers, layers = self._recordings[shape]
            for buffer, values in zip(buffers, inputs, strict=True):
                buffer.copy_(values)
            if layers.replay():
                return layers.result
        earlier = next((layers for _, layers in self._recordings.values()), None)
        layers = recording.Recording(functools.partial(self._decoder.run_layers, embedded, batch, state), earlier)
        self._recordings[shape] = inputs, layers
        return layers.result
