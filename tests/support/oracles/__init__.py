"""Each op's formula in float64, written apart from its PyTorch reference.

`verify(op, arguments)` runs the op and compares every element. It finds the formula by the op's name.
"""

import torch

import fusedops
from fusedops.ops.attention_step import qk_norm_rope_attention as attention_step
from support.oracles import attention, delta, gemm, norm_rope, swiglu
from support.oracles.bounds import same_bits


def written_arguments(op, arguments):
    if op == "down_proj_writeback":
        return {"out" if "out" in arguments else "residual"}
    return {"k_cache", "v_cache"} if op.startswith("qk_norm_rope") else {"clamp_counts"}


def function_of(op):
    return attention_step if op == "qk_norm_rope_attention" else getattr(fusedops, op)


def verify(op, arguments, function=None):
    """Also checks that the op leaves its other arguments alone."""
    read_only = {
        n: t for n, t in arguments.items() if isinstance(t, torch.Tensor) and n not in written_arguments(op, arguments)
    }
    before = {name: tensor.clone() for name, tensor in read_only.items()}
    formula = next(getattr(family, op) for family in (gemm, attention, norm_rope, swiglu, delta) if hasattr(family, op))
    formula(lambda: (function or function_of(op))(**arguments), **arguments)
    assert all(same_bits(tensor, before[name]) for name, tensor in read_only.items())
