"""The private op that chooses each row's next token from its logits, with that row's own settings.

A row's randomness is one uniform number, and its token is where that number falls in the cumulative distribution. With
top-k or top-p that runs from the likeliest token down, and otherwise through the vocabulary in order.
"""

import torch
from torch import Tensor

from fusedops.checker import Checker
from fusedops.ops.registry import define
from fusedops.sizes import ceil_div

_MAX_VOCAB = 1 << 22
_PEAK_WEIGHT = 2.0**40  # Weights are integers out of this, so that their sums do not depend on the order of adding.


def sample_tokens(logits: Tensor, filters: Tensor, allowed: Tensor | None = None) -> Tensor:
    """Returns int32 `[R]`, with -1 for a row that has a NaN or whose largest logit is infinite.

    Args:
        logits: fp32 `[R, vocab]`.
        filters: fp32 `[R, 5]`: the temperature (0 is greedy), top_k (0 keeps all), top_p, min_p and the uniform number.
        allowed: int32 `[R, ceil(vocab / 32)]`. Token `t` may be chosen only if bit `t % 32` of word `t // 32` is set.
    """
    return _sample(logits, filters, allowed)


def _fake(logits: Tensor, filters: Tensor, allowed: Tensor | None) -> Tensor:
    check = Checker("sample_tokens")
    check.rank("logits", logits, 2, "[R, vocab]")
    check.dtype("logits", logits.dtype, [torch.float32])
    rows, vocab = logits.shape
    check.that(1 <= vocab <= _MAX_VOCAB, "vocab must be from 1 to ", _MAX_VOCAB, ", got ", vocab)
    check.tensor("filters", filters, [rows, 5], "the rows of logits", [torch.float32])
    check.tensor("allowed", allowed, [rows, ceil_div(vocab, 32)], "a bit for each logit", [torch.int32])
    return logits.new_empty(rows, dtype=torch.int32)


def sample_with_torch(logits: Tensor, filters: Tensor, allowed: Tensor | None) -> Tensor:
    """It reads the filters on the host, so as to sort only if some row needs that."""
    if allowed is not None:
        bits = allowed[:, :, None] >> torch.arange(32, dtype=torch.int32, device=logits.device) & 1
        logits = logits.masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)
    peaks, tokens = logits.max(1, keepdim=True)
    temperature, top_k, top_p, min_p, uniform = filters.split(1, 1)
    is_ranked = (temperature > 0) & ((top_k > 0) | (top_p < 1))
    is_in_order = (temperature > 0) & ~is_ranked

    def weights_of(values: Tensor) -> Tensor:
        return ((values - peaks) / temperature).exp_().nan_to_num_(0).mul_(_PEAK_WEIGHT).long()

    def drawn(ends: Tensor, total: Tensor) -> Tensor:
        return (ends <= torch.minimum((uniform * total).long(), total - 1)).sum(1, keepdim=True)

    if is_in_order.any():
        weights = weights_of(logits)
        ends = weights.mul_(weights >= min_p * _PEAK_WEIGHT).cumsum(1)
        tokens = torch.where(is_in_order, drawn(ends, ends[:, -1:]), tokens)
    if is_ranked.any():
        ordered, ids = logits.sort(descending=True, stable=True)
        weights = weights_of(ordered)
        ends = weights.cumsum(1)
        kept = torch.where(top_k > 0, top_k, logits.shape[1]).long().clamp_max(logits.shape[1])
        nucleus = (ends < top_p * ends.gather(1, kept - 1)).sum(1, keepdim=True) + 1
        kept = torch.where(top_p < 1, torch.minimum(kept, nucleus), kept)
        kept = torch.minimum(kept, (weights >= min_p * _PEAK_WEIGHT).sum(1, keepdim=True)).clamp_min(1)
        tokens = torch.where(is_ranked, ids.gather(1, drawn(ends, ends.gather(1, kept - 1))), tokens)
    return torch.where(peaks.isfinite(), tokens, -1)[:, 0].int()


_sample = define("sample_tokens(Tensor logits, Tensor filters, Tensor? allowed) -> Tensor", _fake, sample_with_torch)
