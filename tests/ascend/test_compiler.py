"""Huawei's compiler, on the variants of each kernel that real models select. Nothing is executed here."""

import functools
import math
import re
from typing import NamedTuple

import pytest
import torch
from support import backends
from support.inputs import BF16, FP8, FP16, FP32

import fusedops
import kernels_ascend
from fusedops.weights import layout
from fusedops.weights.formats import FORMATS, WeightFormat
from kernels_ascend import tiling

from . import pretend_npu
from .toolchain import CompileError, compile_for_npu, specialise, to_linalg

ops = torch.ops.fusedops


class Model(NamedTuple):
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int = 128
    vocab: int = 151_936


MODELS = {
    "Qwen3-0.6B": Model(1024, 3072, 16, 8),
    "Qwen3-8B": Model(4096, 12288, 32, 8),
    "Qwen3-32B": Model(5120, 25600, 64, 8),
    "SmolLM2-135M": Model(576, 1536, 9, 3, 64, 49_152),
}
EXPERTS, EXPERT_HIDDEN, EXPERT_MLP, ROUTED = 128, 2048, 768, 8  # Qwen3-30B-A3B.
DECODE, PREFILL = 1, 512

# The weight's format and group; the dtype of x and its group.
OPERANDS = {
    "bf16": (WeightFormat.BFLOAT16, 0, BF16, None),
    "fp8": (WeightFormat.FP8, 0, BF16, None),
    "int8": (WeightFormat.INT8, 0, BF16, None),
    "int4": (WeightFormat.INT4, 32, BF16, None),
    "uint4": (WeightFormat.UINT4, 128, BF16, None),
    "mxfp4": (WeightFormat.MXFP4, 32, BF16, None),
    "Q4_K": (WeightFormat.Q4_K, 256, BF16, None),
    "Q6_K": (WeightFormat.Q6_K, 256, BF16, None),
    "int8 by int8": (WeightFormat.INT8, 0, torch.int8, 0),
    "fp8 blocks by fp8 groups": (WeightFormat.FP8, 128, FP8, 128),
}

_codes = {}  # By variant: many shapes select the same.


@pytest.fixture
def compiled():
    """While a test runs, each launch is compiled instead, and its code added to this list."""
    codes = []

    def execute(launch):
        kernel, programs, args, constants = launch
        source = specialise(kernel, args, constants).source
        if source.hash() not in _codes:
            _codes[source.hash()] = compile_for_npu(to_linalg(source))
        code = _codes[source.hash()]
        assert ("mma_tile" in code) == (programs == 0)
        # The compiler's way with what it cannot vectorise is a loop over single elements.
        assert all(math.prod(map(int, shape.split("x"))) <= 32 for shape in _scalar_buffers(code))
        codes.append(code)

    def run(op, args):
        return op.run_launcher(kernels_ascend.LAUNCHERS[op.name], *args)

    # This NPU has no cube cores, so the size of a grid tells which unit a launch has asked for.
    with backends.served_by(run, "npu"), pretend_npu.installed(execute, cube_cores=0, vector_cores=1):
        yield codes


def _scalar_buffers(code):
    return re.findall(r"memref\.(?:load|store) .* : memref<([\dx]+)x[a-z]", code)


def empty(*shape, dtype=BF16):
    """Never touched, so it takes no memory."""
    return torch.empty(shape, dtype=dtype)


def operands(kind, rows, n, k, *experts):
    """x and its scale, and the arguments that describe a packed weight."""
    weight_format, group, x_dtype, x_group = OPERANDS[kind]
    words = layout.for_device(weight_format, torch.device("cpu"))
    shape = (*experts, *words.shape(n, k))
    panels = words.arrange(empty(math.prod(shape), dtype=torch.int8), shape)
    scales = None
    if scale_dtypes := FORMATS[weight_format].scale_dtypes:
        scales = empty(
            *shape[:-2], FORMATS[weight_format].scale_count(k, group), 16, dtype=layout.bits_dtype(scale_dtypes[0])
        )
    x_scale = None if x_group is None else empty(rows, math.ceil(k / (x_group or k)), dtype=FP32)
    return (empty(rows, k, dtype=x_dtype), x_scale), (panels, scales, int(weight_format), n, k, group, True)


@pytest.mark.parametrize("rows", [DECODE, PREFILL])
@pytest.mark.parametrize("kind", OPERANDS)
def test_projections(compiled, kind, rows):
    def dense(n, k):
        x, weight = operands(kind, rows, n, k)
        return *x, None, *weight

    for hidden, mlp, heads, kv_heads, head_dim, vocab in MODELS.values():
        residual = empty(rows, hidden, dtype=FP32)
        ops.preshuffle_gemm(FP32, *dense((heads + 2 * kv_heads) * head_dim, hidden))
        ops.out_proj_residual(residual, None, *dense(hidden, heads * head_dim))
        ops.swiglu_gemm(0, None, None, *dense(2 * mlp, hidden))
        ops.down_proj_writeback(residual, None, *dense(hidden, mlp))
        ops.preshuffle_gemm(FP32, *dense(vocab, hidden))
    assert len(compiled) == 5 * len(MODELS)


@pytest.mark.parametrize("rows", [DECODE, PREFILL])
def test_bf16_operands_go_straight_to_the_cube_unit(compiled, rows):
    x, weight = operands("bf16", rows, 4096, 4096)
    ops.preshuffle_gemm(None, *x, None, *weight)
    ops.out_proj_residual(empty(rows, 4096, dtype=FP32), None, *x, None, *weight)
    alone, with_residual = (set(re.findall(r"call @(load_gm_to_ubuf|vadd)_\dd_(\w+)", code)) for code in compiled)
    assert not alone
    assert with_residual == {("load_gm_to_ubuf", "float"), ("vadd", "float")}


@pytest.mark.parametrize("tokens", [DECODE, PREFILL])
@pytest.mark.parametrize("kind", OPERANDS)
def test_experts(compiled, kind, tokens):
    for n, k in ((2 * EXPERT_MLP, EXPERT_HIDDEN), (EXPERT_HIDDEN, EXPERT_MLP)):
        x, weight = operands(kind, ROUTED * tokens, n, k, EXPERTS)
        ops.grouped_gemm(empty(EXPERTS, dtype=torch.int64), 0, None, *x, None, *weight)
    assert len(compiled) == 2


@pytest.mark.parametrize("normalize", [False, True])
def test_routing(compiled, normalize):
    x, logits = empty(PREFILL, EXPERT_HIDDEN), empty(PREFILL, EXPERTS, dtype=FP32)
    rows, weights, _, places = ops.route_tokens(x, logits, ROUTED, normalize)
    ops.combine_routes(empty(*x.shape, dtype=FP32), empty(*rows.shape, dtype=FP32), places, weights)
    assert len(compiled) == 3


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_expert_gradients(compiled, dtype):
    x, grad = (empty(ROUTED * PREFILL, width, dtype=dtype) for width in (EXPERT_HIDDEN, 2 * EXPERT_MLP))
    sizes = empty(EXPERTS, dtype=torch.int32)
    weight_grad = fusedops.grouped_gemm_wgrad(x, grad, sizes)
    fusedops.grouped_gemm(grad, weight_grad.mT, sizes)
    assert len(compiled) == 2


@pytest.mark.parametrize(("dtype", "cache_dtype"), [(BF16, BF16), (FP16, FP16), (FP32, FP32), (BF16, FP8), (FP32, FP8)])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_attention(compiled, head_dim, dtype, cache_dtype):
    scale = torch.ones(1) if cache_dtype == FP8 else None
    q, lengths = empty(4, 32, head_dim, dtype=dtype), empty(4, dtype=torch.int32)
    cache, pages = (empty(count, 8, size, head_dim, dtype=cache_dtype) for count, size in ((4, 4096), (128, 128)))
    decode = functools.partial(fusedops.flash_decode_attention, seq_lens=lengths, k_scale=scale, v_scale=scale)
    decode(q, pages, pages, block_table=empty(4, 32, dtype=torch.int32))
    decode(q, cache, cache, mask=empty(4, 4096, dtype=torch.bool), seq_starts=lengths)
    prefill = empty(PREFILL, 32, head_dim, dtype=dtype), pages, pages, empty(5, dtype=torch.int32), lengths
    fusedops.flash_varlen_attention(*prefill, block_table=empty(4, 32, dtype=torch.int32), k_scale=scale, v_scale=scale)
    assert len(compiled) == 6  # Each decode is split, and merged by a second kernel. Prefill has two kernels as well.


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope(compiled, interleaved):
    q, k, table = empty(1, 32, PREFILL, 128), empty(1, 8, PREFILL, 128), empty(PREFILL, 128, dtype=FP32)
    fusedops.rope_repeat(q, k, k, table, table, interleaved=interleaved)
    ops.rope_repeat_backward(q, q, q, table, table, None, interleaved, 8)
    q, k, slots = empty(4, 32, 128, dtype=FP32), empty(4, 8, 128, dtype=FP32), empty(4, dtype=torch.int64)
    options = {"positions": slots, "q_weight": empty(128), "k_weight": empty(128), "interleaved": interleaved}
    for cache_dtype in (BF16, FP8):
        caches = empty(2, 4, 8, 4096, 128, dtype=cache_dtype)
        fusedops.qk_norm_rope_cache(q, k, k, table[:, :64], table[:, :64], *caches, slots, **options)
    assert len(compiled) == 4


@pytest.mark.parametrize("dim", [128, 256])
def test_gated_delta_rule(compiled, dim):
    for rows in ((1, PREFILL), (4, DECODE)):
        q, v, g, state = (
            empty(*rows, 16, dim),
            empty(*rows, 32, dim),
            empty(*rows, 32),
            empty(rows[0], 32, dim, dim, dtype=FP32),
        )
        ops.gated_delta_rule(q, q, v, g, g, state, None, None, True, True)
    ops.gated_delta_rule_backward(q, q, v, g, g, state, None, None, True, v, state)
    assert len(compiled) == 6


def test_the_options_of_gemma_and_gpt_oss(compiled):
    tokens, hidden, experts = PREFILL, 2880, 32
    x, weight = operands("bf16", tokens, 2 * 6912, 1152)
    ops.swiglu_gemm(1, None, None, *x, None, *weight)
    fusedops.rms_norm(
        empty(tokens, 1152, dtype=FP32), empty(1152, dtype=FP32), residual=empty(tokens, 1152, dtype=FP32)
    )
    x, weight = operands("mxfp4", 4 * tokens, 2 * hidden, hidden, experts)
    sizes, bias = empty(experts, dtype=torch.int32), empty(experts, 2 * hidden, dtype=FP32)
    gate_up = ops.grouped_gemm(sizes, 0, FP32, *x, bias, *weight)
    y = fusedops.swiglu(gate_up, activation="gpt_oss", clamp=7.0, out_dtype=BF16)
    fusedops.swiglu_backward(gate_up, y, activation="gelu_tanh")
    pages, rows = empty(128, 8, 128, 64), (empty(5, dtype=torch.int32), empty(4, dtype=torch.int32))
    table, sinks = empty(4, 32, dtype=torch.int32), empty(64, dtype=FP32)
    fusedops.flash_varlen_attention(empty(tokens, 64, 64), pages, pages, *rows, block_table=table, sinks=sinks)
    assert len(compiled) == 7


def test_norms(compiled):
    for model in MODELS.values():
        fusedops.rms_norm(empty(PREFILL, model.hidden, dtype=FP32), empty(model.hidden), out_dtype=BF16)
    assert len(compiled) == len(MODELS)


@pytest.mark.parametrize("routed", [False, True])
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_swiglu(compiled, dtype, routed):
    x, grad = empty(PREFILL, 2 * 3072, dtype=dtype), empty(PREFILL, 3072, dtype=dtype)
    options, counts, scales = {}, {}, {}
    if routed:
        options = {
            "clamp": 7.0,
            "weights": empty(PREFILL, dtype=FP32),
            "expert_ends": empty(EXPERTS, dtype=torch.int32),
        }
        counts = {"clamp_counts": empty(4, dtype=torch.int64)}
        scales = {"group_size": 32, "round_scale": True, "packed_ue8m0": True, "column_major_scales": True}
    fusedops.swiglu(x, **options, **counts)
    fusedops.swiglu_fp8_quant(x, **options, **counts, **scales)
    fusedops.swiglu_backward(x, grad, recompute=True, **options)
    x_fp8 = fusedops.fp8_quant(x, scales.get("group_size", 128))
    fusedops.swiglu_fp8_quant_backward(*x_fp8, grad, recompute=True, **options, **scales)
    assert len(compiled) == 5


def test_a_tile_too_large_for_the_vector_core_is_refused(compiled, monkeypatch):
    monkeypatch.setattr(tiling, "NORM_ELEMENTS", 16 * tiling.NORM_ELEMENTS)
    with pytest.raises(CompileError, match="ub overflow"):
        fusedops.rms_norm(empty(PREFILL, 4096))


def test_a_tile_too_large_for_the_cube_core_is_refused(compiled, monkeypatch):
    monkeypatch.setattr(tiling, "GEMM_ROWS", 2 * tiling.GEMM_ROWS)
    with pytest.raises(CompileError, match="overflow"):
        fusedops.preshuffle_gemm(empty(4096, 256), empty(4096, 256))
