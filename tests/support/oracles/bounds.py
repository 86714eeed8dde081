"""The comparison of a result with its float64 value.

The bound is half a unit in the last place of the result's dtype, plus fp32's error on the magnitudes that went into
that element.
"""

import contextlib
from unittest import mock

import torch

from fusedops import native

FP32_ERROR = 1e-6
MATRIX_UNIT_ERROR = 4  # Times that: such units truncate their sums, and do not restart them.

# These describe the kernels that serve the ops, which are the CPU's default ones unless a test names others.
on_accelerator = on_gpu = False
has_bf16_pairs = native.select_cpu_isa().endswith("bf16")


@contextlib.contextmanager
def following(backend):
    """Inside, the bounds allow for the roundings of this backend or instruction set."""
    is_gpu = backend in ("cuda", "hip")
    traits = {"on_gpu": is_gpu, "on_accelerator": is_gpu or backend in ("npu", "ascend")}
    with mock.patch.dict(globals(), traits, has_bf16_pairs=backend.endswith("bf16")):
        yield


def assert_close(actual, expected, dtype, magnitude=None, error=FP32_ERROR):
    assert (actual.dtype, actual.shape) == (dtype, expected.shape)
    info = torch.finfo(dtype)
    slack = error * (expected.abs() if magnitude is None else magnitude)
    bound = ((expected.abs() + slack).clamp_min(info.tiny)) * info.eps / 2 + slack
    wrong = ~((actual.double() - expected).abs() <= bound) & (actual.double() != expected)
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {wrong.numel()} wrong, first at {wrong.nonzero()[0].tolist()}:"
        f" {actual.double()[wrong][0]} for {expected[wrong][0]}"
    )


def same_bits(a, b):
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[a.element_size()]
    return a.dtype == b.dtype and torch.equal(a.view(bits), b.view(bits))


def spread(scales, group, width):
    return scales.double().repeat_interleave(group, -1)[..., :width]


def as_float(scale):
    return 1.0 if scale is None else float(scale)
