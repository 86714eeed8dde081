"""Runs steps of a decoder on one state. A small step is padded to a bucket, which is recorded once and replayed."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedops import native
from fusedops.models.decoder import Decoder
from fusedops.models.devices import traits_of
from fusedops.models.layers.batch import AttentionPart, Batch, BatchShape, Step
from fusedops.models.layers.span import Span, in_chunks
from fusedops.models.layers.state import Capacity, State
from fusedops.models.runtime import sampling
from fusedops.models.runtime.sampling import Plan, Sampled, Sampler
from fusedops.models.runtime.transfers import Download, Upload
from fusedops.native import recording
from fusedops.ops.autocast import without_autocast
from fusedops.sizes import ceil_div

# A recording serves rows up to this long, or 4, 16, ... times as long. A GPU picks its attention kernel by that.
_LEAST_MAX_KEYS = 1024


class Chosen(NamedTuple):
    """What came of each wanted row of a step's logits."""

    tokens: list[int]  # -1 where the logits were not finite.
    # If any sampler asked: the chosen or the scored token and then the likeliest, and their log-probabilities.
    reported_ids: Sequence[list[int]] = ()
    logprobs: Sequence[list[float]] = ()
    states: Sequence[list[float]] = ()  # If any sampler asked for them.


class Choices:
    """A step's choices, which the device may still be working on."""

    def __init__(self, sampled: Sampled, count: int) -> None:
        tensors = {name: tensor[:count] for name, tensor in sampled._asdict().items() if tensor is not None}
        self._names, self._download = list(tensors), Download(*tensors.values())

    def wait(self) -> Chosen:
        return Chosen(**dict(zip(self._names, self._download.wait(), strict=True)))


class Runner:
    def __init__(self, decoder: Decoder, state: State, capacity: Capacity, *, max_rows: int, max_keys: int) -> None:
        """No step has more than `max_rows` sequences, and no sequence more than `max_keys` tokens."""
        self._decoder, self._state, self._traits = decoder, state, traits_of(decoder.device)
        self._page_size, self._max_rows, self._max_keys = capacity.page_size, max_rows, max_keys
        self._can_record = decoder.ranks.can_be_recorded(decoder.device) and not native.why_no_kernels(
            decoder.device.type
        )
        # Each recording comes with the buffers that it reads.
        self._graphs: dict[tuple[BatchShape, Plan | None], tuple[Upload, recording.Graph]] = {}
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
        logits = torch.empty(wanted, self._decoder.vocab, dtype=torch.float32, device=self._decoder.device)
        done = 0
        for step in map(Step, in_chunks(spans, self._decoder.chunk_tokens)):
            with torch.inference_mode():
                logits[done : done + len(step.wanted)] = self._step(step, None)[: len(step.wanted)]
            done += len(step.wanted)
        return logits

    @torch.inference_mode()
    def start(self, spans: Sequence[Span], samplers: Sequence[Sampler]) -> Choices:
        """Starts one step, with a sampler for each span."""
        step = Step(spans)
        if (count := len(step.wanted)) == 0:
            self._step(step, None)
            return Choices(Sampled(self._chosen), 0)
        sampled = self._step(step, samplers)
        if self.runs_ahead:
            self._chosen[1 : 1 + count] = sampled.tokens[:count]
        return Choices(sampled, count)

    def start_in_chunks(self, spans: Sequence[Span], sampler_of: Callable[[Any], Sampler]) -> list[Choices]:
        """The same for spans of any length, in as many steps as they need. `sampler_of` takes a span's owner."""
        chunks = in_chunks(spans, self._decoder.chunk_tokens)
        return [self.start(chunk, [sampler_of(span.owner) for span in chunk]) for chunk in chunks]

    @without_autocast
    def _step(self, step: Step, samplers: Sequence[Sampler] | None) -> Any:
        """Returns the logits, or with samplers what they chose. Either may be padded, and lasts until the next step."""
        embeds = any(sampler.embeds for sampler in samplers or ())  # A recording keeps only the logits.
        decoder, (shape, records) = self._decoder, self._shape_of(step, may_record=self._can_record and not embeds)
        parts = step.parts_by_kind() if self._traits.is_gpu and not records else _one_part(shape)
        if self._traits.repeats_exactly and step.has_lone_prompt_token:
            shape = BatchShape(len(step.tokens), len(step.spans), int(step.ends.max()), decodes=False)
            parts, records = step.parts_by_arithmetic(), False
        arrays, plan = step.arrays(shape, parts, self._page_size, decoder.attention_heads), None
        if self.runs_ahead:
            given = arrays["tokens"]
            arrays["tokens"] = np.maximum(given, 0)
            arrays["chosen_rows"] = arrays["tokens"] - given
        if samplers is not None:
            rows = shape.tokens if records else len(step.wanted)
            plan, sampler_arrays = sampling.sampler_arrays(step, samplers, rows, shape.max_keys, decoder.vocab)
            plan, arrays = plan._replace(embeds=embeds), arrays | sampler_arrays
        if records and self._traits.is_gpu:
            return self._replay_graph(arrays, shape, plan)
        forward = functools.partial(self._replay_layers, shape) if records else self._decoder.forward
        return self._run(Upload(arrays, self._decoder.device).tensors, shape, parts, plan, forward)

    def _shape_of(self, step: Step, *, may_record: bool) -> tuple[BatchShape, bool]:
        """Also says whether the step is one to record. Prefill is not, since its sizes seldom repeat."""
        tokens, rows, longest = len(step.tokens), len(step.spans), int(step.ends.max())
        bucket, is_short = self._bucket_for(tokens), tokens == rows or step.counts.max() <= self.cheap_tokens
        if bucket is None or not (len(step.wanted) == tokens and is_short and may_record):
            return BatchShape(tokens, rows, longest, tokens == rows), False
        max_keys = _LEAST_MAX_KEYS
        while max_keys < longest:
            max_keys *= 4
        return BatchShape(bucket, bucket, min(max_keys, self._max_keys), tokens == rows), True

    def _bucket_for(self, tokens: int) -> int | None:
        return next((size for size in self._traits.buckets if size >= tokens), None)

    def _run(
        self, inputs: Mapping[str, Tensor], shape: BatchShape, parts: tuple[AttentionPart, ...], plan: Plan | None,
        forward: Callable[[Batch, State], Tensor],
    ) -> Tensor | Sampled:  # fmt: skip
        fields: dict[str, Any] = {name: inputs[name] for name in Batch._fields if name in inputs}
        batch = Batch(**fields, max_keys=shape.max_keys, parts=parts)
        if self.runs_ahead:  # A row whose logits were not finite chose -1, and its request is about to end.
            batch = batch._replace(
                tokens=(batch.tokens + self._chosen.index_select(0, inputs["chosen_rows"])).clamp_min_(0)
            )
        states = None
        if plan is not None and plan.embeds:
            states = self._decoder.final_states(self._decoder.embed(batch), batch, self._state)
        logits = forward(batch, self._state) if states is None else self._decoder.head(states)
        if plan is None:
            return logits
        last = batch.tokens, batch.positions
        if plan.history and batch.wanted is not None:
            last = batch.tokens[batch.wanted], batch.positions[batch.wanted]
        return sampling.sample(logits, inputs, plan, *last, self._decoder.ranks.agree_on)._replace(states=states)

    def _replay_graph(self, arrays: Mapping[str, np.ndarray], shape: BatchShape, plan: Plan | None) -> Any:
        """A GPU's graph holds the whole step, from the embedding to the sampler."""
        if not self._graphs:
            # Graphs share their memory, and a block of it can serve smaller tensors later, but never a larger one.
            rows = self._bucket_for(self._max_rows) or self._traits.buckets[-1]
            if rows > shape.rows:
                largest = BatchShape(rows, rows, shape.max_keys, decodes=True)
                self._capture(self._padding(largest), largest, Plan(history=0, logprobs=False))
        if (shape, plan) not in self._graphs:
            return self._capture(arrays, shape, plan)
        inputs, graph = self._graphs[shape, plan]
        inputs.refill(arrays)
        return graph.replay()

    def _capture(self, arrays: Mapping[str, np.ndarray], shape: BatchShape, plan: Plan | None) -> Any:
        """Runs the step, once, and keeps a graph of it."""
        inputs, earlier = Upload(arrays, self._decoder.device), next((g for _, g in self._graphs.values()), None)
        run = functools.partial(self._run, inputs.tensors, shape, _one_part(shape), plan, self._decoder.forward)
        result = run()  # Whatever is set up on first use cannot be set up during a capture.
        self._graphs[shape, plan] = inputs, recording.Graph(run, self._decoder.device, earlier)
        return result

    def _padding(self, shape: BatchShape) -> dict[str, np.ndarray]:
        """The inputs of a decode step that has no sequences, and so changes no state."""
        zeros, nowhere = np.zeros(shape.rows, np.int32), np.full(shape.rows, -1, np.int32)
        arrays = dict.fromkeys(("tokens", "positions", "seq_lens", "chosen_rows"), zeros)
        arrays |= dict.fromkeys(("slots", "state_reads", "state_writes")[: 3 if self.is_recurrent else 1], nowhere)
        return arrays | {
            "block_table": np.zeros((shape.rows, ceil_div(shape.max_keys, self._page_size)), np.int32),
            "arrivals": np.zeros(shape.rows * self._decoder.attention_heads, np.int32),
            "filters": np.zeros((shape.rows, 5), np.float32),
        }

    def _replay_layers(self, shape: BatchShape, batch: Batch, state: State) -> Tensor:
        """A CPU's recording holds only the layers and the head, since the embedding is PyTorch's work."""
        embedded = self._decoder.embed(batch)
        inputs = [*embedded.tensors(), *(field for field in batch if isinstance(field, Tensor))]
        if shape in self._recordings:
            buffers, layers = self._recordings[shape]
            for buffer, values in zip(buffers, inputs, strict=True):
                buffer.copy_(values)
            if layers.replay():
                return layers.result
        earlier = next((layers for _, layers in self._recordings.values()), None)
        layers = recording.Recording(functools.partial(self._decoder.run_blocks, embedded, batch, state), earlier)
        self._recordings[shape] = inputs, layers
        return layers.result


def _one_part(shape: BatchShape) -> tuple[AttentionPart]:
    return (AttentionPart(slice(0, shape.rows), slice(0, shape.tokens), slice(0, shape.rows + 1), shape.max_keys),)
