"""Picks the next token from logits."""

import math

import numpy as np
import torch
from torch import Tensor


class Sampler:
    """Greedy at temperature 0. Otherwise samples, from the `top_k` likeliest and of those the `top_p` nucleus."""

    def __init__(self, temperature: float, top_k: int | None, top_p: float | None, seed: int | None) -> None:
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be at least 0 and finite, got {temperature}")
        if top_k is not None and (not isinstance(top_k, (int, np.integer)) or top_k < 1):
            raise ValueError(f"top_k must be an integer of at least 1, got {top_k}")
        if top_p is not None and not 0 < top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {top_p}")
        if seed is not None and not 0 <= seed < 2**64:
            raise ValueError(f"seed must be from 0 to 2**64 - 1, got {seed}")
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._generator = None if seed is None else torch.Generator().manual_seed(seed)

    def __call__(self, logits: Tensor) -> list[int]:
        if logits.is_cpu:
            # NumPy's argmax is vectorised, and torch's is not. Both take a NaN for the largest.
            rows = logits.numpy()
            likeliest = rows.argmax(-1).tolist()
            peaks = [row[token] for row, token in zip(rows, likeliest, strict=True)]
        else:
            peaks, likeliest = (part.tolist() for part in logits.max(-1))
        if not all(map(math.isfinite, peaks)):
            raise ValueError("the logits hold NaN or infinity; in fp16 the model may have overflowed")
        return likeliest if self._temperature == 0 else [self._sample(row) for row in logits.cpu()]

    def _sample(self, logits: Tensor) -> int:
        ids = None
        if self._top_k is not None and self._top_k < len(logits):
            logits, ids = logits.topk(self._top_k)
        temperature = max(self._temperature, torch.finfo(torch.float32).tiny)
        probabilities = ((logits - logits.max()) / temperature).softmax(0)
        if self._top_p is not None and self._top_p < 1:
            probabilities, kept = _nucleus(probabilities, self._top_p)
            ids = kept if ids is None else ids[kept]
        # One uniform draw; torch.multinomial makes one for each token of the vocabulary.
        cumulative = probabilities.cumsum(0, dtype=torch.float64)
        draw = torch.rand((), dtype=torch.float64, generator=self._generator) * cumulative[-1]
        choice = int(torch.searchsorted(cumulative[:-1], draw, right=True))
        return choice if ids is None else int(ids[choice])


def _nucleus(probabilities: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    """The fewest likeliest tokens whose mass reaches `top_p`: their probabilities and indices."""
    # Tokens below this bound hold less than 1 - top_p between them, so they need not be sorted.
    candidates = (probabilities >= (1 - top_p) / (2 * len(probabilities))).nonzero()[:, 0]
    ordered, order = probabilities[candidates].sort(descending=True)
    count = 1 + int((ordered.cumsum(0) < top_p).sum())
    return ordered[:count], candidates[order[:count]]
