"""Rounds a weight so that its outputs, rather than its entries, stay close, as GPTQ does (Frantar et al., 2022)."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from fusedops.weights.formats import FORMATS, Format, WeightFormat, WeightRows

_DAMPING = 0.01
_WELL_SAMPLED = 8  # Tokens for each input. With fewer, the statistics are damped more.
_REFIT_SHARE = 0.5  # The whole of the least-squares correction would fit the sample's noise.
_LARGEST_NORM = 3  # Times the median. Otherwise the few tokens with huge activations would be all that is fitted.
_BLOCK = 64  # Inputs whose errors are pushed onto the later ones together.
_SEARCHED_WEIGHTS = 1 << 18  # At a time, so that the search for scales stays in the cache.
# The search tries so many more steps across a group's range than the codes have. Above 0, that clips its ends.
_EXTRA_STEPS = (-1.0, -0.5, 0.0, 0.5, 1.0, 1.7, 2.5, 3.5)


class Statistics:
    """Of a projection's inputs in the rounded model, and of how those in the float model differ from them."""

    def __init__(self, inputs: int, device: torch.device) -> None:
        self.tokens, self._gram = 0, torch.zeros(inputs, inputs, device=device)
        self._drift: Tensor | None = None

    def add(self, x: Tensor, exact: Tensor | None = None) -> None:
        x = x.float()
        norms = x.norm(dim=1, keepdim=True)
        shrink = (_LARGEST_NORM * norms.median() / norms).nan_to_num_(1).clamp_max_(1)
        shrunk = x * shrink
        self.tokens += len(x)
        self._gram.addmm_(shrunk.T, shrunk)
        if exact is not None:
            self._drift = torch.zeros_like(self._gram) if self._drift is None else self._drift
            self._drift.addmm_(shrunk.T, (exact - x) * shrink)

    def rounded(self, weight: Tensor, weight_format: WeightFormat, group: int) -> WeightRows:
        """The weight is first refitted, so that from the rounded model's inputs it gives the float model's outputs."""
        if not self._gram.isfinite().all():
            raise ValueError("the model's activations hold NaN or infinity; in fp16 it may have overflowed")
        gram = self._gram / self._gram.diag().mean().clamp_min(1e-30)
        gram.diagonal().add_(_DAMPING * max(1, _WELL_SAMPLED * len(gram) / self.tokens))
        if self._drift is not None:
            drift = self._drift / self._gram.diag().mean().clamp_min(1e-30)
            weight = weight + _REFIT_SHARE * torch.linalg.solve(gram, drift @ weight.T).T
        row, padding = FORMATS[weight_format], (0, -len(gram) % group)
        groups, importance = (pad(each, padding).unflatten(-1, (-1, group)) for each in (weight, gram.diag()))
        grids = [_best_grid(part, importance, row) for part in groups.split(max(_SEARCHED_WEIGHTS // len(gram), 1))]
        scales, zeros = (torch.cat(parts)[..., 0] for parts in zip(*grids, strict=True))
        codes = _with_feedback(weight, gram, scales, zeros, group, (1 << row.bits) - 1)
        zero_points = zeros.to(torch.uint8) if row.has_zero_points else None
        return WeightRows(
            weight_format, (codes + row.lowest_value).to(row.dtype), scales.bfloat16(), group, zero_points
        )


def _grids(groups: Tensor, row: Format) -> Iterator[tuple[Tensor, Tensor]]:
    """Candidates for each group's scale, which bf16 holds, and for its code that stands for zero."""
    low, high = groups.amin(-1, keepdim=True).clamp_max(0), groups.amax(-1, keepdim=True).clamp_min(0)
    highest = (1 << row.bits) - 1

    def held(scales: Tensor) -> Tensor:
        return scales.bfloat16().float().masked_fill(scales.abs() < 1e-30, 1)

    for extra in _EXTRA_STEPS:
        if row.has_zero_points:
            scales = held((high - low) / (highest + extra))
            middle = highest / 2 - (high + low) / 2 / scales
            yield from ((scales, zero.clamp(0, highest)) for zero in (middle.floor(), middle.ceil()))
        else:  # The largest weight goes to the negative side, which has one more code.
            scales = held(torch.where(high > -low, high, low) / (row.lowest_value + 0.5 - extra / 2))
            yield scales, torch.full_like(scales, -row.lowest_value)


def _best_grid(groups: Tensor, importance: Tensor, row: Format) -> tuple[Tensor, Tensor]:
    least = torch.full_like(groups[..., :1], torch.inf)
    best_scales, best_zeros = torch.ones_like(least), torch.zeros_like(least)
    for scales, zeros in _grids(groups, row):
        values = (groups / scales).round_().add_(zeros).clamp_(0, (1 << row.bits) - 1).sub_(zeros).mul_(scales)
        error = values.sub_(groups).square_().mul_(importance).sum(-1, keepdim=True)
        best_scales, best_zeros = (
            torch.where(error < least, scales, best_scales),
            torch.where(error < least, zeros, best_zeros),
        )
        least = torch.minimum(error, least)
    return best_scales, best_zeros


def _with_feedback(weight: Tensor, gram: Tensor, scales: Tensor, zeros: Tensor, group: int, highest: int) -> Tensor:
    """Returns the codes, from 0. The busiest input is rounded first, and each one's error moves onto the rest."""
    order = gram.diag().argsort(descending=True)
    remaining, scales, zeros = weight.T[order], scales.T.contiguous(), zeros.T.contiguous()
    upper = torch.linalg.cholesky(
        torch.cholesky_inverse(torch.linalg.cholesky(gram[order][:, order].double())), upper=True
    )
    shares, codes, inputs = (upper / upper.diag()[:, None]).float(), torch.empty_like(remaining), order.tolist()
    for first in range(0, len(inputs), _BLOCK):
        last = min(first + _BLOCK, len(inputs))
        for i in range(first, last):
            scale, zero = scales[inputs[i] // group], zeros[inputs[i] // group]
            codes[inputs[i]] = code = torch.addcdiv(zero, remaining[i], scale).round_().clamp_(0, highest)
            error = remaining[i].addcmul_(zero - code, scale)
            remaining[i + 1 : last].addr_(shares[i, i + 1 : last], error, alpha=-1)
        remaining[last:].addmm_(shares[first:last, last:].T, remaining[first:last], alpha=-1)
    return codes.T
