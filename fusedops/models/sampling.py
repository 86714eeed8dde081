"""Chooses each row's next token on the device, with that row's own settings.

A row's randomness is one uniform number, which the host draws. The token is where that number falls in the cumulative
distribution, so it depends on nothing but the row's own logits.
"""

import hashlib
import numbers
import struct
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from fusedops import native
from fusedops.checker import ceil_div
from fusedops.models.devices import traits_of

MAX_LOGPROBS = 20
NOT_FINITE = "the logits hold NaN or infinity; in fp16 the model may have overflowed"

_FEW_CANDIDATES = 64  # For a top_k up to this, topk is many times cheaper than a full sort.
_BLOCK = 512
_ONE = 2.0**40  # Weights are integers out of this, so that their sums do not depend on the order of adding.


class Settings(NamedTuple):
    """The filters apply in the order of these fields, after the penalties, as in transformers."""

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps all tokens.
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0

    @property
    def penalises(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0


# For each setting that a caller can give: its type, its range, and those two in words.
_RULES: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "temperature": (float, lambda x: 0 <= x <= sys.float_info.max, "at least 0 and finite"),
    "top_k": (int, lambda x: x >= 1, "an integer of at least 1"),
    "top_p": (float, lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "min_p": (float, lambda x: 0 <= x <= 1, "from 0 to 1"),
    "repetition_penalty": (float, lambda x: 1e-6 <= x <= 1e6, "from 1e-6 to 1e6"),
    "presence_penalty": (float, lambda x: abs(x) <= 1e6, "from -1e6 to 1e6"),
    "max_tokens": (int, lambda x: x >= 0, "an integer of at least 0"),
    "max_new_tokens": (int, lambda x: x >= 0, "an integer of at least 0"),
    "seed": (int, lambda x: 0 <= x < 2**64, "an integer from 0 to 2**64 - 1"),
    "logprobs": (int, lambda x: 0 <= x <= MAX_LOGPROBS, f"an integer from 0 to {MAX_LOGPROBS}"),
}


def checked_setting(name: str, value: Any) -> Any:
    """Returns the value as Python's own int or float. None stands for a setting that was not given."""
    kind, is_in_range, expected = _RULES[name]
    if value is None:
        return None
    number = as_integer(value) if kind is int else value if isinstance(value, numbers.Real) else None
    if number is None or isinstance(value, bool) or not is_in_range(number):
        raise ValueError(f"{name} must be {expected}, got {value!r:.80}")
    return kind(number)


def as_integer(value: Any) -> int | None:
    """NumPy's integers would overflow in sums. A table with gaps writes its integers as floats, such as 2.0."""
    if isinstance(value, numbers.Integral):
        return int(value)
    is_exact = isinstance(value, float | np.floating) and float(value).is_integer() and abs(float(value)) <= 2**53
    return int(value) if is_exact else None


def settled(defaults: Settings, **given: Any) -> Settings:
    """Puts the checked settings that are not None over the defaults. Asking for a filter is asking to sample."""
    given = {name: value for name, value in given.items() if value is not None}
    filters = given.get("top_k", 0) > 0 or given.get("top_p", 1) < 1 or given.get("min_p", 0) > 0
    if filters:
        given.setdefault("temperature", defaults.temperature or 1.0)
    settings = defaults._replace(**given)
    return settings._replace(top_k=max(settings.top_k, 0))


def fresh_seed() -> int:
    """From torch's global generator, so that `torch.manual_seed` makes a program repeatable."""
    return int(torch.randint(2**63 - 1, (), device="cpu"))


def uniform_for(seed: int, index: int, row: int = 0) -> float:
    """The number that decides token `index` of an answer. It depends on nothing else, so neither preemption nor a
    rejected guess nor an interrupt changes the answer."""
    digest = hashlib.blake2b(struct.pack("<3Q", seed, index, row), digest_size=8).digest()
    return int.from_bytes(digest, "little") / 2**64


class Draw(NamedTuple):
    """What to do with one row of logits."""

    settings: Settings = Settings()
    uniform: float = 0.0
    # For the penalties: the sequence so far, which may leave out the token that gave these logits.
    history: Sequence[int] = ()
    prompt_length: int = 0
    logprobs: bool = False
    scored_token: int = -1  # Report this token's log-probability, rather than the chosen one's.


class Plan(NamedTuple):
    """The work that a step's draws need between them. A graph is recorded for each plan."""

    in_vocabulary_order: bool  # Some row samples without top_k or top_p.
    candidates: int  # The likeliest tokens that must be sorted.
    history: int  # The width of the histories, or 0 if no row has a penalty.
    logprobs: bool


def plan_for(draws: Sequence[Draw], vocab: int, max_keys: int) -> Plan:
    distinct = {draw.settings for draw in draws}
    sampled = [settings for settings in distinct if settings.temperature > 0]
    sorting = [settings for settings in sampled if 0 < settings.top_k < vocab or settings.top_p < 1]
    needs = [settings.top_k or vocab for settings in sorting]
    candidates = 0 if not needs else min(_FEW_CANDIDATES, vocab) if max(needs) <= _FEW_CANDIDATES else vocab
    history = max_keys if any(settings.penalises for settings in distinct) else 0
    return Plan(len(needs) < len(sampled), candidates, history, any(draw.logprobs for draw in draws))


def draw_arrays(draws: Sequence[Draw], rows: int, plan: Plan, vocab: int) -> dict[str, np.ndarray]:
    """The tensors that `sample` takes, by name, on the host. Rows past the draws are greedy."""
    draws = [*draws, *[Draw()] * (rows - len(draws))]
    limits = np.finfo(np.float32)

    def filters(settings: Settings, uniform: float) -> tuple[float, ...]:
        temperature = settings.temperature and min(max(settings.temperature, float(limits.tiny)), float(limits.max))
        top_k = settings.top_k if settings.top_k < vocab else 0
        return temperature, top_k, settings.top_p, settings.min_p, min(uniform, 1 - 2**-24)

    arrays = {"filters": np.array([filters(draw.settings, draw.uniform) for draw in draws], np.float32)}
    if plan.history:
        history = arrays["history"] = np.full((rows, plan.history), -1, np.int32)
        for row, draw in enumerate(draws):
            history[row, : len(draw.history)] = draw.history
        arrays["prompt_lengths"] = np.array([draw.prompt_length for draw in draws], np.int32)
        arrays["penalties"] = np.array([draw.settings[-2:] for draw in draws], np.float32)
    if plan.logprobs:
        arrays["scored_tokens"] = np.array([draw.scored_token for draw in draws], np.int32)
    return arrays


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
    if logits.is_cpu and not traits_of(logits.device).is_gpu and native.why_no_kernels("cpu") is None:
        tokens = agree(torch.ops.fusedops_runtime.sample(adjusted, inputs["filters"]))
    else:
        tokens = agree(choose_with_torch(adjusted, inputs["filters"], plan))
    if not plan.logprobs:
        return Sampled(tokens)
    scored = inputs["scored_tokens"]
    own = torch.where(scored < 0, tokens, scored).clamp_min(0)
    ids = torch.cat([own[:, None].long(), logits.topk(min(MAX_LOGPROBS, logits.shape[1])).indices], 1)
    return Sampled(tokens, ids, logits.log_softmax(1).gather(1, ids))


def _penalised(logits: Tensor, inputs: Mapping[str, Tensor], last_tokens: Tensor, last_positions: Tensor) -> Tensor:
    """The last token fills the gaps in a history. A repeated index is harmless, since each writes the same value."""
    history, prompt_lengths, last = inputs["history"], inputs["prompt_lengths"][:, None], last_tokens[:, None]
    repetition, presence = inputs["penalties"].split(1, 1)
    seen = torch.where(history < 0, last, history).long()
    values = logits.gather(1, seen)
    logits = logits.scatter(1, seen, torch.where(values < 0, values * repetition, values / repetition))
    # The presence penalty spares the prompt. If the last token is the prompt's, nothing has been generated yet.
    generated = torch.where(torch.arange(seen.shape[1], device=seen.device) < prompt_lengths, last, seen)
    presence = presence * (last_positions[:, None] >= prompt_lengths)
    return logits.scatter_(1, generated, logits.gather(1, generated) - presence)


def choose_with_torch(logits: Tensor, filters: Tensor, plan: Plan) -> Tensor:
    """What csrc/cpu/sampling.h does, in ops whose shapes follow from the plan alone."""
    peaks, tokens = logits.max(1, keepdim=True)
    temperature, top_k, top_p, min_p, uniform = filters.split(1, 1)

    def weights_of(values: Tensor) -> Tensor:
        return ((values - peaks) / temperature).exp_().nan_to_num_(0).mul_(_ONE).long()

    def target_in(total: Tensor) -> Tensor:
        return torch.minimum((uniform * total).long(), total - 1)

    if plan.in_vocabulary_order:
        # One running sum over the whole vocabulary is slow on a GPU, so this finds a block and then a token in it.
        weights = pad(weights_of(logits), (0, -logits.shape[1] % _BLOCK))
        blocks = weights.mul_(weights >= min_p * _ONE).view(len(logits), ceil_div(logits.shape[1], _BLOCK), _BLOCK)
        sums = blocks.sum(2)
        ends = sums.cumsum(1)
        target = target_in(ends[:, -1:])
        block = (ends <= target).sum(1, keepdim=True)
        within = blocks.gather(1, block[:, :, None].expand(-1, 1, _BLOCK))[:, 0].cumsum(1)
        place = (within <= target - (ends - sums).gather(1, block)).sum(1, keepdim=True)
        tokens = torch.where(temperature > 0, block * _BLOCK + place, tokens)
    if plan.candidates:
        whole = plan.candidates == logits.shape[1]
        ordered, ids = logits.sort(descending=True, stable=True) if whole else logits.topk(plan.candidates)
        weights = weights_of(ordered)
        ends = weights.cumsum(1)
        kept = torch.where(top_k > 0, top_k, plan.candidates).long().clamp_max(plan.candidates)
        nucleus = (ends < top_p * ends.gather(1, kept - 1)).sum(1, keepdim=True) + 1
        kept = torch.where(top_p < 1, torch.minimum(kept, nucleus), kept)
        kept = torch.minimum(kept, (weights >= min_p * _ONE).sum(1, keepdim=True)).clamp_min(1)
        place = (ends <= target_in(ends.gather(1, kept - 1))).sum(1, keepdim=True)
        tokens = torch.where((temperature > 0) & ((top_k > 0) | (top_p < 1)), ids.gather(1, place), tokens)
    return torch.where(peaks.isfinite(), tokens, -1)[:, 0].int()
