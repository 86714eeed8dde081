"""Tells Inductor to call our ops as they are.

Inductor does the same for an op that it does not know, but first describes each of its arguments for a log message.
Some releases print an argument's whole graph for that, which takes minutes in a model's backward pass.
"""

import torch
from torch._inductor import lowering
from torch._library.utils import get_layout_constraint_tag

from fusedops.ops.composition import COMPOSED_OPS
from fusedops.ops.registry import CPU_OPS, OPS


def register_ops() -> None:
    overloads = [getattr(torch.ops.fusedops, name).default for name in OPS | CPU_OPS]
    for overload in (*overloads, *COMPOSED_OPS):
        if overload not in lowering.lowerings:
            constraint = lowering.tag_to_layout_constraint(get_layout_constraint_tag(overload, with_default=True))
            lowering.make_fallback(overload, layout_constraint=constraint, warn=False)
