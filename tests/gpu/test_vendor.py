"""The routes to the vendor's libraries, with the CPU ops of stand_ins.py in their place."""

import collections

import cases
import inputs
import pytest
import torch
from cases import case
from inputs import BF16, FP8, FP16, FP32, WEIGHT_KINDS
from oracles import verify

import fusedops
from fusedops.native import vendor as libraries


@pytest.fixture
def calls(backend, monkeypatch):
    """Counts the calls of each PyTorch op that leads to a library."""
    counts = collections.Counter()

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *args, **options: (counts.update([name]), original(*args, **options))[1]
        )

    for name in ("mm", "_scaled_mm", "_grouped_mm"):
        count(torch, name)
    count(torch.ops.aten, "_flash_attention_forward")
    return counts


def dense_cases():
    for kind in (*WEIGHT_KINDS, "frozen", "transposed"):
        rows = (17,) if kind in ("plain", "frozen", "transposed") else (2, 65)
        for dtype in (BF16, FP16):
            yield case("preshuffle_gemm", rows, 75, 300, kind, dtype)
            yield case("swiglu_gemm", rows, 2 * 37, 136, kind, dtype, bias=FP32)
        yield case("preshuffle_gemm", rows, 75, 300, kind, out_dtype=FP32)
        yield case("swiglu_gemm", rows, 2 * 40, 72, kind, out_dtype=FP32)
        yield case("out_proj_residual", rows, 75, 130, kind, bias=BF16, residual=FP32)
        yield case("down_proj_writeback", rows, 40, 72, kind, residual=FP32, out=FP16)
        yield case("down_proj_writeback", rows, 40, 300, kind, x_dtype=FP8, x_group=128, residual=FP32)
        yield case("preshuffle_gemm", rows, 40, 300, kind, x_dtype=torch.int8, out_dtype=FP32)


@cases.parametrize(dense_cases())
def test_many_rows_are_one_product(calls, launches, case):
    verify(case.op, case.make())
    assert calls == {"mm": 1}
    assert {launch.family for launch in launches()} <= {"AlignInputs", "ExpandWeights", "FinishVendorGemm"}


@cases.parametrize(dense_cases())
def test_scratch_is_bounded(calls, monkeypatch, case):
    sizes, product = [], torch.mm
    monkeypatch.setattr(libraries, "SCRATCH_BYTES", 10_000)
    monkeypatch.setattr(
        torch, "mm", lambda x, w, **more: (sizes.append((w.nbytes, more["out"])), product(x, w, **more))
    )
    arguments = case.make()
    results = []
    verify(case.op, arguments, lambda **given: results.append(getattr(fusedops, case.op)(**given)) or results[0])
    for weight_bytes, sums in sizes:
        assert weight_bytes <= 10_000 or not isinstance(arguments["weight"], fusedops.PackedWeight)
        assert sums.nbytes <= 10_000 or sums.untyped_storage().data_ptr() == results[0].data_ptr()
    assert sizes


def test_plain_rows_are_read_in_place_and_written_straight_out(calls, launches):
    verify("preshuffle_gemm", inputs.gemm((64,), 40, 72, "frozen", out_dtype=FP32))
    assert (calls, launches()) == ({"mm": 1}, [])


@cases.parametrize(
    [
        case("out_proj_residual", (128,), 48, 208, "fp8", x_dtype=FP8, bias=FP32, residual=FP32),
        case("swiglu_gemm", (130,), 2 * 24, 64, "fp8", x_dtype=FP8),
    ]
)
def test_fp8_by_fp8(calls, monkeypatch, case):
    verify(case.op, case.make())
    assert calls == {"_scaled_mm": 1}
    monkeypatch.setattr(libraries, "libraries_of", lambda device: set())
    verify(case.op, case.make())
    assert calls == {"_scaled_mm": 1, "mm": 1}


@pytest.mark.parametrize("kind", ["plain", "frozen"])
def test_long_groups(calls, kind):
    arguments = inputs.grouped([200, 0, 1, 70], 40, 72, kind, spare_rows=5)
    verify("grouped_gemm", arguments)
    bad = torch.tensor([200, -7, 1, 2**40])
    arguments["x"].normal_()
    arguments["group_sizes"][-1] = 75
    verify("grouped_gemm", arguments, lambda **good: fusedops.grouped_gemm(**good | {"group_sizes": bad}))
    assert calls == {"_grouped_mm": 2}


@cases.parametrize(
    case("flash_varlen_attention", rows, 4, 2, 24, dtype, bounded=True, **options)
    for rows, dtype, options in [
        ([(128, 128)], BF16, {}),
        ([(300, 420), (0, 50), (1, 333), (230, 230)], FP16, {"page_size": 16, "padding": 9, "scale": 0.3}),
        ([(200, 420), (70, 71)], BF16, {"page_size": 7, "window": 60, "fp8": True}),
    ]
)
def test_long_attention(calls, case):
    verify(case.op, case.make())
    assert calls == {"_flash_attention_forward": 1}


@cases.parametrize(
    [
        case("preshuffle_gemm", (16,), 40, 72, "plain"),
        case("preshuffle_gemm", (127,), 40, 72, "int8"),
        case("preshuffle_gemm", (200,), 40, 72, "plain", FP32),
        case("preshuffle_gemm", (200,), 40, 300, "packed", FP16, x_dtype=FP8, x_group=128),
        case("grouped_gemm", [200, 70], 40, 72, "plain", out_dtype=FP32),
        case("grouped_gemm", [200, 70], 40, 72, "packed"),
        case("grouped_gemm", [20, 70], 40, 72, "plain"),
        case("flash_varlen_attention", [(130, 130)], 2, 1, 16),
        case("flash_varlen_attention", [(130, 130)], 2, 1, 16, bounded=True, return_lse=True),
        case("flash_varlen_attention", [(130, 130), (1, 9)], 2, 1, 16, bounded=True),
    ]
)
def test_the_rest_stays_with_our_kernels(calls, case):
    verify(case.op, case.make())
    assert not calls


@pytest.mark.parametrize("op", ["preshuffle_gemm", "swiglu_gemm", "out_proj_residual"])
def test_gradients_are_those_of_our_own_kernels(calls, op):
    """Rows are independent, so eight of them at a time, which no library sees, must add up to the same."""
    arguments = inputs.gemm((32,), 24, 40, "plain", bias=FP32, residual=FP32 if "residual" in op else None)
    leaves = [tensor.requires_grad_() for tensor in arguments.values()]

    def gradients(size):
        parts = [
            {name: t[rows] if name in ("x", "residual") else t for name, t in arguments.items()}
            for rows in torch.arange(32).split(size)
        ]
        loss = sum(getattr(fusedops, op)(**part, out_dtype=FP32).sin().sum() for part in parts)
        return torch.autograd.grad(loss, leaves)

    ours = gradients(8)
    assert not calls
    for actual, expected in zip(gradients(32), ours, strict=True):
        assert (actual.float() - expected.float()).norm() < 1e-2 * expected.float().norm()
    assert calls["mm"] >= 1


def test_autocast_does_not_reach_the_library(calls):
    with torch.autocast("cpu", torch.bfloat16):
        verify("preshuffle_gemm", inputs.gemm((130,), 40, 72, "packed", FP16, out_dtype=FP32))
    assert calls == {"mm": 1}
