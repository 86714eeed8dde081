// Arm's dot products, and its i8mm and bf16 instructions, which processors since Armv8.6 have together.

#include "cpu/arm_instructions.h"
#include "cpu/gemm_dot.h"

// NEON has no dot product of 16-bit values, so each 12-bit code of x is cut into its top 8 bits and its low 4.
struct Int8ByteDots : Int8Weights {
  struct Products {
    Ints top, low;
  };
  static constexpr int kWeightFactor = 1;

  static FUSEDOPS_INLINE Words first_half(Words word) { return word; }
  static FUSEDOPS_INLINE Words second_half(Words word) { return word; }
  static FUSEDOPS_INLINE void add_product(Products& products, int half, Words word, Words x) {
    Ints& sums = half == 0 ? products.top : products.low;
    sums = NeonDot::add_byte_dots(sums, word, x);
  }
  // Takes the four inputs of one word, whose bytes hold them in the order 0, 2, 1, 3.
  static FUSEDOPS_INLINE void store_codes(Code* target, Words codes) {
    const Words ordered = {codes[0], codes[2], codes[1], codes[3]};
    store_8_bits(target, ordered >> 4 & 0xff);
    store_8_bits(target + 2, ordered & 0xf);
  }
  static FUSEDOPS_INLINE Ints total(Products products, uint32_t, Vec) { return products.top * 16 + products.low; }
};

inline const PackedKernel* i8mm_bf16_kernel(const GemmParams& p) {
  return is_bf16_by_bf16(p) ? &kPairKernel<NeonBf16> : integer_dot_kernel<Int8ByteDots, NeonI8mm>(p);
}

inline ExtendedTiles extended_tiles() {
  switch (instruction_set().extension) {
    case Extension::kNeonDot: return {integer_dot_kernel<Int8ByteDots, NeonDot>};
    case Extension::kNeonI8mmBf16: return {i8mm_bf16_kernel, nullptr, pair_probe<NeonBf16>, kPairDotTiles<NeonBf16>};
    default: return {};
  }
}
