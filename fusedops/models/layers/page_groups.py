"""Deals the attention layers into groups of one window each, so that a sliding group can give its pages up early.

The groups are about equally large, and the n-th layers of all groups share one tensor. A page of the pool can thus
serve any group, and a sequence has a block table for each. This is the layout of vLLM's hybrid KV cache manager.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from fusedops.sizes import ceil_div

# Each group costs the host a block table in every step, so none is smaller than this share of the layers.
_LEAST_SHARE = 8


class PageGroups(NamedTuple):
    """By default there is one group, which keeps every token."""

    windows: tuple[int | None, ...] = (None,)  # For each group, the latest tokens that it must keep. Full groups lead.
    of_layers: tuple[int, ...] = ()  # For each layer, its group. If this is empty, all layers are in the first.

    def group_of(self, layer: int) -> int:
        return self.of_layers[layer] if self.of_layers else 0


def by_window(windows: Sequence[int | None]) -> PageGroups:
    """`windows` has an entry for each layer: None for full attention, and 0 for a layer that keeps no keys."""
    counts = collections.Counter(window for window in windows if window != 0)
    if not any(counts):
        return PageGroups()
    size = max(min(counts.values()), ceil_div(counts.total(), _LEAST_SHARE))
    group_windows: list[int | None] = []
    of_layers = [0] * len(windows)
    for window in sorted(counts, key=lambda window: window or 0):
        for rank, layer in enumerate(layer for layer, own in enumerate(windows) if own == window):
            of_layers[layer] = len(group_windows) + rank // size
        group_windows += [window] * ceil_div(counts[window], size)
    return PageGroups(tuple(group_windows), tuple(of_layers))
