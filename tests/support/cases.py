"""The table of cases that every backend runs."""

import functools
import inspect
from typing import NamedTuple

import pytest
import torch

from support import inputs, training_formulas
from support.inputs import BF16, FLOATS, FP8, FP16, FP32, PLANE_KINDS, WEIGHT_KINDS
from support.oracles import delta


class Case(NamedTuple):
    op: str
    make: functools.partial

    def fields(self):
        """The arguments of its maker by name, defaults included."""
        bound = inspect.signature(self.make.func).bind(*self.make.args, **self.make.keywords)
        bound.apply_defaults()
        return bound.arguments | self.make.keywords

    def __str__(self):
        parts = [*map(str, self.make.args), *(f"{k}={v}" for k, v in self.make.keywords.items())]
        return "-".join([self.op, *parts]).replace("torch.", "").replace(" ", "")


_MAKERS = {
    "preshuffle_gemm": inputs.gemm,
    "swiglu_gemm": inputs.gemm,
    "out_proj_residual": inputs.gemm,
    "down_proj_writeback": inputs.gemm,
    "grouped_gemm": inputs.grouped,
    "grouped_gemm_wgrad": inputs.wgrad,
    "flash_decode_attention": inputs.decode,
    "flash_varlen_attention": inputs.varlen,
    "qk_norm_rope_attention": inputs.attention_step,
    "gated_delta_rule": delta.rule_inputs,
    "rope_repeat": inputs.rope,
    "qk_norm_rope_cache": inputs.cache_write,
    "rms_norm": inputs.norm,
    "add_rms_norm": inputs.norm,
    "flash_attention": training_formulas.attention_inputs,
    "fused_experts": training_formulas.experts_inputs,
    "linear_cross_entropy": training_formulas.loss_inputs,
    "swiglu": inputs.swiglu,
    "swiglu_fp8_quant": inputs.swiglu,
    "swiglu_backward": inputs.swiglu,
    "swiglu_fp8_quant_backward": inputs.swiglu_fp8_backward,
    "fp8_quant": inputs.fp8_quant,
}


def case(op, *args, **kwargs):
    return Case(op, functools.partial(_MAKERS[op], *args, **kwargs))


def parametrize(cases):
    return pytest.mark.parametrize("case", list(cases), ids=str)


def gemm_cases():
    for kind in WEIGHT_KINDS:
        for dtype in FLOATS if kind in ("plain", "packed") else [BF16]:
            # Every tile height, then several tiles, then several row blocks.
            for rows in (1, 2, 3, 4, 5, 6, 7, 17, 101):
                yield case("preshuffle_gemm", (rows,), 291, 1061, kind, dtype, out_dtype=FP32)
        yield case("preshuffle_gemm", (2, 3), 48, 256, kind, bias=FP32)
        yield case("out_proj_residual", (9,), 70, 130, kind, FP16, bias=BF16, residual=FP32)
        yield case("out_proj_residual", (), 70, 130, kind, residual=BF16, out_dtype=FP32)
        yield case("down_proj_writeback", (1,), 200, 96, kind, residual=FP32)
        yield case("down_proj_writeback", (13,), 35, 300, kind, bias=FP16, residual=FP32, out=BF16)
        for x_dtype, x_group in ((FP8, None), (FP8, 128), (torch.int8, 32)):
            yield case("preshuffle_gemm", (3,), 40, 300, kind, x_dtype=x_dtype, x_group=x_group)
            yield case("down_proj_writeback", (8,), 40, 300, kind, x_dtype=x_dtype, x_group=x_group, residual=FP32)
        for rows, n, k in (((0,), 5, 8), ((2, 0), 5, 8), ((3,), 0, 8), ((3,), 5, 0), ((9,), 5, 0), ((1,), 1, 1)):
            yield case("out_proj_residual", rows, n, k, kind, bias=FP32, residual=BF16)
        yield case("preshuffle_gemm", (11,), 100, 192, kind, x_dtype=torch.int8, x_group=128)
        for x_group in (32, 128):
            yield case("preshuffle_gemm", (37,), 150, 256, kind, x_dtype=FP8, x_group=x_group)
    for kind in ("plain", "packed", "transposed"):
        for rows in (16, 40, 150):
            yield case("out_proj_residual", (rows,), 160, 328, kind, FP16, residual=FP16)
    for kind in ("plain", "packed", "int4"):
        yield case("out_proj_residual", (70_000,), 3, 5, kind, residual=FP32)
        yield case("preshuffle_gemm", (200,), 20, 9728, kind, out_dtype=FP32)


def plane_cases():
    """Each kind meets streams, blocks of rows and fp32. The rarer paths take turns among the kinds."""
    for index, kind in enumerate(PLANE_KINDS):
        for rows in (1, 2, 21):
            yield case("preshuffle_gemm", (rows,), 150, 1061, kind, FP16 if rows == 2 else BF16, out_dtype=FP32)
        yield case("out_proj_residual", (5,), 35, 300, kind, FP32, bias=BF16, residual=FP32)
        yield [
            case("swiglu_gemm", (3,), 2 * 83, 300, kind, bias=FP32, out_dtype=FP32),
            case("swiglu_gemm", (70,), 2 * 21, 136, kind, FP16),
            case("grouped_gemm", [70, 0, 1, 33], 40, 300, kind, spare_rows=1, bias=FP32),
            case("preshuffle_gemm", (3,), 40, 300, kind, x_dtype=FP8, x_group=128),
            case("down_proj_writeback", (8,), 40, 300, kind, x_dtype=torch.int8, residual=FP32),
            case("grouped_gemm", [2, 0, 1], 40, 136, kind, x_dtype=torch.int8, x_group=32),
            case("out_proj_residual", (3,), 5, 0, kind, residual=BF16),
        ][index % 7]


GATINGS = ({"activation": "gelu_tanh"}, {"activation": "gpt_oss", "clamp": 7.0})


def swiglu_gemm_cases():
    op = "swiglu_gemm"
    for kind in WEIGHT_KINDS:
        # The ups start on a panel, on an odd row within one, and within the gates' own panel.
        for rows, n, k in ((1, 96, 256), (5, 2 * 83, 300), (13, 2 * 21, 136), (40, 2 * 75, 130), (3, 6, 64)):
            yield case(op, (rows,), n, k, kind, bias=FP32, out_dtype=FP32)
        yield case(op, (2, 3), 64, 72, kind, FP16)
        yield case(op, (4,), 2 * 37, 256, kind, x_dtype=FP8, x_group=128)
        for rows, n, k in (((0,), 6, 8), ((3,), 0, 8), ((3,), 6, 0), ((), 2, 1)):
            yield case(op, rows, n, k, kind, bias=BF16)
    for kind in ("plain", "packed", "transposed", "int8"):
        yield case(op, (101,), 2 * 530, 72, kind, FP32, bias=FP16)
        yield case(op, (110,), 2 * 70, 72, kind)
    for gating in GATINGS:
        for rows, kind, dtype in ((3, "packed", BF16), (20, "int4", BF16), (40, "plain", BF16), (5, "packed", FP32)):
            yield case(op, (rows,), 2 * 40, 32, kind, dtype, bias=FP32, **gating)


def grouped_cases():
    op, many = "grouped_gemm", [0, 2, 0, 0, 1] * 30
    for kind in (*WEIGHT_KINDS, "transposed"):
        yield case(op, [2, 0, 1], 40, 136, kind, spare_rows=1)
        yield case(op, [70, 0, 1, 133, 17], 150, 300, kind, FP16, index=torch.int64, out_dtype=FP32)
        yield case(op, [3, 20, 0, 9, 4], 35, 72, kind, group_offset=1, served=3, spare_rows=2, x_dtype=FP8, x_group=32)
    for kind in ("fp8", "int8 blocks", "int4", "uint4 given", "mxfp4"):
        yield case(op, [2, 0, 11], 40, 136, kind, FP32)
    for dtype in FLOATS:
        yield case(op, many, 20, 40, "plain", dtype, spare_rows=40)
        yield case(op, [600, 700], 8, 1100, "packed", dtype)
        yield case("grouped_gemm_wgrad", [70, 0, 1, 300], 150, 300, dtype, spare_rows=3, out_dtype=FP32)
        yield case("grouped_gemm_wgrad", many, 9, 7, dtype, index=torch.int32)
    # Few rows for each weight, many, a K that a GPU splits, fp32, and nothing but the bias.
    for sizes, k, kind, dtype in (
        ([2, 3, 0, 1], 64, "mxfp4", BF16), ([5, 70, 0, 90], 72, "plain", BF16), ([1, 30, 9, 40], 4200, "int8", FP16),
        ([2, 3, 0, 9], 40, "packed", FP32), ([2, 3, 0, 1], 0, "packed", BF16),
    ):  # fmt: skip
        yield case(
            op, sizes, 37, k, kind, dtype, bias=FP32 if k % 32 == 0 else dtype, group_offset=1, served=3, spare_rows=2
        )
    for sizes, n, k in (([], 5, 8), ([0, 0], 5, 8), ([2, 1], 0, 8), ([2, 1], 5, 0)):
        for spare_rows in (0, 2):
            yield case(op, sizes, n, k, spare_rows=spare_rows)
            yield case("grouped_gemm_wgrad", sizes, n, k, spare_rows=spare_rows)


def attention_cases():
    op = "flash_decode_attention"
    for dtype in FLOATS:
        yield case(op, [0, 1, 37, 1100], 4, 2, 128, dtype, return_lse=True)
        yield case(op, [700, 9, 30], 6, 2, 64, dtype, starts=[150, 9, 40], page_size=16, return_lse=True)
        yield case(op, [600, 33], 4, 4, 20, dtype, masked=True, scale=0.3)
        yield case(op, [530, 2], 8, 2, 72, dtype, fp8=True, masked=True, page_size=7, return_lse=True)
    for heads, kv_heads, dim in ((40, 8, 80), (28, 4, 96), (64, 1, 224), (3, 1, 256), (2, 1, 1), (0, 2, 8)):
        yield case(op, [45, 6], heads, kv_heads, dim)
    yield case(op, [75, 1, 300], 14, 2, 128, masked=True, return_lse=True)
    for dtype, lengths in ((BF16, [0, 1, 37, 1100]), (FP32, [0, 20])):
        yield case(op, lengths, 6, 2, 64, dtype, sinks=True, return_lse=True)
    yield case(op, [], 4, 2, 16, return_lse=True)
    yield case(op, [3] * 300, 1, 1, 2, FP32)


def varlen_cases():
    op, mixed = "flash_varlen_attention", [(1, 300), (0, 9), (37, 37), (3, 70), (0, 0), (20, 150), (1, 1)]
    for dtype in FLOATS:
        yield case(op, mixed, 4, 2, 64, dtype, padding=19, return_lse=True)
        yield case(op, mixed, 6, 2, 24, dtype, page_size=16, window=30, scale=0.3, bounded=True)
        yield case(op, [(50, 120), (1, 40)], 5, 1, 72, dtype, page_size=7, fp8=True, window=1, return_lse=True)
    for heads, kv_heads, dim in ((40, 2, 16), (1, 1, 256), (2, 1, 1), (0, 2, 8)):
        yield case(op, [(18, 45), (2, 6)], heads, kv_heads, dim, fp8=True)
    yield case(op, mixed, 4, 2, 64, padding=3, window=30, sinks=True, return_lse=True)
    yield case(op, [(140, 150)], 4, 2, 16, FP16, padding=3, sinks=True, bounded=True)
    yield case(op, [(70, 101)], 2, 1, 21)
    yield case(op, [(150, 700)], 2, 1, 128, window=400, page_size=128)
    yield case(op, [(row % 3, 2 + row % 5) for row in range(70)], 2, 2, 8, padding=1)
    yield case(op, [], 4, 2, 16, padding=3, return_lse=True)
    yield case(op, [(0, 5)], 4, 2, 16)


def attention_step_cases():
    op = "qk_norm_rope_attention"
    for dtype in FLOATS:
        yield case(op, [1, 0, 150], 4, 2, 128, dtype, eps=0.1)
        yield case(op, [40, 19], 3, 1, 64, dtype, page_size=None, fp8=True, norms=False, window=20)
    yield case(op, [9, 30], 6, 2, 24, page_size=7, max_keys=30)
    yield case(op, [300, 0, 5], 4, 2, 64, sinks=True, scale=0.2)
    yield case(op, [], 4, 2, 64)


def delta_cases():
    op, normalized = "gated_delta_rule", {"use_qk_l2norm_in_kernel": True}
    for dtype in FLOATS:
        yield case(op, [1, 1, 1], 2, 4, 128, 128, dtype, state=True, **normalized)
        yield case(op, [71, 71], 2, 4, 24, 40, dtype, state=True, scale=0.7)
    yield case(op, [100, 0, 1, 37, 5], 1, 3, 20, 9, FP32, packed=True, padding=3, state=True, **normalized)
    yield case(op, [130], 1, 1, 128, 128, FP32, decay=1e-3, output_final_state=True, **normalized)
    yield case(op, [40], 1, 1, 256, 256, FP32, decay=30, state=True)
    yield case(op, [1], 1, 2, 256, 7, FP32)
    yield case(op, [9] * 40, 1, 1, 1, 1, FP32)
    for lengths, packed in (([0, 0], False), ([], False), ([], True)):
        yield case(op, lengths, 1, 2, 8, 8, packed=packed, padding=2, state=True)


def rope_cases():
    for dtype in FLOATS:
        for interleaved in (False, True):
            for per_pair in (False, True):
                style = {"interleaved": interleaved, "per_pair": per_pair}
                yield case("rope_repeat", 2, 6, 2, 37, 64, dtype, table=(2,), table_dtype=dtype, **style)
                yield case("rope_repeat", 2, 4, 4, 5, 41, dtype, table=(1,), rotary_dim=22, **style)
                yield case("qk_norm_rope_cache", 9, 4, 2, 44, dtype, dtype, dtype, rotary_dim=36, **style)
        yield case("qk_norm_rope_cache", 40, 16, 8, 128, FP32, dtype, positions=True, eps=0.1)
        yield case("qk_norm_rope_cache", 7, 5, 1, 80, dtype, FP8)
    yield case("rope_repeat", 1, 28, 4, 3, 96, v=False)
    yield case("rope_repeat", 1, 10, 4, 3, 16, repeat=False)
    yield case("rope_repeat", 1, 2, 1, 3, 8, rotary_dim=0)
    yield case("rope_repeat", 1, 2, 1, 70_000, 2)
    yield case("rope_repeat", 0, 4, 2, 3, 8)
    yield case("rope_repeat", 2, 4, 2, 0, 8)
    yield case("qk_norm_rope_cache", 6, 4, 2, 16, norms=None, out_dtype=FP32)
    yield case("qk_norm_rope_cache", 0, 4, 2, 16)


ROW_SHAPES = (((5,), 3420), ((2,), 9728), ((70_000,), 3), ((2, 3), 64), ((), 7), ((0,), 16), ((3,), 0))
ROUTED = {"weights": True, "experts": [3, 3, 9, 14], "clamp": 4.0}
SCALE_OPTIONS = (
    {"group_size": 32},
    {"round_scale": True},
    {"column_major_scales": True},
    {"group_size": 32, "round_scale": True, "packed_ue8m0": True},
    {"round_scale": True, "packed_ue8m0": True, "column_major_scales": True},
)


def row_cases():
    for rows, width in ROW_SHAPES:
        for op in ("rms_norm", "swiglu", "swiglu_fp8_quant", "fp8_quant"):
            yield case(op, rows, width)
        yield case("add_rms_norm", rows, width, residual=BF16)
        yield case("swiglu_backward", rows, width, grad=BF16, weights=True)
    for dtype in FLOATS:
        yield case("rms_norm", (40,), 1030, dtype, FP32, eps=0.5, out_dtype=BF16)
        yield case("rms_norm", (3,), 128, dtype, None, out_dtype=FP32)
        yield case("swiglu", (17,), 700, dtype, counts=True, **ROUTED)
        yield case("swiglu", (3,), 70, dtype, split=True, routed_scale=0.5, out_dtype=FP32)
        yield case("swiglu_fp8_quant", (17,), 700, dtype, split=True, counts=True, **ROUTED)
        yield case("swiglu_backward", (17,), 700, dtype, grad=dtype, recompute=True, **ROUTED)
        yield case("fp8_quant", (9,), 700, dtype)
    for options in SCALE_OPTIONS:
        yield case("fp8_quant", (17,), 700, **options)
        yield case("swiglu_fp8_quant", (17,), 700, **ROUTED, **options)
        yield case("swiglu_fp8_quant_backward", (17,), 384, recompute=True, **ROUTED, **options)
    for gating in GATINGS:
        yield case("swiglu", (3,), 704, FP32, weights=True, **gating)
        yield case("swiglu", (17,), 700, **ROUTED | gating)
        yield case("swiglu_fp8_quant", (3,), 256, **gating)
        yield case("swiglu_backward", (17,), 700, FP32, grad=FP32, recompute=True, **ROUTED | gating)
    yield case("swiglu_fp8_quant_backward", (5,), 128, **GATINGS[0])
    yield case("rms_norm", (3,), 1152, FP32, FP32, residual=FP32)
    yield case("rms_norm", (2, 3), 9731, residual=BF16)
    yield case("rms_norm", (5,), 64, FP16, None, residual=BF16, out_dtype=FP16)
    yield case("add_rms_norm", (40,), 1030, FP16, None, residual=FP32, eps=0.5, out_dtype=FP32)
    yield case("swiglu", (5,), 8, experts=[])
    yield case("swiglu_fp8_quant_backward", (2, 3), 128)
    yield case("swiglu_fp8_quant_backward", (0,), 128)


CASES = [
    *gemm_cases(),
    *plane_cases(),
    *swiglu_gemm_cases(),
    *grouped_cases(),
    *attention_cases(),
    *varlen_cases(),
    *attention_step_cases(),
    *delta_cases(),
    *rope_cases(),
    *row_cases(),
]


def training_cases():
    """For the ops that some backend composes of others. test_training_ops.py checks each with its gradients."""
    op = "flash_attention"
    for dtype in FLOATS:
        yield case(op, 3, 4, 2, 70, 70, 64, dtype, causal=True)
        yield case(op, 2, 2, 2, 37, 101, 24, dtype, mask="random", sinks=True, scale=0.3)
    yield case(op, 3, 3, 3, 50, 50, 32, FP32, mask="padding")
    yield case(op, 1, 6, 1, 20, 150, 21, FP32, causal=True, window=60)
    yield case(op, 1, 1, 1, 130, 90, 256, FP32, causal=True)
    yield case(op, 1, 2, 1, 120, 120, 16, FP32, window=7, lengths=[30, 0, 1, 80])
    yield case(op, 1, 2, 2, 120, 120, 1, FP32, causal=True, sinks=True, lengths=[65, 55])
    yield case(op, 4, 2, 2, 1, 9, 8, FP32)
    for sizes in ((0, 2, 1, 3, 3), (1, 2, 1, 0, 3), (1, 2, 1, 3, 0), (1, 0, 1, 3, 3)):
        yield case(op, *sizes, 8, FP32)
    op = "fused_experts"
    yield case(op, 19, 5, 3, 40, 24, "plain", FP32, bias=True, activation="gpt_oss", clamp=2.0)
    yield case(op, 1, 8, 2, 64, 32, "plain", BF16)
    yield case(op, 50, 2, 2, 64, 32, "int8", BF16, activation="gelu_tanh")
    yield case(op, 0, 2, 2, 8, 8, "packed", FP32)
    op = "linear_cross_entropy"
    yield case(op, (2, 200), 131, 40)
    yield case(op, (9,), 70, 32, "plain", BF16, reduction="sum", ignore_index=3)
    yield case(op, (2, 5), 70, 33, "plain", FP32, reduction="none")
    yield case(op, (60,), 70, 160, "int8", BF16)
    yield case(op, (), 5, 8, "packed", FP32, reduction="none")
    yield case(op, (0,), 5, 8, reduction="sum")
    yield case(op, (2, 20), 70, 32, bias=True, label_smoothing=0.2, logit_scale=1.7, softcap=2.0)
    yield case(op, (11,), 70, 32, "plain", BF16, bias=True, logit_scale=-0.5, reduction="sum")
    yield case(op, (11,), 33, 24, "packed", FP32, bias=True, softcap=0.7, reduction="none")
    yield case(op, (11,), 33, 32, "int8", BF16, label_smoothing=1.0, reduction="none")


def traced_cases(rows):
    """A small case for each op and each of its paths through Python, at a given number of rows."""
    return [
        case("preshuffle_gemm", (rows,), 40, 72, "plain", bias=FP32, out_dtype=FP32),
        case("preshuffle_gemm", (rows,), 40, 300, "int4", x_dtype=FP8, x_group=128),
        case("swiglu_gemm", (rows,), 44, 72, bias=FP32, **GATINGS[1]),
        case("out_proj_residual", (2, rows), 40, 72, residual=FP32),
        case("down_proj_writeback", (rows,), 40, 72, residual=FP32),
        case("down_proj_writeback", (rows,), 40, 72, "fp8", residual=FP32, out=BF16),
        case("grouped_gemm", [rows, 0, 4], 40, 72, "plain", bias=FP32),
        case("grouped_gemm", [1, rows, 3, 0], 40, 72, "int8", group_offset=1, served=2),
        case("grouped_gemm_wgrad", [rows, 0, 4], 40, 72),
        case("flash_decode_attention", [9 + rows] * rows, 12, 4, 16, masked=True, sinks=True, return_lse=True),
        case("flash_decode_attention", [19] * rows, 12, 4, 16, page_size=8, fp8=True, starts=[2] * rows),
        case(
            "flash_varlen_attention",
            [(rows, 19), *[(1, 9)] * rows],
            12,
            4,
            16,
            page_size=8,
            window=rows + 1,
            bounded=True,
        ),
        case("gated_delta_rule", [rows, 30], 2, 6, 16, 24, packed=True, state=True),
        case("rope_repeat", 2, 12, 4, rows, 16),
        case("rope_repeat", rows, 12, 4, 9, 16, rotary_dim=8, per_pair=True, repeat=False),
        case("qk_norm_rope_cache", rows, 12, 4, 16, positions=True),
        case("qk_norm_rope_cache", rows, 12, 4, 16, cache=FP8),
        case("rms_norm", (rows,), 72, residual=FP32),
        case("add_rms_norm", (rows,), 72, residual=FP32),
        case("swiglu", (rows,), 72, counts=True, clamp=2.0, weights=True, experts=[1, 5]),
        case("swiglu_fp8_quant", (rows,), 200, split=True, column_major_scales=True),
        case("swiglu_backward", (rows,), 72, grad=BF16, weights=True, recompute=True),
        case("swiglu_fp8_quant_backward", (rows,), 128, round_scale=True, packed_ue8m0=True),
        case("fp8_quant", (rows,), 200),
    ]
