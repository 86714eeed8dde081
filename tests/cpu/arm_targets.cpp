// Our Arm assembly, and after it an instruction that only the build's own flags allow.

#include <arm_neon.h>

#define FUSEDOPS_INLINE inline
using Ints = int32x4_t;
using Words = uint32x4_t;
using Vec = float32x4_t;

#include "cpu/isa/arm_instructions.h"

long use_each(Ints& ints, Vec& floats, Words a, Words b) {
  ints = NeonI8mm::add_byte_matrices(NeonDot::add_byte_dots(ints, a, b), a, b);
  floats = NeonBf16::add_pair_dots(floats, a, b);
  long vector_bytes = 16;
#ifdef __ARM_FEATURE_SVE
  asm("cntb %0" : "=r"(vector_bytes) : "w"(ints), "w"(floats));
#endif
  return vector_bytes;
}
