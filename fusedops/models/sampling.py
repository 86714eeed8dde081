"""The end of a step, on the device: penalties, the choice of each row's token, and log-probabilities."""

import hashlib
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedops.models.batch import Step, padded
from fusedops.models.sampling_settings import MAX_LOGPROBS, Settings
from fusedops.ops.sampling import sample_tokens

NOT_FINITE = "the logits hold NaN or infinity; in fp16 the model may have overflowed"

_FLOAT32 = np.finfo(np.float32)
_RECORD = np.dtype([("filters", "4f4"), ("penalties", "2f4"), ("seed", "u8"), ("prompt_length", "i4"), ("needs", "i4")])
_STEP, _UNUSED_BITS = np.uint64(0x9E3779B97F4A7C15), np.uint64(40)
_ROUNDS = (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB))
_NEEDS_UNIFORM, _NEEDS_HISTORY, _NEEDS_LOGPROBS, _SCORES = 1, 2, 4, 8


class Sampler:
    """How one sequence chooses its tokens. It is made once, in the form in which every step copies it.

    Args:
        tokens: the sequence so far, which goes on growing. The penalties look at it.
        scores: report the log-probabilities of `tokens`, rather than those of the chosen ones.
    """

    def __init__(
        self, settings: Settings, seed: int = 0, prompt_length: int = 0, tokens: Sequence[int] = (), *,
        logprobs: bool = False, scores: bool = False,
    ) -> None:  # fmt: skip
        self.tokens = tokens
        temperature = settings.temperature and min(max(settings.temperature, float(_FLOAT32.tiny)), float(_FLOAT32.max))
        needs = (
            _NEEDS_UNIFORM * (temperature > 0) | _NEEDS_HISTORY * settings.penalises
            | _NEEDS_LOGPROBS * (logprobs or scores) | _SCORES * scores
        )  # fmt: skip
        filters = temperature, min(settings.top_k, 1 << 24), settings.top_p, settings.min_p
        penalties = settings.repetition_penalty, settings.presence_penalty
        self.record = struct.pack("=6fQ2i", *filters, *penalties, _scrambled(seed), prompt_length, needs)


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


def sampler_arrays(
    step: Step, samplers: Sequence[Sampler], rows: int, max_keys: int, vocab: int
) -> tuple[Plan, dict[str, np.ndarray]]:
    """The tensors that `sample` takes, by name, on the host. There is a sampler for each span, and a row for each of
    the step's wanted logits. Rows past those are greedy."""
    owners, positions = step.rows[step.wanted], step.positions[step.wanted]
    records = np.frombuffer(b"".join([sampler.record for sampler in samplers]), _RECORD).take(owners)
    needs, count = int(np.bitwise_or.reduce(records["needs"])), len(owners)
    plan = Plan(max_keys if needs & _NEEDS_HISTORY else 0, bool(needs & _NEEDS_LOGPROBS))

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
        arrays["penalties"] = np.concatenate([records["penalties"], np.full((rows - count, 2), (1, 0), np.float32)])
    if plan.logprobs:
        scored = arrays["scored_tokens"] = np.full(rows, -1, np.int32)
        for row in np.flatnonzero(records["needs"] & _SCORES).tolist():
            scored[row] = samplers[owners[row]].tokens[positions[row] + 1]
    return plan, arrays


class Sampled(NamedTuple):
    tokens: Tensor  # int32 [R], and -1 where a row's logits are not finite.
    # With log-probabilities, each [R, 1 + n]: the chosen or the scored token, and then the likeliest.
    reported_ids: Tensor | None = None
    logprobs: Tensor | None = None


def sample(
    logits: Tensor, inputs: Mapping[str, Tensor], plan: Plan, last_tokens: Tensor, last_positions: Tensor,
    agree: Callable[[Tensor], Tensor],
) -> Sampled:  # fmt: skip
    """`last_tokens` are those that gave the logits. `agree` makes all ranks take the same choice."""
    adjusted = _penalised(logits, inputs, last_tokens, last_positions) if plan.history else logits
    tokens = agree(sample_tokens(adjusted, inputs["filters"]))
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
    repetition, presence = inputs["penalties"].split(1, 1)
    seen = torch.where(history < 0, last, history).long()
    values = logits.gather(1, seen)
    logits = logits.scatter(1, seen, torch.where(values < 0, values * repetition, values / repetition))
    # The presence penalty spares the prompt. If the last token is the prompt's, nothing has been generated yet.
    generated = torch.where(torch.arange(seen.shape[1], device=seen.device) < prompt_lengths, last, seen)
    presence = presence * (last_positions[:, None] >= prompt_lengths)
    return logits.scatter_(1, generated, logits.gather(1, generated) - presence)
