"""Finds the window, the padding and the samples behind one of transformers' dense masks.

A GPU's flash kernel takes those and skips what they hide, where SDPA would read the whole mask.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fusedops.integrations.patching.layers.packed_samples import Samples
from fusedops.ops.flash_attention import flash_attention


class Structure(NamedTuple):
    """That of causal attention, as `flash_attention` takes it. With `cu_seqlens`, the rows count as one."""

    window: int | None
    mask: Tensor | None
    cu_seqlens: Tensor | None
    max_seqlen: int | None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """Takes `[B, H, S, D]`, and gives `[B, S, H, D]`."""
        shape = q.transpose(1, 2).shape
        if self.cu_seqlens is not None:
            q, k, v = (each.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2) for each in (q, k, v))
        out = flash_attention(q, k, v, causal=True, **self._asdict(), **options)
        return out.transpose(1, 2).reshape(shape).contiguous()


# Finding one waits for the device, and all the layers of a forward pass share a few masks.
_known = WeakIdKeyDictionary()


def structure_of(mask: Tensor | None, samples: Samples | None, window: int | None) -> Structure | None:
    """Takes a square mask or samples, or both. Gives None unless the structure means exactly what they do."""
    # Samples are made anew for each forward pass, but a caller may write to its own mask between two of them.
    owner = mask if samples is None else samples.is_first
    known = _known.setdefault(owner, WeakIdKeyDictionary()).setdefault(owner if mask is None else mask, {})
    key = window, None if mask is None or mask.is_inference() else mask._version
    if key not in known:
        known[key] = _find(mask, samples, window)
    return known[key]


def _find(mask: Tensor | None, samples: Samples | None, window: int | None) -> Structure | None:
    is_kept = None
    if mask is None:
        window = None  # Then transformers' own function applies none.
    else:
        visible = mask if mask.dtype == torch.bool else mask == 0
        is_kept = visible.diagonal(0, 2, 3)[:, :, None].clone()  # A token sees itself, unless it is padding.
        expected = is_kept.expand(visible.shape).tril()
        differs = visible != (expected if window is None else expected.triu(1 - window))
        if mask.dtype != torch.bool:  # An additive mask may do more than hide keys.
            differs |= ~visible & (mask > torch.finfo(mask.dtype).min)
        if (differs if samples is None else samples.narrow(differs, False)).any():
            return None
        is_kept = None if is_kept.all() else is_kept
    if samples is None:
        return Structure(window, is_kept, None, None)
    if is_kept is not None:
        is_kept = is_kept.expand(len(samples.is_first), -1, -1, -1).reshape(1, 1, 1, -1)
    bounds = samples.bounds()
    return Structure(window, is_kept, bounds, int(bounds.diff().max()))
