"""e4m3fn conversions in integer and float arithmetic, since the 910B has no FP8 type. Codes are int8."""

import triton
import triton.language as tl

from fusedops.ops import fp8

from .releases import to_int8
from .tiles import at_least, at_most, const

FP8_MAX = const(fp8.FP8_MAX)


@triton.jit
def decode_finite(codes):
    """Returns fp16. A code shifted into fp16's fields reads as 2^-8 of its value, subnormals included."""
    bits = (codes.to(tl.int16) << 7) & ~0x4000  # Widening copied the sign into the exponent's top bit.
    return bits.to(tl.float16, bitcast=True) * 256


@triton.jit
def decode(codes):
    values = decode_finite(codes)
    return tl.where(tl.abs(values) > FP8_MAX, float("nan"), values)


@triton.jit
def encode(values):
    """Takes fp32. Rounds to nearest even, saturates and keeps NaN."""
    magnitude = at_most(tl.abs(values), FP8_MAX)
    exponent = at_least(magnitude, 2.0**-6).to(tl.int32, bitcast=True) & 0x7F800000
    # Adding a power of two 2^20 times as large leaves three bits of fraction, so the adder does the rounding.
    rounder = exponent + (20 << 23)
    eighths = (magnitude + rounder.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - rounder
    sign = (values.to(tl.int32, bitcast=True) >> 31) << 7
    codes = (sign + (exponent >> 20) - ((127 - 6) << 3) + eighths).to(tl.float32)
    return to_int8(tl.where(values == values, codes, 0x7F))
