"""The Hopper GEMM in the emulator: every kernel against float64, and the faults that the emulator must catch."""

import itertools
from pathlib import Path

import pytest
import torch
from support import cases, inputs
from support.cases import case
from support.inputs import BF16, FP8, FP16, FP32
from support.oracles import verify

from fusedops import gpu as tables
from fusedops.gpu import hopper
from fusedops.gpu.hopper import Shape
from fusedops.native import recipe

from . import pretend, toolchains
from .test_lean import compiled_variants

pytestmark = pytest.mark.vendor("cuda")
KINDS = ("packed", "int8", "fp8", "int4", "mxfp4")
SHAPES = [Shape(height, count, 0, 2) for height, counts in hopper.WARPGROUPS.items() for count in counts]


@pytest.fixture(autouse=True)
def _forced():
    with tables.forced("gemm", "hopper"), tables.forced("grouped_gemm", "hopper"):
        yield


def epilogues(rows, k, kind, dtype):
    return [
        case("preshuffle_gemm", (rows,), 80, k, kind, dtype, bias=FP32),
        case("swiglu_gemm", (rows,), 96, k, kind, dtype, bias=dtype),
        case("down_proj_writeback", (rows,), 48, k, kind, dtype, residual=FP32),
        case("out_proj_residual", (rows,), 48, k, kind, dtype, bias=FP32, residual=dtype),
        case("swiglu_gemm", (rows,), 32, k, kind, dtype, out_dtype=FP32),
        case("down_proj_writeback", (rows,), 16, k, kind, dtype, residual=dtype),
        case("down_proj_writeback", (rows,), 16, k, kind, dtype, residual=FP32, out=dtype),
    ]


def test_every_kernel_matches_float64(backend, launches):
    ran = set()
    for index, (dtype, kind, height) in enumerate(itertools.product((BF16, FP16), KINDS, hopper.WARPGROUPS)):
        counts, each = hopper.WARPGROUPS[height], epilogues(height + 3, 320, kind, dtype)[index % 7]
        print(each, height)
        with hopper.forced_shape(Shape(height, counts[index // 4 % len(counts)], 0, 1)):
            verify(each.op, each.make())
        _, multiplying = launches()
        ran.add(multiplying.kernel)
    assert ran == compiled_variants(backend, "HopperGemm")


@pytest.mark.parametrize("kind", ["uint4", "int4 given", "uint4 given"])
@pytest.mark.parametrize("k", [64, 448])
def test_the_other_scales_of_four_bits(backend, launches, kind, k):
    verify("preshuffle_gemm", inputs.gemm((5,), 48, k, kind, out_dtype=FP32))
    assert [launch.family for launch in launches()] == ["StageInputs", "HopperGemm"]


@cases.parametrize([*epilogues(19, 1088, "int8", BF16)[:4], *epilogues(1, 1600, "uint4", FP16)[4:]])
def test_a_split_of_k(launches, case):
    with hopper.forced_shape(Shape(32, 1, 1, 1)):
        verify(case.op, case.make())
    assert [launch.family for launch in launches()] == ["StageInputs", "HopperGemm", "FinishHopperSplits"]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_block_walks_several_tiles_round_its_ring(backend, launches, monkeypatch, shape):
    monkeypatch.setattr(torch.cuda.get_device_properties(), "multi_processor_count", 1)
    with hopper.forced_shape(shape):
        verify("preshuffle_gemm", inputs.gemm((shape.height + 1,), 64 * shape.warpgroups + 16, 448, "packed"))
    assert launches()[1].blocks == 2


@cases.parametrize(
    [
        case("grouped_gemm", [40, 0, 1, 70], 80, 192, "mxfp4", bias=FP32, spare_rows=5),
        case("grouped_gemm", [3, 90, 0, 17, 4], 32, 64, "fp8", FP16, group_offset=1, served=3, out_dtype=FP32),
        case("grouped_gemm", [0, 2, 0, 0, 1] * 9, 16, 128, "packed", index=torch.int64),
    ]
)
def test_groups_of_experts(launches, case):
    verify(case.op, case.make())
    assert [launch.family for launch in launches()] == ["StageInputs", "HopperGemm"]


@cases.parametrize(
    [
        case("preshuffle_gemm", (20,), 40, 64),
        case("preshuffle_gemm", (20,), 48, 96),
        case("swiglu_gemm", (20,), 48, 64),
        case("preshuffle_gemm", (20,), 48, 256, "fp8 blocks"),
        case("preshuffle_gemm", (20,), 48, 256, "Q4_K"),
        case("preshuffle_gemm", (20,), 48, 64, "plain"),
        case("preshuffle_gemm", (20,), 48, 64, "packed", FP32),
        case("preshuffle_gemm", (20,), 48, 64, "fp8", x_dtype=FP8),
        case("out_proj_residual", (20,), 48, 64, residual=FP16),
    ]
)
def test_other_operands_go_to_the_other_entries(launches, case):
    verify(case.op, case.make())
    assert "HopperGemm" not in [launch.family for launch in launches()]


def test_it_needs_hopper_and_does_not_serve_untimed(backend, launches, monkeypatch):
    with pretend.machine("A100"):
        verify("preshuffle_gemm", inputs.gemm((40,), 48, 64))
    monkeypatch.setattr(tables.TABLES["gemm"], "forced", None)
    verify("preshuffle_gemm", inputs.gemm((40,), 48, 64))
    assert [launch.family for launch in launches()] == ["TiledGemm"] * 2


# For each fault: a piece of the kernel's source, what takes its place, and the symptom.
FAULTS = {
    "swapped strides": ("uint64_t{Height} << 16", "uint64_t{8} << 16", "a wrong value"),
    "wrong step between rows": ("uint64_t{8} << 32", "uint64_t{16} << 32", "a wrong value"),
    "wrong step along K": ("2 * i * Height", "i * Height", "a wrong value"),
    "wrong phase of full": (
        "ptx::await(ring.full(ring.stage), ring.parity)", "ptx::await(ring.full(ring.stage), ring.parity ^ 1)", "error",
    ),
    "wrong phase of empty": (
        "ptx::await(ring.empty(ring.stage), ring.parity ^ 1)", "ptx::await(ring.empty(ring.stage), ring.parity)",
        "error",
    ),
    "too few bytes expected": (
        "kInputBytes + panels * (kPanelBytes + scale_bytes)", "panels * kPanelBytes", "error|a wrong value",
    ),
    "too few arrivals": (
        "ptx::barrier_init(ring.empty(thread_index()), panels)", "ptx::barrier_init(ring.empty(thread_index()), 1)",
        "error|a wrong value",
    ),
    "no fence": ("ptx::wgmma_fence()", "void()", "no fence"),
}  # fmt: skip


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    folder, path = tmp_path_factory.mktemp("hopper"), "kernels_cuda/sm90/gemm_kernel.h"
    source = (recipe.ROOT / path).read_text()
    for name, (right, wrong, _) in FAULTS.items():
        assert source.count(right) == 1, name
        source = source.replace(right, f'(fault == "{name}" ? {wrong} : {right})')
    (folder / path).parent.mkdir(parents=True)
    (folder / path).write_text(source)
    sources = Path(__file__).with_name("hopper_faults.cpp"), toolchains.HOST / "device.cpp"
    toolchains.run(*toolchains.host_command("cuda", "-O0", "-iquote", folder), *sources, "-o", folder / "faults")
    return folder / "faults"


@pytest.mark.parametrize("fault", ["none", *FAULTS])
def test_a_planted_fault_is_caught(faults, fault):
    printed = toolchains.run(faults, fault)
    assert any(symptom in printed for symptom in (FAULTS[fault][2].split("|") if fault in FAULTS else ["right"]))
