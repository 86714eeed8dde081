// Arm's dot products, and its i8mm and bf16 instructions, which processors since Armv8.6 have together.

#include "cpu/isa/arm_instructions.h"
#include "cpu/gemm/dot.h"
#include "cpu/attention/pairs.h"

inline const PackedKernel* i8mm_bf16_kernel(const GemmParams& p) {
  return is_bf16_by_bf16(p) ? &kPairKernel<NeonBf16> : byte_dot_kernel<NeonI8mm>(p);
}

inline ExtendedTiles extended_tiles() {
  switch (instruction_set().extension) {
    case Extension::kNeonDot: return {byte_dot_kernel<NeonDot>};
    case Extension::kNeonI8mmBf16: return pair_tiles<NeonBf16>(i8mm_bf16_kernel);
    default: return {};
  }
}
