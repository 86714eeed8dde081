"""The repeat of KV heads, in any spelling: some reshapes and copies around one expand or repeat_interleave."""

import math
from typing import Any

import torch
from torch.fx import Node

from fusedops.compile import nodes
from fusedops.compile.nodes import argument, equal, example, name


def unrepeated(node: Any) -> Node | None:
    """The `[B, Hkv, S, D]` tensor whose heads `node` repeats in `repeat_interleave` order, if it does."""
    if not nodes.is_float(node) or example(node).dim() != 4:
        return None
    repeat = nodes.before_reshapes(node)
    if (found := _repeated_dim(repeat)) is None:
        return None
    dim, copies = found
    batch, heads, positions, features = example(node).shape
    # Then whole heads are repeated, and the reshapes around the repeat cannot reorder them.
    if not equal(math.prod(example(repeat).shape[dim + 1 :]), positions * features):
        return None
    candidate, earliest = nodes.source(repeat), None
    while True:
        shape = example(candidate).shape
        if len(shape) == 4 and equal((shape[0], shape[1] * copies, *shape[2:]), (batch, heads, positions, features)):
            earliest = candidate
        if not nodes.keeps_order(candidate):
            return earliest
        candidate = nodes.source(candidate)


def _repeated_dim(node: Node) -> tuple[int, Any] | None:
    """The one dimension that grows, and by what factor."""
    if name(node) not in ("expand", "expand_as", "repeat_interleave") or not nodes.is_float(nodes.source(node)):
        return None
    before, after = example(nodes.source(node)).shape, example(node).shape
    if name(node) == "repeat_interleave":
        copies, dim = example(argument(node, 1, "repeats")), argument(node, 2, "dim")
        return (dim % len(after), copies) if isinstance(copies, (int, torch.SymInt)) and isinstance(dim, int) else None
    grown = [d for d in range(len(after)) if len(before) != len(after) or not equal(before[d], after[d])]
    return (grown[0], after[grown[0]]) if len(grown) == 1 else None
