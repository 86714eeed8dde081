"""The first-use check times a few GEMMs, and each call then goes by the one that is most like it."""

import functools
import math

import torch

from fusedops.gpu.kernels import Gemm
from fusedops.weights.formats import FORMATS

# Each is [N, K]: the projections into and out of the MLP, in a small model and in a large one.
WEIGHTS = ((4096, 1024), (1024, 3072), (12288, 4096), (4096, 12288))
ROWS = (32, 64, 128, 256, 512, 2048)
EXPERTS, EXPERT_WEIGHTS, EXPERT_ROWS = 16, ((1536, 2048),), (32, 64, 128, 512)


def contest_of(call: Gemm) -> str | None:
    """Only packed weights have entries that compete, and only for an x of 16 bits."""
    if call.has_rows or call.x.dtype.itemsize != 2:
        return None
    row, experts = FORMATS[call.format], None if call.group_sizes is None else len(call.group_sizes)
    kind = "planes" if row.has_planes else f"{row.bits} bits"
    name = torch.cuda.get_device_properties(call.x.device).name
    return f"{name}, {kind}, {_nearest(call.m, call.n, call.k, experts)}"


@functools.lru_cache(maxsize=4096)
def _nearest(m: int, n: int, k: int, experts: int | None) -> str:
    weights, counts = (WEIGHTS, ROWS) if experts is None else (EXPERT_WEIGHTS, EXPERT_ROWS)
    rows = next((count for count in counts if count * (experts or 1) >= m), counts[-1])
    weight = min(weights, key=lambda each: abs(math.log(each[0] / n)) + abs(math.log(each[1] / k)))
    return f"{rows} rows by {'' if experts is None else 'each expert of '}{weight[0]} x {weight[1]}"
