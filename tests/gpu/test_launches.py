"""Grids at a real chip's size, which decides how work is split."""

import backends
import cases
import inputs
import pytest
import torch
from cases import case
from inputs import FP8, FP32, WEIGHT_KINDS
from oracles import verify

import fusedops

from . import emulator


@pytest.fixture
def launches(backend):
    """Gives the grids since its last call, on an H100's or an MI300X's multiprocessors."""
    device = emulator.device(backend)
    original = device.set_multiprocessors({"cuda": 132, "hip": 304}[backend])
    device.take_launch_log()
    yield lambda: [int(grid.split(b"x")[0]) for grid in device.take_launch_log().split()]
    device.set_multiprocessors(original)


@cases.parametrize(cases.traced_cases(5))
def test_every_op_launches_a_kernel(launches, case):
    verify(case.op, case.make())
    assert launches()


@cases.parametrize(
    [
        *(
            case("out_proj_residual", (rows,), 70, 8200, kind, bias=FP32, residual=FP32)
            for kind in WEIGHT_KINDS
            for rows in (3, 40)
        ),
        case("preshuffle_gemm", (3,), 20, 16384, "packed", FP32),
        case("down_proj_writeback", (3,), 70, 8192, "fp8", x_dtype=FP8, x_group=128, residual=FP32),
        case("grouped_gemm", [2, 0, 3], 70, 8192, "int8", x_dtype=FP8, spare_rows=2),
    ]
)
def test_k_is_split_when_n_cannot_fill_the_chip(launches, case):
    verify(case.op, case.make())
    *_, multiplying, _ = launches()
    assert multiplying >= 4


def test_the_attention_grid_does_not_depend_on_the_lengths(launches):
    q, (k, v) = inputs.randn(2, 8, 128, dtype=inputs.BF16), inputs.randn(2, 2, 2, 4200, 128, dtype=inputs.BF16)
    grids = []
    for lengths in ([0, 1], [4200, 77]):
        arguments = {"q": q, "k_cache": k, "v_cache": v, "seq_lens": torch.tensor(lengths), "return_lse": True}
        verify("flash_decode_attention", arguments)
        grids.append(launches())
    assert grids[0] == grids[1]
    assert len(grids[0]) == 2


def test_all_groups_are_one_launch_whatever_their_sizes(launches):
    arguments, grids = inputs.grouped([1] * 40, 24, 64), []
    for sizes in ([1] * 40, [0] * 39 + [40], [17, 17, 6] + [0] * 37):
        verify("grouped_gemm", arguments | {"group_sizes": torch.tensor(sizes)})
        grids.append(launches())
    assert grids == [[40]] * 3


def test_a_weight_packed_for_another_device_is_refused(backend):
    with backends.cpu_kernels():
        arguments = inputs.gemm((2,), 16, 64)
    with pytest.raises(ValueError, match="malformed packed data"):
        fusedops.preshuffle_gemm(**arguments)
    verify("preshuffle_gemm", arguments | {"weight": arguments["weight"].to("cpu")})  # This repacks it.
