"""Keeps apart the samples that a trainer packs end to end in one row."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad


def sample_bounds(options: dict[str, Any], rows: int, tokens: int) -> Tensor | None:
    """Where each of several samples that lie end to end begins, and then where the last ends."""
    bounds = options.get("cu_seq_lens_q")
    if bounds is None and (samples := options.get("seq_idx")) is not None and rows == 1:
        bounds = pad(samples[0].unique_consecutive(return_counts=True)[1].cumsum(0), (1, 0))
    if bounds is None or len(bounds) <= rows + 1:
        return None
    if rows > 1 or bounds[-1] != tokens:
        raise ValueError(f"packed samples must fill one row, but {rows} rows of {tokens} tokens have bounds {bounds}")
    return bounds


def sample_of_each_token(bounds: Tensor) -> Tensor:
    return torch.repeat_interleave(bounds.diff().long())


def within_samples(mask: Tensor | None, bounds: Tensor, is_causal: bool) -> Tensor:
    samples = sample_of_each_token(bounds)
    allowed = (samples[:, None] == samples)[None, None]
    if mask is None:
        return allowed.tril() if is_causal else allowed
    return mask & allowed if mask.dtype == torch.bool else mask.masked_fill(~allowed, torch.finfo(mask.dtype).min)
