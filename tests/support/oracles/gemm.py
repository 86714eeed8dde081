"""The dense and grouped GEMMs in float64."""

import math

import torch

import fusedops
from fusedops.gpu import TABLES
from fusedops.weights.frozen_rows import FrozenRows
from support.inputs import BF16, FP16, FP32
from support.oracles import bounds
from support.oracles.bounds import FP32_ERROR, MATRIX_UNIT_ERROR, assert_close, spread
from support.oracles.swiglu import gated


def real_weight(weight):
    if isinstance(weight, FrozenRows):
        return (weight._look_up(torch.arange(weight.shape[0])) if weight.quant else weight._values).double()
    return (weight.dequantize() if isinstance(weight, fusedops.PackedWeight) else weight).double()


def product(x, x_scale, w, quant):
    """Returns x @ w.T and its magnitude."""
    real_x, k = x.double(), x.shape[-1]
    if x_scale is not None:
        group = next(
            g for g in (max(k, 1), 128, 32) if x_scale.shape[-1] in (math.ceil(k / g), math.ceil(max(k, 1) / g))
        )
        real_x = real_x * spread(x_scale, group, k)
    magnitude = real_x.abs() @ w.abs().T * (MATRIX_UNIT_ERROR if bounds.on_accelerator else 1)
    if quant not in (None, "fp8") and k and not bounds.on_accelerator and x.dtype != torch.int8:
        # The kernel rounds each group of 128 inputs to 8 bits, in steps that come from the second largest.
        groups = torch.nn.functional.pad(real_x.abs(), (0, -k % 128)).unflatten(-1, (math.ceil(k / 128), 128))
        steps = spread(groups.topk(2).values[..., 1], 128, k) / 127 * (1 + 2**-15)
        magnitude = magnitude + (steps / 2) @ w.abs().T / FP32_ERROR
    if quant == "uint4":
        magnitude = 3 * magnitude  # The kernels use 20 bits of an fp32 scale.
    return real_x @ w.T, magnitude


def operand_roundings(x, x_scale, weight, table="gemm"):
    """How many times a GPU may round an operand to 16 bits: for many rows, those whose scales change along K."""
    if not bounds.on_gpu or x.dtype == FP32:
        return 0
    rows, packed = math.prod(x.shape[:-1]), isinstance(weight, fusedops.PackedWeight)
    has_groups = packed and weight._description[3] > 0
    # A real GPU's timing may choose any entry above 16 rows. The Hopper GEMM also rounds a 4-bit weight's scale.
    if TABLES[table].forced or (rows > 16 and torch.cuda.is_available()):
        return (x_scale is not None and x_scale.shape[-1] > 1) + 2 * has_groups
    if table != "gemm" or rows < (17 if not packed else 257 if weight.quant else 128):
        return 0
    return (x_scale is not None and x_scale.shape[-1] > 1) + has_groups


def rounding_factor(x, x_scale, weight, table="gemm"):
    """By which those roundings widen a product's magnitude."""
    rounding = operand_roundings(x, x_scale, weight, table) * torch.finfo(FP16 if x.dtype == FP16 else BF16).eps / 2
    return 1 + rounding / (MATRIX_UNIT_ERROR * FP32_ERROR)


def dense_product(x, x_scale, weight, *addends):
    expected, magnitude = product(x, x_scale, real_weight(weight), getattr(weight, "quant", None))
    magnitude = magnitude * rounding_factor(x, x_scale, weight)
    for term in addends:
        if term is not None:
            expected, magnitude = expected + term.double(), magnitude + term.double().abs()
    return expected, magnitude


def gemm(run, x, weight, residual=None, out=None, x_scale=None, bias=None, out_dtype=None):
    expected, magnitude = dense_product(x, x_scale, weight, bias, residual)
    like = next(t for t in (out, residual, x) if t is not None)
    result = run()
    assert_close(result, expected, out_dtype or (like.dtype if like.element_size() > 1 else BF16), magnitude)
    if getattr(weight, "quant", None) and expected.numel() >= 64:
        assert (result.double() - expected).norm() <= 2e-2 * expected.norm()
    return result


def swiglu_gemm(run, x, weight, x_scale=None, bias=None, out_dtype=None, **gating):
    dtype, (sums, magnitude) = (
        out_dtype or (x.dtype if x.element_size() > 1 else BF16),
        dense_product(x, x_scale, weight, bias),
    )
    if (
        bounds.on_gpu and dtype != FP32 and math.prod(x.shape[:-1]) > 16
    ):  # The vendor's route may round the gate and up.
        magnitude = (
            magnitude + (sums - (0 if bias is None else bias.double())).abs() * torch.finfo(dtype).eps / 2 / FP32_ERROR
        )
    (gate, up), (gate_size, up_size) = sums.tensor_split(2, -1), magnitude.tensor_split(2, -1)
    silu, up, _ = gated(gate, up, **gating)
    # The slope of each activation is at most 1.13.
    carried = 1.13 * gate_size * (up.abs() + FP32_ERROR * up_size) + silu.abs() * up_size
    result = run()
    assert_close(result, silu * up, dtype, carried + (silu * up).abs())
    if result.numel() >= 64:
        assert (result.double() - silu * up).norm() <= (0.1 if gating.get("clamp") else 3e-2) * (silu * up).norm()


def down_proj_writeback(run, residual, out=None, **arguments):
    assert gemm(run, residual=residual, out=out, **arguments) is (residual if out is None else out)


def row_slices(group_sizes):
    ends = group_sizes.cumsum(0).tolist()
    return [slice(end - size, end) for end, size in zip(ends, group_sizes.tolist(), strict=True)]


def grouped_gemm(run, x, weight, group_sizes, x_scale=None, bias=None, group_offset=0, out_dtype=None):
    expected, magnitude = torch.zeros(2, len(x), weight.shape[1], dtype=torch.float64)
    biases = torch.zeros(weight.shape[:2]) if bias is None else bias
    for w, b, rows in zip(real_weight(weight), biases, row_slices(group_sizes)[group_offset:], strict=False):
        scales = None if x_scale is None else x_scale[rows]
        expected[rows], magnitude[rows] = product(x[rows], scales, w, getattr(weight, "quant", None))
        expected[rows], magnitude[rows] = expected[rows] + b, magnitude[rows] + b.abs()
    magnitude = magnitude * rounding_factor(x, x_scale, weight, "grouped_gemm")
    assert_close(run(), expected, out_dtype or (x.dtype if x.element_size() > 1 else BF16), magnitude)


def grouped_gemm_wgrad(run, x, grad, group_sizes, out_dtype=None):
    expected, magnitude = torch.zeros(2, len(group_sizes), grad.shape[1], x.shape[1], dtype=torch.float64)
    for group, rows in enumerate(row_slices(group_sizes)):
        expected[group], magnitude[group] = product(grad[rows].T, None, x[rows].T.double(), None)
    assert_close(run(), expected, out_dtype or x.dtype, magnitude)


preshuffle_gemm = out_proj_residual = gemm
