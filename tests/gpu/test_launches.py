"""Grids at a real chip's size, which decides how work is split."""

import pytest
import torch
from support import backends, cases, inputs
from support.cases import case
from support.inputs import FP8, FP32, WEIGHT_KINDS
from support.oracles import verify

import fusedops

from . import emulator

pytestmark = pytest.mark.usefixtures("real_chip")


@cases.parametrize(cases.traced_cases(5))
def test_every_op_launches_a_kernel(launches, case):
    verify(case.op, case.make())
    assert launches()


@cases.parametrize(
    [
        *(
            case("out_proj_residual", (rows,), 70, 8201, kind, bias=FP32, residual=FP32)
            for kind in WEIGHT_KINDS
            for rows in ((3,) if kind == "plain" else (3, 40))
        ),
        *(case("preshuffle_gemm", (rows,), 70, 8201, "Q5_K") for rows in (3, 40)),
        *(case("swiglu_gemm", (rows,), 70, 8201, "int4", bias=FP32) for rows in (3, 40)),
        case("preshuffle_gemm", (3,), 20, 16384, "packed", FP32),
        case("down_proj_writeback", (3,), 70, 8192, "fp8", x_dtype=FP8, x_group=128, residual=FP32),
        case("grouped_gemm", [2, 0, 3], 70, 8192, "int8", x_dtype=FP8, spare_rows=2),
    ]
)
def test_k_is_split_when_n_cannot_fill_the_chip(launches, case):
    verify(case.op, case.make())
    *_, multiplying, summing = launches()
    assert multiplying.blocks >= 4
    assert summing.family == "SumSplits"


@pytest.mark.parametrize("kind", inputs.PLANE_KINDS)
@pytest.mark.parametrize(("rows", "family"), [(9, "StreamingGemm"), (40, "TiledGemm")])
def test_planes_are_multiplied_on_the_matrix_units(launches, kind, rows, family):
    verify("preshuffle_gemm", inputs.gemm((rows,), 32, 256, kind))
    assert launches()[0].family == family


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
    assert grids[0] == grids[1] == grids[2]
    assert len(grids[0]) == 1


def test_a_mixed_batch_takes_the_same_launches_however_many_rows_it_has(launches):
    families = []
    for rows in ([(20, 20), (1, 9)], [(20, 20), *[(1, 9), (5, 5)] * 10]):
        verify("flash_varlen_attention", inputs.varlen(rows, 4, 2, 16))
        families.append([launch.family for launch in launches()])
    assert families == [["MatrixAttention"]] * 2


@pytest.mark.vendor("cuda")
def test_a_partly_filled_row_tile_loads_only_its_own_rows(backend):
    loaded = []
    for rows in (17, 64):
        arguments = inputs.gemm((rows,), 128, 256, "int8")
        emulator.device(backend).take_copied_bytes()
        verify("preshuffle_gemm", arguments)
        loaded.append(emulator.device(backend).take_copied_bytes())
    assert loaded == [17 * 256 * 2, 64 * 256 * 2]


def test_a_weight_packed_for_another_device_is_refused(backend):
    with backends.cpu_kernels():
        arguments = inputs.gemm((2,), 16, 64)
    with pytest.raises(ValueError, match="malformed packed data"):
        fusedops.preshuffle_gemm(**arguments)
    verify("preshuffle_gemm", arguments | {"weight": arguments["weight"].to("cpu")})  # This repacks it.
