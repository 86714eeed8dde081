"""Runs steps of a decoder on one state, each by the fastest executor that can take it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops import native
from fusedops.models.decoder import Decoder
from fusedops.models.layers.batch import Step
from fusedops.models.layers.span import Span, in_chunks
from fusedops.models.layers.state import Capacity, State
from fusedops.models.runtime.executors import CpuReplay, CudaGraphs, Eager, Executor
from fusedops.models.runtime.graph_pieces import CudaGraphPieces
from fusedops.models.runtime.program import Outcome, Program
from fusedops.models.runtime.sampling import Sampled, Sampler
from fusedops.models.runtime.transfers import Download
from fusedops.ops.autocast import without_autocast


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
    def __init__(
        self, decoder: Decoder, state: State, capacity: Capacity, *, max_rows: int, max_keys: int,
        records_prefill: bool = False,
    ) -> None:  # fmt: skip
        """No step has more than `max_rows` sequences, and no sequence more than `max_keys` tokens.

        A capture costs a few eager steps, so `records_prefill` pays only for a state that will see many prompts.
        """
        self._program = program = Program(decoder, state, capacity)
        self._decoder, self._traits, self._eager = decoder, program.traits, Eager(program)
        self._replayers: list[Executor] = []
        if decoder.ranks.can_be_recorded(decoder.device) and not native.why_no_kernels(decoder.device.type):
            if not self._traits.is_gpu:
                self._replayers.append(CpuReplay(program, max_keys))
            else:
                self._replayers.append(CudaGraphs(program, max_rows, max_keys, with_prefill=records_prefill))
                self._replayers += [CudaGraphPieces(program)] if records_prefill else []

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
                outcome = self._run(step, None)
                assert isinstance(outcome, Tensor)
                logits[done : done + len(step.wanted)] = outcome[: len(step.wanted)]
            done += len(step.wanted)
        return logits

    def tokens(self, spans: Sequence[Span], sampler_of: Callable[[Span], Sampler]) -> list[int]:
        """Runs spans of any length, and waits for the token that each of their wanted logits chooses."""
        chunks = in_chunks(spans, self._decoder.chunk_tokens)
        started = [self.start(chunk, list(map(sampler_of, chunk))) for chunk in chunks]
        return [token for choices in started for token in choices.wait().tokens]

    @torch.inference_mode()
    def start(self, spans: Sequence[Span], samplers: Sequence[Sampler]) -> Choices:
        """Starts one step, with a sampler for each span."""
        step = Step(spans)
        if (count := len(step.wanted)) == 0:
            self._run(step, None)
            return Choices(Sampled(self._program.chosen), 0)
        sampled = self._run(step, samplers)
        assert isinstance(sampled, Sampled)
        if self.runs_ahead:
            self._program.chosen[1 : 1 + count] = sampled.tokens[:count]
        return Choices(sampled, count)

    @without_autocast
    def _run(self, step: Step, samplers: Sequence[Sampler] | None) -> Outcome:
        for executor in self._replayers:
            if (outcome := executor.run(step, samplers)) is not None:
                return outcome
        return self._eager.run(step, samplers)
