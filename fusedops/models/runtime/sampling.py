"""The end of a step, on the device: biases and penalties, the choice of each row's token, and log-probabilities."""

import hashlib
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fusedops.models.layers.batch import Step, padded
from fusedops.models.runtime.sampling_settings import MAX_LOGIT_BIASES, MAX_LOGPROBS, Settings
from fusedops.ops.sampling import sample_tokens
from fusedops.sizes import ceil_div

NOT_FINITE = "the logits hold NaN or infinity; in fp16 the model may have overflowed"

_FLOAT32 = np.finfo(np.float32)
_RECORD = np.dtype([("filters", "4f4"), ("penalties", "3f4"), ("seed", "u8"), ("prompt_length", "i4"), ("needs", "i4")])
_STEP, _UNUSED_BITS = np.uint64(0x9E3779B97F4A7C15), np.uint64(40)
_ROUNDS = (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB))
_NEEDS_UNIFORM, _NEEDS_HISTORY, _NEEDS_LOGPROBS, _SCORES, _NEEDS_BIASES, _NEEDS_MASK = 1, 2, 4, 8, 16, 32
_NO_PENALTIES = (1, 0, 0)


class Mask(Protocol):
    """Says which tokens a sequence may choose, in the bits that `sample_tokens` takes."""

    def fill(self, rows: np.ndarray, index: int, guesses: Sequence[int]) -> None:
        """Clears bits. The first row chooses token `index` of the answer, and each later one follows one more guess."""


class Sampler:
    """How one sequence chooses its tokens. It is made once, in the form in which every step copies it.

    Args:
        tokens: the sequence so far, which goes on growing. The penalties look at it.
        scores: within the prompt, report the log-probabilities of `tokens`, rather than those of the chosen ones.
        embeds: report the final state as well.
    """

    def __init__(
        self, settings: Settings, seed: int = 0, prompt_length: int = 0, tokens: Sequence[int] = (), *,
        logprobs: bool = False, scores: bool = False, embeds: bool = False, biases: Mapping[int, float] | None = None,
        mask: Mask | None = None,
    ) -> None:  # fmt: skip
        self.tokens, self.embeds, self.mask = tokens, embeds, mask
        self.biased_tokens, self.biases = list(biases or ()), list(biases.values()) if biases else []
        temperature = settings.temperature and min(max(settings.temperature, float(_FLOAT32.tiny)), float(_FLOAT32.max))
        needs = (
            _NEEDS_UNIFORM * (temperature > 0) | _NEEDS_HISTORY * settings.penalises
            | _NEEDS_LOGPROBS * (logprobs or scores) | _SCORES * scores
            | _NEEDS_BIASES * bool(biases) | _NEEDS_MASK * (mask is not None)
        )  # fmt: skip
        filters = temperature, min(settings.top_k, 1 << 24), settings.top_p, settings.min_p
        penalties = settings.repetition_penalty, settings.presence_penalty, settings.frequency_penalty
        self.record = struct.pack("=7fQ2i", *filters, *penalties, _scrambled(seed), prompt_length, needs)


def _scrambled(seed: int) -> int:
    """Otherwise seeds that differ by a multiple of SplitMix64's step would share their numbers."""
    return int.from_bytes(hashlib.blake2b(seed.to_bytes(8, "little"), digest_size=8).digest(), "little")


def uniforms(seeds: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """The numbers that decide those tokens of the answers, by SplitMix64. Each depends only on its seed and its index,
    so neither preemption nor a rejected guess nor an interrupt changes an answer."""
    bits = seeds + indices.astype(np.uint64) * _STEP
    for shift, factor in _ROUNDS:
        bits = (bits ^ bits >> shift) * factor
    return (bits >> _UNUSED_BITS) * 2.0**-24


class Plan(NamedTuple):
    """The work that a step's samplers need between them. A graph is recorded for each plan."""

    history: int  # The width of the histories, or 0 if no row has a penalty.
    logprobs: bool
    biases: bool = False
    masks: bool = False
    embeds: bool = False


def sampler_arrays(
    step: Step, samplers: Sequence[Sampler], rows: int, max_keys: int, vocab: int
) -> tuple[Plan, dict[str, np.ndarray]]:
    """The tensors that `sample` takes, by name, on the host. There is a sampler for each span, and a row for each of
    the step's wanted logits. Rows past those are greedy."""
    owners, positions = step.rows[step.wanted], step.positions[step.wanted]
    records = np.frombuffer(b"".join([sampler.record for sampler in samplers]), _RECORD).take(owners)
    needs, count = int(np.bitwise_or.reduce(records["needs"])), len(owners)
    history_width = max_keys if needs & _NEEDS_HISTORY else 0
    plan = Plan(history_width, bool(needs & _NEEDS_LOGPROBS), bool(needs & _NEEDS_BIASES), bool(needs & _NEEDS_MASK))

    filters = np.zeros((rows, 5), np.float32)
    arrays: dict[str, np.ndarray] = {"filters": filters}
    if needs & _NEEDS_UNIFORM:
        filters[:count, :4] = records["filters"]
        filters[:, 1] *= filters[:, 1] < vocab
        filters[:count, 4] = uniforms(records["seed"], positions + 1 - records["prompt_length"])
    if plan.history:
        history = arrays["history"] = np.full((rows, plan.history), -1, np.int32)
        for row in np.flatnonzero(records["needs"] & _NEEDS_HISTORY).tolist():
            span, end = step.spans[owners[row]], positions[row] + 1
            history[row, : span.start] = samplers[owners[row]].tokens[: span.start]
            history[row, span.start : end] = span.tokens[: end - span.start]
        arrays["prompt_lengths"] = padded(records["prompt_length"], rows)
        arrays["penalties"] = np.full((rows, 3), _NO_PENALTIES, np.float32)
        arrays["penalties"][:count] = records["penalties"]
    if plan.logprobs:
        scored = arrays["scored_tokens"] = np.full(rows, -1, np.int32)
        for row in np.flatnonzero((records["needs"] & _SCORES) * (positions + 1 < records["prompt_length"])).tolist():
            scored[row] = samplers[owners[row]].tokens[positions[row] + 1]
    if plan.biases:
        ids = arrays["biased_tokens"] = np.zeros((rows, MAX_LOGIT_BIASES), np.int32)
        biases = arrays["biases"] = np.zeros((rows, MAX_LOGIT_BIASES), np.float32)
        for row in np.flatnonzero(records["needs"] & _NEEDS_BIASES).tolist():
            own = samplers[owners[row]]
            ids[row, : len(own.biases)], biases[row, : len(own.biases)] = own.biased_tokens, own.biases
    if plan.masks:
        arrays["allowed"] = _allowed_tokens(step, samplers, records["prompt_length"].tolist(), rows, vocab)
    return plan, arrays


def _allowed_tokens(
    step: Step, samplers: Sequence[Sampler], prompt_lengths: list[int], rows: int, vocab: int
) -> np.ndarray:
    """Only a span's last rows choose tokens of the answer. Any before them score the prompt."""
    allowed, end = np.full((rows, ceil_div(vocab, 32)), -1, np.int32), 0
    for span, sampler in zip(step.spans, samplers, strict=True):
        end += span.logits
        if sampler.mask is not None and span.logits and (index := span.end - prompt_lengths[end - 1]) >= 0:
            guesses = span.tokens[len(span.tokens) - span.guesses :]
            sampler.mask.fill(allowed[end - 1 - span.guesses : end], index - span.guesses, guesses)
    return allowed


class Sampled(NamedTuple):
    tokens: Tensor  # int32 [R], and -1 where a row's logits are not finite.
    # With log-probabilities, each [R, 1 + n]: the chosen or the scored token, and then the likeliest.
    reported_ids: Tensor | None = None
    logprobs: Tensor | None = None
    states: Tensor | None = None  # [R, hidden], after the final norm.


def sample(
    logits: Tensor, inputs: Mapping[str, Tensor], plan: Plan, last_tokens: Tensor, last_positions: Tensor,
    agree: Callable[[Tensor], Tensor],
) -> Sampled:  # fmt: skip
    """`last_tokens` are those that gave the logits. `agree` makes all ranks take the same choice."""
    adjusted = logits.scatter_add(1, inputs["biased_tokens"].long(), inputs["biases"]) if plan.biases else logits
    adjusted = _penalised(adjusted, inputs, last_tokens, last_positions) if plan.history else adjusted
    tokens = agree(sample_tokens(adjusted, inputs["filters"], inputs.get("allowed")))
    if not plan.logprobs:
        return Sampled(tokens)
    scored = inputs["scored_tokens"]
    own = torch.where(scored < 0, tokens, scored).clamp_min(0)
    ids = torch.cat([own[:, None].long(), logits.topk(min(MAX_LOGPROBS, logits.shape[1])).indices], 1)
    return Sampled(tokens, ids, logits.log_softmax(1).gather(1, ids))


def _penalised(logits: Tensor, inputs: Mapping[str, Tensor], last_tokens: Tensor, last_positions: Tensor) -> Tensor:
    """The last token, which the host may not know yet, fills the gaps in a history.

    A repeated index is harmless, since each writes the same value."""
    history, prompt_lengths, last = inputs["history"], inputs["prompt_lengths"][:, None], last_tokens[:, None]
    repetition, presence, frequency = inputs["penalties"].split(1, 1)
    seen = torch.where(history < 0, last, history).long()
    values = logits.gather(1, seen)
    logits = logits.scatter(1, seen, torch.where(values < 0, values * repetition, values / repetition))
    # The presence penalty spares the prompt. If the last token is the prompt's, nothing has been generated yet.
    positions = torch.arange(seen.shape[1], device=seen.device)
    generated = torch.where(positions < prompt_lengths, last, seen)
    presence = presence * (last_positions[:, None] >= prompt_lengths)
    logits.scatter_(1, generated, logits.gather(1, generated) - presence)
    is_generated = (positions >= prompt_lengths) & (positions <= last_positions[:, None])
    return logits.scatter_add_(1, seen, -frequency * is_generated)
