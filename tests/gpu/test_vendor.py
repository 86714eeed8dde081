"""The routes to the vendor's libraries, with the CPU ops of stand_ins.py in their place."""

import collections

import pytest
import torch
from support import cases, inputs
from support.cases import case
from support.checkpoints import make_model, random_prompt
from support.inputs import BF16, FP8, FP16, FP32, WEIGHT_KINDS
from support.oracles import verify

import fusedops
from fusedops import gpu as tables
from fusedops import models
from fusedops.gpu import vendor_gemm

from . import pretend, stand_ins


@pytest.fixture
def calls(backend):
    """Gives the number of calls of each PyTorch function that leads to a library."""
    return lambda: collections.Counter(call.name for call in stand_ins.calls)


def dense_cases():
    for kind in ("int5", "Q4_K", "Q6_K", "IQ4_XS"):
        yield case("swiglu_gemm", (3, 86), 2 * 37, 300, kind, BF16 if "K" in kind else FP16, bias=FP32)
    for kind in (*WEIGHT_KINDS, "frozen", "transposed"):
        rows = (17,) if kind in ("plain", "frozen", "transposed") else (2, 65) if kind == "packed" else (3, 86)
        for dtype in (BF16, FP16):
            yield case("preshuffle_gemm", rows, 75, 300, kind, dtype)
            yield case("swiglu_gemm", rows, 2 * 37, 136, kind, dtype, bias=FP32)
        yield case("preshuffle_gemm", rows, 75, 300, kind, out_dtype=FP32)
        yield case("swiglu_gemm", rows, 2 * 40, 72, kind, out_dtype=FP32)
        yield case("out_proj_residual", rows, 75, 130, kind, bias=BF16, residual=FP32)
        yield case("down_proj_writeback", rows, 40, 72, kind, residual=FP32, out=FP16)
        yield case("down_proj_writeback", rows, 40, 300, kind, x_dtype=FP8, x_group=128, bias=FP32, residual=FP32)
        yield case("preshuffle_gemm", rows, 40, 300, kind, x_dtype=torch.int8, out_dtype=FP32)


@cases.parametrize(dense_cases())
def test_many_rows_are_one_product(calls, launches, case):
    verify(case.op, case.make())
    assert calls() == {"mm": 1}
    assert {launch.family for launch in launches()} <= {
        "AlignInputs",
        "ExpandWeights",
        "ExpandPlanes",
        "FinishVendorGemm",
    }


@cases.parametrize(list(dense_cases())[::3])
def test_scratch_is_bounded(calls, monkeypatch, case):
    sizes, product = [], torch.mm
    monkeypatch.setattr(vendor_gemm, "SCRATCH_BYTES", 10_000)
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
    assert (calls(), launches()) == ({"mm": 1}, [])


@cases.parametrize(
    [
        case("out_proj_residual", (257,), 48, 208, "fp8", x_dtype=FP8, bias=FP32, residual=FP32),
        case("swiglu_gemm", (260,), 2 * 24, 64, "fp8", x_dtype=FP8),
    ]
)
def test_fp8_by_fp8(calls, case):
    verify(case.op, case.make())
    assert calls() == {"_scaled_mm": 1}
    with pretend.machine("A100"):
        verify(case.op, case.make())
    assert calls() == {"_scaled_mm": 1, "mm": 1}


@pytest.mark.parametrize("scratch", [1 << 20, 10_000])
@cases.parametrize(
    case(op, (rows,), n, 384, kind, x_dtype=FP8, x_group=128 if "blocks" in kind else None, **options)
    for kind, rows in (("fp8 blocks", 257), ("fp8 blocks rows", 18), ("fp8 rows", 17))
    for op, n, options in (("out_proj_residual", 48, {"residual": FP32}), ("swiglu_gemm", 80, {"bias": FP32}))
)
def test_fp8_in_blocks_and_in_rows(calls, launches, monkeypatch, vendor, case, scratch):
    monkeypatch.setattr(vendor_gemm, "SCRATCH_BYTES", scratch)
    arguments = case.make()
    verify(case.op, arguments)
    is_packed, has_blocks = isinstance(arguments["weight"], fusedops.PackedWeight), arguments["x_scale"].shape[1] > 1
    in_16_bits = {"copy and addmm" if "residual" in arguments else "mm"} if is_packed else set()
    expected = {"_scaled_mm"} if vendor == "cuda" or not has_blocks else in_16_bits
    assert set(calls()) == expected
    assert ("ExpandWeights" in [launch.family for launch in launches()]) == is_packed


@cases.parametrize(
    case("swiglu_gemm", (rows,), 2 * 21, 192, kind, dtype, **options)
    for kind in ("fp8 rows", "fp8 blocks rows")
    for rows, dtype, options in ((40, BF16, {}), (3, FP32, {}), (3, BF16, {"x_dtype": FP8, "x_group": 128}))
)
def test_our_general_kernels_read_fp8_rows_too(calls, case):
    verify(case.op, case.make())
    assert not calls()


@pytest.mark.parametrize(("op", "call"), [("down_proj_writeback", "addmm"), ("out_proj_residual", "copy and addmm")])
@pytest.mark.parametrize(("kind", "rows", "dtype"), [("frozen", 17, FP32), ("plain", 40, BF16), ("int4", 257, FP32)])
def test_the_library_adds_the_residual(calls, launches, op, call, kind, rows, dtype):
    verify(op, inputs.gemm((rows,), 40, 72, kind, residual=dtype))
    assert calls() == {call: 1}
    assert [launch.family for launch in launches()] == ["ExpandWeights"] * (kind == "int4")


@pytest.mark.parametrize("kind", ["plain", "frozen"])
def test_long_groups(calls, vendor, kind):
    arguments = inputs.grouped([200, 0, 1, 70], 40, 72, kind, spare_rows=5)
    verify("grouped_gemm", arguments)
    bad = torch.tensor([200, -7, 1, 2**40])
    arguments["x"].normal_()
    arguments["group_sizes"][-1] = 75
    verify("grouped_gemm", arguments, lambda **good: fusedops.grouped_gemm(**good | {"group_sizes": bad}))
    assert calls() == ({"_grouped_mm": 2} if vendor == "cuda" else {})


@cases.parametrize(
    case("flash_varlen_attention", rows, 4, 2, 24, dtype, bounded=True, **options)
    for rows, dtype, options in [
        ([(128, 128)], BF16, {}),
        ([(200, 200), (90, 90)], FP16, {"page_size": 16, "window": 60}),
        ([(300, 420), (0, 50), (1, 333), (230, 230)], FP16, {"page_size": 16, "padding": 9, "scale": 0.3}),
        ([(200, 420), (70, 71)], BF16, {"page_size": 7, "window": 60, "fp8": True}),
    ]
)
def test_long_attention(calls, vendor, case):
    """AMD's library would mask queries wrongly if they followed cached keys."""
    arguments = case.make()
    verify(case.op, arguments)
    assert calls() == ({"_flash_attention_forward": 1} if vendor == "cuda" or not arguments["cached_keys"] else {})


@pytest.mark.vendor("cuda")
@pytest.mark.parametrize(
    ("rows", "options", "is_served"),
    [
        ([(130, 130)], {"page_size": 16, "padding": 9, "scale": 0.3}, True),
        ([(130, 130)], {"fp8": True}, True),
        ([(130, 130)], {"window": 60}, False),
        ([(130, 140)], {}, False),
        ([(130, 130)] * 2, {}, False),
    ],
)
def test_cudnn_attends_over_one_new_prompt(calls, rows, options, is_served):
    with tables.forced("flash_varlen_attention", "cudnn"):
        verify("flash_varlen_attention", inputs.varlen(rows, 4, 2, 24, bounded=True, **options))
    assert calls() == {"cudnn_attention" if is_served else "_flash_attention_forward": 1}


@pytest.mark.vendor("cuda")
def test_a_small_eager_call_goes_straight_to_the_binding(gpu):
    x, weight = (inputs.randn(rows, 64, dtype=BF16).to(gpu) for rows in (17, 32))
    namespaces, run = [], pretend.activity.run_kernel
    pretend.activity.run_kernel = lambda op, *rest: namespaces.append(op.namespace) or run(op, *rest)
    with torch.no_grad():
        few, many = fusedops.preshuffle_gemm(x[:16], weight), fusedops.preshuffle_gemm(x, weight)
    assert namespaces == ["fusedops_gpu", "fusedops"]
    torch.testing.assert_close(few.cpu(), many[:16].cpu())


@pytest.mark.vendor("cuda")
@pytest.mark.parametrize("optimize", ["throughput", "latency"])
def test_a_models_fp8_weights_are_read_in_place_for_throughput(gpu, calls, launches, tmp_path, optimize):
    make_model(
        hidden_size=128, intermediate_size=128, head_dim=32, num_hidden_layers=2, max_position_embeddings=300
    ).save_pretrained(tmp_path)
    prompt, model = (
        random_prompt(300 if optimize == "latency" else 20),
        models.load(tmp_path, device=gpu, quant="fp8", optimize=optimize, dtype=BF16),
    )
    launches()
    logits, expected = (
        model.prefill([prompt], 300)[0].cpu(),
        models.load(tmp_path, quant="fp8", dtype=BF16).prefill([prompt], 300)[0],
    )
    assert (logits - expected).norm() < 0.1 * expected.norm()
    assert calls()["_scaled_mm"] >= 4
    assert ("ExpandWeights" in [launch.family for launch in launches()]) == (optimize == "latency")
    model.save(tmp_path / "saved")
    torch.testing.assert_close(
        models.load(tmp_path / "saved", device=gpu, quant="fp8", optimize=optimize, dtype=BF16)
        .prefill([prompt], 300)[0]
        .cpu(),
        logits,
    )


def test_attention_without_the_bounds_of_its_queries(calls, vendor):
    arguments = inputs.varlen([(300, 420), (130, 130)], 4, 2, 24) | {"max_keys": 420}
    verify("flash_varlen_attention", arguments)
    assert calls() == ({"_flash_attention_forward": 1} if vendor == "cuda" else {})


def test_the_flags_for_sums_in_16_bits_are_left_as_they_were(calls):
    verify("preshuffle_gemm", inputs.gemm((64,), 40, 72, "plain"))
    assert calls() == {"mm": 1}
    assert torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction


@cases.parametrize(
    [
        case("preshuffle_gemm", (16,), 40, 72, "plain"),
        case("preshuffle_gemm", (256,), 40, 72, "int8"),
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
    assert not calls()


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
    assert not calls()
    for actual, expected in zip(gradients(32), ours, strict=True):
        assert (actual.float() - expected.float()).norm() < 1e-2 * expected.float().norm()
    assert calls()["mm"] >= 1


def test_autocast_does_not_reach_the_library(calls):
    with torch.autocast("cpu", torch.bfloat16):
        verify("preshuffle_gemm", inputs.gemm((130,), 40, 72, "packed", FP16, out_dtype=FP32))
    assert calls() == {"mm": 1}
