// The kernels for AVX-512 F, BW, DQ and VL. See avx2.cpp for why a pragma sets the target.
#ifdef __x86_64__

#include <immintrin.h>

#include "cpu/runtime.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl"))), \
                             apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
#endif

namespace fusedops::cpu::avx512 {

#define FUSEDOPS_VECTOR_BITS 512
constexpr int kLanes = 16;
constexpr int kRegisters = 32;

#include "cpu/isa/simd_types.h"
#include "cpu/isa/simd_avx512.h"
#include "cpu/kernels.h"
#include "cpu/isa/extensions_avx512.h"

}  // namespace fusedops::cpu::avx512

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

#endif
