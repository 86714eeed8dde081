// The kernels for AVX2, FMA and F16C. A pragma sets the target, rather than a flag, so that the standard
// library's inline functions are still compiled for any processor.
#ifdef __x86_64__

#include <immintrin.h>

#include "cpu/runtime.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c")
#endif

namespace fusedops::cpu::avx2 {

#define FUSEDOPS_VECTOR_BITS 256
constexpr int kLanes = 8;
constexpr int kRegisters = 16;

#include "cpu/isa/simd_types.h"
#include "cpu/isa/simd_avx2.h"
#include "cpu/kernels.h"
#include "cpu/isa/extensions_avx2.h"

}  // namespace fusedops::cpu::avx2

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

#endif
