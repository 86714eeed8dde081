// Conversions to and from the 8-bit and 4-bit formats, in registers. Widening is exact.
#pragma once

namespace fusedops::gpu {

constexpr float kFloat8Max = 448.0f;

#ifndef FUSEDOPS_NATIVE_FLOAT8
// To e4m3fn: rounds to nearest even, saturates, and keeps NaN.
FUSEDOPS_DEVICE uint32_t round_to_float8(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  const float magnitude = smaller(bit_cast<float>(bits & 0x7fffffff), kFloat8Max);
  // Adding 2^20 times the value's own power of two makes the adder round it to 3 mantissa bits.
  const uint32_t power = larger(bit_cast<uint32_t>(magnitude) & 0x7f800000, 121 << 23), shifter = power + (20 << 23);
  const uint32_t code = bit_cast<uint32_t>(magnitude + bit_cast<float>(shifter)) - shifter + (power >> 20) - (121 << 3);
  return (value == value ? code : 0x7f) | (bits >> 24 & 0x80);
}

FUSEDOPS_DEVICE uint32_t round_pair_to_float8(float first, float second) {
  return round_to_float8(first) | round_to_float8(second) << 8;
}
#endif

// Calls widen(pair) on eight bytes, two at a time. Each byte fills both halves of its 16 bits.
template <typename Widen>
FUSEDOPS_DEVICE Word widen_bytes(uint32_t low, uint32_t high, Widen widen) {
  return {{widen(pick_bytes<0x1100>(low, 0)), widen(pick_bytes<0x3322>(low, 0)), widen(pick_bytes<0x1100>(high, 0)),
           widen(pick_bytes<0x3322>(high, 0))}};
}

// e4m3's bits, moved under T's exponent, are the value divided by a power of two. That holds for subnormals too.
template <typename T, bool MayBeNan>
FUSEDOPS_DEVICE Word widen_float8(uint32_t low, uint32_t high) {
  return widen_bytes(low, high, [](uint32_t pair) {
    constexpr int kShift = kIsBFloat16<T> ? 4 : 1;
    constexpr uint32_t kFactor = kIsBFloat16<T> ? 0x7b807b80 : 0x5c005c00;  // 2^120 or 2^8
    const uint32_t magnitudes = pair & 0x7f007f00;
    uint32_t bits = (pair & 0x80008000) | magnitudes >> kShift;
    if constexpr (MayBeNan) {
      const uint32_t nans = (magnitudes + 0x01000100) & 0x80008000;
      bits |= nans - (nans >> kShift);
    }
    return multiply_pairs<T>(bits, kFactor);
  });
}

// An integer in the mantissa of 2^10 (fp16) or 2^7 (bf16) adds to it.
template <typename T>
constexpr uint32_t kMantissaCounts = kIsBFloat16<T> ? 0x43004300 : 0x64006400;

// bf16 has room for only seven bits, so the sign bit, which stands for -128, is widened apart and taken off.
template <typename T>
FUSEDOPS_DEVICE Word widen_int8(uint32_t low, uint32_t high) {
  return widen_bytes(low, high, [](uint32_t pair) {
    return subtract_pairs<T>((pair & 0x007f007f) | kMantissaCounts<T>, (pair & 0x00800080) | kMantissaCounts<T>);
  });
}

// Eight bytes, each below 128, less their zero point.
template <typename T>
FUSEDOPS_DEVICE Word widen_uint7(uint32_t low, uint32_t high, uint32_t zero_point) {
  const auto widen = [&](uint32_t pair) {
    return subtract_pairs<T>(pair, kMantissaCounts<T> + zero_point * 0x00010001);
  };
  return {{widen(pick_bytes<0x5150>(low, kMantissaCounts<T>)), widen(pick_bytes<0x5352>(low, kMantissaCounts<T>)),
           widen(pick_bytes<0x5150>(high, kMantissaCounts<T>)), widen(pick_bytes<0x5352>(high, kMantissaCounts<T>))}};
}

// Eight codes less their zero point. The first four are in the low nibbles.
template <typename T>
FUSEDOPS_DEVICE Word widen_uint4(uint32_t nibbles, uint32_t zero_point) {
  return widen_uint7<T>(nibbles & 0x0f0f0f0f, nibbles >> 4 & 0x0f0f0f0f, zero_point);
}

// Eight e2m1 codes in the same order. Each goes to the top of a byte, and from there under T's exponent, as e4m3 does.
template <typename T>
FUSEDOPS_DEVICE Word widen_e2m1(uint32_t nibbles) {
  return widen_bytes(nibbles << 4, nibbles, [](uint32_t pair) {
    constexpr int kShift = kIsBFloat16<T> ? 6 : 3;
    constexpr uint32_t kFactor = kIsBFloat16<T> ? 0x7e807e80 : 0x74007400;  // 2^126 or 2^14
    return multiply_pairs<T>((pair & 0x80008000) | (pair & 0x70007000) >> kShift, kFactor);
  });
}

}  // namespace fusedops::gpu
