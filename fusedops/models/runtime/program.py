"""What a step computes, from the host's arrays to the chosen tokens. The executors decide how that is launched."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedops.models.decoder import Decoder
from fusedops.models.devices import traits_of
from fusedops.models.layers.batch import AttentionPart, Batch, BatchShape, Step
from fusedops.models.layers.state import Capacity, State
from fusedops.models.runtime import sampling
from fusedops.models.runtime.sampling import Plan, Sampled, Sampler
from fusedops.sizes import ceil_div

# A step's logits, or with samplers what those chose. Either may be padded, and lasts only until the next step.
Outcome = Tensor | Sampled


class Job(NamedTuple):
    """One step, ready for the device."""

    arrays: dict[str, np.ndarray]  # The tensors of its Batch and of its samplers, by name, on the host.
    shape: BatchShape
    parts: tuple[AttentionPart, ...]
    plan: Plan | None  # Without one, the outcome is the logits.


class Program:
    """A decoder, bound to the state that its steps read and write."""

    def __init__(self, decoder: Decoder, state: State, capacity: Capacity) -> None:
        self.decoder, self.state, self.traits = decoder, state, traits_of(decoder.device)
        self.capacity = capacity
        # A 0, and then the tokens that the last step chose, which a GPU's next step can take without the host.
        self.chosen = torch.zeros(1 + decoder.chunk_tokens, dtype=torch.int32, device=decoder.device)

    def job(
        self, step: Step, samplers: Sequence[Sampler] | None, shape: BatchShape,
        parts: tuple[AttentionPart, ...] | None = None,
    ) -> Job:  # fmt: skip
        """Pads the step to `shape`. By default all its rows attend in one call."""
        parts = parts or shape.one_part()
        arrays = step.arrays(shape, parts, self.capacity, self.decoder.attention_heads)
        if self.traits.is_gpu:
            given = arrays["tokens"]
            arrays["tokens"] = np.maximum(given, 0)
            arrays["chosen_rows"] = arrays["tokens"] - given
        if samplers is None:
            return Job(arrays, shape, parts, None)
        rows = shape.tokens if shape.wanted is None else shape.wanted
        plan, sampler_arrays = sampling.sampler_arrays(step, samplers, rows, shape.max_keys, self.decoder.vocab)
        return Job(arrays | sampler_arrays, shape, parts, plan._replace(embeds=embeds(samplers)))

    def empty_job(self, rows: int, max_keys: int) -> Job:
        """A GPU's decode step that is all padding, and so changes no state."""
        groups = len(self.capacity.groups.windows)
        zeros, nowhere = np.zeros(rows, np.int32), np.full(rows, -1, np.int32)
        arrays = dict.fromkeys(("tokens", "positions", "seq_lens", "chosen_rows"), zeros) | {
            "slots": np.tile(nowhere, (groups, 1)),
            "block_table": np.zeros((groups, rows, ceil_div(max_keys, self.capacity.page_size)), np.int32),
            "arrivals": np.zeros(rows * self.decoder.attention_heads, np.int32),
            "filters": np.zeros((rows, 5), np.float32),
        }
        if self.decoder.is_recurrent:
            arrays |= {"state_reads": nowhere, "state_writes": nowhere}
        shape = BatchShape(rows, rows, max_keys, decodes=True)
        return Job(arrays, shape, shape.one_part(), Plan(history=0, logprobs=False))

    def batch(self, job: Job, inputs: Mapping[str, Tensor]) -> Batch:
        """`inputs` are the job's arrays on the device."""
        fields: dict[str, Any] = {name: inputs[name] for name in Batch._fields if name in inputs}
        if self.traits.is_gpu:  # A row whose logits were not finite chose -1, and its request is about to end.
            fields["tokens"] = (inputs["tokens"] + self.chosen.index_select(0, inputs["chosen_rows"])).clamp_min_(0)
        return Batch(**fields, max_keys=job.shape.max_keys, parts=job.parts, groups=self.capacity.groups)

    def run(
        self, job: Job, inputs: Mapping[str, Tensor], final_states: Callable[[Batch], Tensor] | None = None
    ) -> Outcome:
        """The whole step. `final_states` takes the place of the decoder's own way from a batch to the head's input."""
        decoder, batch = self.decoder, self.batch(job, inputs)
        states = final_states(batch) if final_states else decoder.final_states(decoder.embed(batch), batch, self.state)
        return self.outcome(job, inputs, batch, decoder.head(states), states)

    def outcome(
        self, job: Job, inputs: Mapping[str, Tensor], batch: Batch, logits: Tensor, states: Tensor | None = None
    ) -> Outcome:
        if job.plan is None:
            return logits
        last = batch.tokens, batch.positions
        if job.plan.history and batch.wanted is not None:
            last = batch.tokens[batch.wanted], batch.positions[batch.wanted]
        sampled = sampling.sample(logits, inputs, job.plan, *last, self.decoder.ranks.agree_on)
        return sampled._replace(states=states) if job.plan.embeds else sampled


def embeds(samplers: Sequence[Sampler] | None) -> bool:
    return any(sampler.embeds for sampler in samplers or ())
