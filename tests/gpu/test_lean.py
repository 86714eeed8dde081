"""Every lean kernel against float64, and which inputs reach one."""

import collections
import itertools
import re

import pytest
import torch
from support import cases, inputs
from support.cases import case
from support.inputs import BF16, FP8, FP16, FP32, WEIGHT_KINDS
from support.oracles import verify
from support.oracles.delta import check_conv, check_gate, check_net
from torch.utils._pytree import tree_map_only

import fusedops
from fusedops.ops.attention_step import qk_norm_rope_attention

from . import emulator, toolchains

SIXTEEN_BIT = (BF16, FP16)
KINDS = (*WEIGHT_KINDS, "frozen")


def gemm_cases():
    # The emulated chip has 16 SMs, so N up to 128 has narrow tiles, and above 512 a block walks several.
    for dtype, kind in itertools.product(SIXTEEN_BIT, KINDS):
        yield case("preshuffle_gemm", (1,), 43, 2600, kind, dtype, out_dtype=FP32)
        yield case("out_proj_residual", (8,), 13, 72, kind, dtype, bias=dtype, residual=FP32)
        yield case("down_proj_writeback", (3,), 1100, 136, kind, dtype, bias=FP32, residual=dtype)
        yield case("out_proj_residual", (2,), 130, 2120, kind, dtype, residual=FP32, out_dtype=dtype)
        yield case("down_proj_writeback", (16,), 35, 2120, kind, dtype, residual=FP32)
        for rows in (1, 9):
            yield case("swiglu_gemm", (rows,), 2 * 21, 1160, kind, dtype, bias=FP32, out_dtype=FP32)
        yield case("swiglu_gemm", (2,), 2 * 552, 64, kind, dtype)
        yield case("grouped_gemm", [1, 0, 11, 0, 1], 40, 264, kind, dtype, spare_rows=2, out_dtype=FP32)
        yield case("grouped_gemm", [3, 20, 0, 17, 4], 35, 72, kind, dtype, group_offset=1, served=3)
    yield case("grouped_gemm", [0, 2, 0, 0, 1] * 30, 20, 40, spare_rows=9)
    yield case("preshuffle_gemm", (1,), 1, 8)
    for kind in ("fp8 rows", "fp8 blocks rows"):
        yield case("out_proj_residual", (3,), 43, 1216, kind, residual=FP32)
        yield case("swiglu_gemm", (9,), 2 * 21, 192, kind)


def planes_cases():
    for kind, dtype in zip(inputs.PLANE_KINDS, itertools.cycle(SIXTEEN_BIT)):
        yield case("out_proj_residual", (8,), 43, 1280, kind, dtype, bias=dtype, residual=FP32)
        other = FP16 if dtype == BF16 else BF16
        yield case("swiglu_gemm", (2,), 2 * 21, 296, kind, other, out_dtype=FP32)
    yield case("preshuffle_gemm", (1,), 600, 64, "Q4_K")
    yield case("grouped_gemm", [1, 11, 0, 2, 1], 35, 264, "Q5_K", bias=FP32, group_offset=1, served=3, spare_rows=2)


def cache_write_cases():
    for index, (dtype, is_fp32, fp8) in enumerate(itertools.product(SIXTEEN_BIT, (False, True), (False, True))):
        yield DecoderCacheWrite(5, 3, 1 + index % 2, (64, 128, 256)[index % 3], dtype, is_fp32, fp8, index % 5 > 0)


class DecoderCacheWrite(collections.namedtuple("Case", "tokens group kv_heads dim dtype is_fp32 fp8 norms")):
    """The arguments as the decoder has them: slices of one projection, and a row of the tables for each token."""

    op = "qk_norm_rope_cache"

    def make(self):
        tokens, group, kv_heads, dim, dtype, is_fp32, fp8, norms = self
        projected = inputs.randn(tokens, (group + 2) * kv_heads, dim, dtype=FP32 if is_fp32 else dtype)
        arguments = dict(zip("qkv", projected.split([group * kv_heads, kv_heads, kv_heads], 1), strict=True))
        arguments |= {f"{side}_cache": inputs.randn(3, kv_heads, 6, dim, dtype=FP8 if fp8 else dtype) for side in "kv"}
        arguments |= {f"{side}_weight": inputs.randn(dim) for side in "qk" if norms}
        angles, slots = inputs.randn(tokens, dim // 2), torch.tensor([17, -1, 0, 7, 6], dtype=torch.int32)
        return arguments | {"cos": angles.cos(), "sin": angles.sin(), "slots": slots, "out_dtype": dtype}


def attention_cases():
    op = "qk_norm_rope_attention"
    for dtype, dim, fp8 in itertools.product(SIXTEEN_BIT, (64, 128, 256), (False, True)):
        yield case(op, [700, 1, 0, 130], 2, 1, dim, dtype, fp8=fp8)
        yield case(op, [333, 20], 6, 2, dim, dtype, page_size=None, fp8=fp8, norms=False, window=270)
    yield case(op, [2100], 1, 1, 128, page_size=256, eps=0.5)
    yield case(op, [9, 2], 3, 3, 64, page_size=1, window=1, max_keys=9)


def norm_cases():
    for dtype in SIXTEEN_BIT:
        for x, weight, out in itertools.product((FP32, dtype), repeat=3):
            yield case("rms_norm", (3,), 1032, x, weight, out_dtype=out)
    for rows, width in itertools.product((1, 37), (8, 72, 512, 576, 5120, 16384)):
        yield case("rms_norm", (rows,), width, weight=None, eps=0.5)


def rope_cases():
    for dtype, per_pair in itertools.product(SIXTEEN_BIT, (False, True)):
        yield case("rope_repeat", 2, 6, 2, 37, 64, dtype, table=(2,), per_pair=per_pair)
        yield case("rope_repeat", 2, 4, 2, 5, 256, dtype, table_dtype=dtype, per_pair=per_pair, repeat=False)
    yield case("rope_repeat", 1, 3, 3, 200, 16, v=False)


def swiglu_cases():
    for dtype in SIXTEEN_BIT:
        for x, out in itertools.product((FP32, dtype), repeat=2):
            yield case("swiglu", (3,), 1032, x, weights=True, out_dtype=out)
    for x in (*SIXTEEN_BIT, FP32):
        yield case("swiglu_fp8_quant", (5,), 1096, x, split=True, column_major_scales=True)
        yield case("swiglu_fp8_quant", (2, 3), 72, x, group_size=32, round_scale=True, weights=True)


FAMILIES = {
    "LeanGemm": gemm_cases,
    "LeanPlanesGemm": planes_cases,
    "LeanCacheWrite": cache_write_cases,
    "LeanAttention": attention_cases,
    "LeanRmsNorm": norm_cases,
    "LeanRopeRepeat": rope_cases,
    "LeanSwiglu": swiglu_cases,
}


def compiled_variants(vendor, family):
    symbols = toolchains.run("nm", "--demangle", emulator.device(vendor)._name).replace("fusedops::gpu::", "")
    return set(re.findall(rf"typeinfo name for ({family}<.*>)$", symbols, re.MULTILINE))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_variant_matches_float64(backend, launches, family):
    ran = set()
    for each in FAMILIES[family]():
        print(each)
        verify(each.op, each.make())
        (launch,) = launches()
        assert launch.family == family
        ran.add(launch.kernel)
    assert ran == compiled_variants(backend, family)


DECODE_ROWS = [1] * 5, True, 2
DELTA_CHECKS = {
    "LeanConvStep": [(check_conv, *DECODE_ROWS, channels, 4) for channels in (8, 1096)],
    "LeanDeltaStep": [(check_net, *DECODE_ROWS, 128, 128, dtype) for dtype in SIXTEEN_BIT],
    "LeanSigmoidGate": [(check_gate, 3, 1096, gates, dtype) for gates in (1, 1096) for dtype in SIXTEEN_BIT],
}


@pytest.mark.parametrize("family", DELTA_CHECKS)
def test_so_does_every_variant_of_a_delta_layer(backend, launches, family):
    for check, *arguments in DELTA_CHECKS[family]:
        check(*arguments)
    ran = launches()
    assert len(ran) == len(DELTA_CHECKS[family])
    assert {launch.kernel for launch in ran} == compiled_variants(backend, family)


# Hidden size, MLP or expert width, heads, KV heads and head size.
MODELS = {
    "Qwen3-0.6B": (1024, 3072, 16, 8, 128),
    "Qwen3-1.7B": (2048, 6144, 16, 8, 128),
    "Qwen3-4B": (2560, 9728, 32, 8, 128),
    "Qwen3-8B": (4096, 12288, 32, 8, 128),
    "Qwen3-14B": (5120, 17408, 40, 8, 128),
    "Qwen3-32B": (5120, 25600, 64, 8, 128),
    "Qwen3-30B-A3B": (2048, 768, 32, 4, 128),
    "Qwen3-235B-A22B": (4096, 1536, 64, 4, 128),
    "Llama-3.2-1B": (2048, 8192, 32, 8, 64),
    "Llama-3.2-3B": (3072, 8192, 24, 8, 128),
    "Llama-2-7B": (4096, 11008, 32, 32, 128),
    "Llama-3.1-8B": (4096, 14336, 32, 8, 128),
    "Llama-2-13B": (5120, 13824, 40, 40, 128),
    "Llama-3.1-70B": (8192, 28672, 64, 8, 128),
    "Llama-3.1-405B": (16384, 53248, 128, 8, 128),
    "SmolLM2-135M": (576, 1536, 9, 3, 64),
}


@pytest.mark.parametrize("model", MODELS)
def test_every_model_size_is_lean(backend, launches, real_chip, model):
    """The kernels are chosen but not run, so the weights need take no memory."""
    hidden, mlp, heads, kv_heads, dim = MODELS[model]
    with emulator.without_running(backend):
        for n, k in (((heads + 2 * kv_heads) * dim, hidden), (hidden, heads * dim), (hidden, mlp), (151_936, hidden)):
            fusedops.preshuffle_gemm(torch.empty(16, k, dtype=BF16), torch.empty(n, k, dtype=BF16), out_dtype=FP32)
        fusedops.swiglu_gemm(torch.empty(1, hidden, dtype=BF16), torch.empty(2 * mlp, hidden, dtype=BF16))
        fusedops.rms_norm(torch.empty(1, hidden), torch.empty(hidden), out_dtype=BF16)
        qk_norm_rope_attention(**inputs.attention_step([100], heads, kv_heads, dim))
    assert [launch.family for launch in launches()] == ["LeanGemm"] * 5 + ["LeanRmsNorm", "LeanAttention"]


@pytest.mark.parametrize(
    ("rows", "keys", "lean"), [(1, 16384, True), (16, 1024, True), (16, 4096, False), (128, 128, False)]
)
def test_large_attention_is_left_to_the_general_kernels(backend, launches, rows, keys, lean):
    arguments = inputs.attention_step([1] * rows, 32, 8, 128, max_keys=keys)
    arguments["block_table"] = arguments["block_table"].repeat(1, 2048)
    with emulator.chip_of(backend, 132), emulator.without_running(backend):
        qk_norm_rope_attention(**arguments)
    assert launches()[0].family == ("LeanAttention" if lean else "LeanCacheWrite")


@cases.parametrize(
    [
        case("preshuffle_gemm", (17,), 40, 64),
        case("preshuffle_gemm", (3,), 40, 60),
        case("preshuffle_gemm", (3,), 40, 64, "transposed"),
        case("preshuffle_gemm", (3,), 40, 64, x_dtype=FP8),
        case("out_proj_residual", (3,), 40, 64, residual=FP16),
        case("rms_norm", (2,), 16392),
        case("rms_norm", (2,), 64, BF16, FP16),
        case("rope_repeat", 1, 4, 2, 3, 64, interleaved=True),
        case("swiglu", (2,), 60),
        case("qk_norm_rope_attention", [20], 4, 2, 128, page_size=12),
        case("qk_norm_rope_attention", [20], 4, 2, 96),
    ]
)
def test_other_inputs_keep_the_general_kernels(launches, case):
    verify(case.op, case.make())
    assert not {launch.family for launch in launches()} & (FAMILIES.keys() - {"LeanCacheWrite"})


def test_bad_lengths_pages_and_slots_stay_inside_the_cache(launches):
    arguments = inputs.attention_step([16, 0], 4, 2, 64, page_size=8, max_keys=16)
    arguments["block_table"][0] = torch.tensor([0, 5, 0])
    for cache in (arguments["k_cache"], arguments["v_cache"]):
        cache.normal_()
    arguments["slots"][0] = 5 * 8 + 7
    bad = {"seq_lens": [2**30, -4], "block_table": [[-9, 2**30, 0], [99] * 3], "slots": [47, 48]}
    bad = {name: torch.tensor(values, dtype=torch.int32) for name, values in bad.items()}
    verify("qk_norm_rope_attention", arguments, lambda **good: qk_norm_rope_attention(**good | bad))
    assert [launch.family for launch in launches()] == ["LeanAttention"]


@pytest.mark.parametrize(("variable", "compiled_for", "overlaps"), [("", 90, True), ("0", 90, False), ("1", 80, False)])
def test_when_a_lean_kernel_may_overlap(backend, launches, monkeypatch, variable, compiled_for, overlaps):
    monkeypatch.setenv("FUSEDOPS_PDL", variable)
    original = emulator.device(backend).set_ptx_version(compiled_for)
    verify("rms_norm", inputs.norm((2,), 64))
    emulator.device(backend).set_ptx_version(original)
    assert [launch.overlaps for launch in launches()] == [overlaps and backend == "cuda"]


@pytest.mark.vendor("cuda")
@pytest.mark.parametrize("kind", ["packed", "frozen", "int4"])
def test_frozen_weights_are_loaded_before_the_wait(gpu, kind):
    """The emulator objects only if they are, since here the kernel just ahead has written them."""
    with torch.device(gpu):
        weight = inputs.make_weight(16, 64, kind, BF16)
    x = inputs.randn(1, 64, dtype=BF16).to(gpu)
    weight._operands()[0].add_(0)
    with pytest.raises(RuntimeError, match="before its wait, the kernel read"):
        fusedops.preshuffle_gemm(x, weight)


@pytest.mark.vendor("cuda")
def test_old_keys_are_loaded_before_the_wait(gpu):
    arguments = tree_map_only(torch.Tensor, lambda tensor: tensor.to(gpu), inputs.attention_step([9], 2, 1, 64))
    arguments["k_cache"].add_(0)
    with pytest.raises(RuntimeError, match="before its wait, the kernel read"):
        qk_norm_rope_attention(**arguments)
