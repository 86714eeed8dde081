// The AVX-512 kernels for a processor with only AVX2. The compiler splits their vectors, and each intrinsic that they
// use runs as its AVX2 form on two halves.
#include <immintrin.h>

#include "cpu/runtime.h"
#include "emulated.h"

namespace {

template <int Half, typename Vector>
FUSEDOPS_INLINE auto half_of(Vector v) {
  if constexpr (sizeof v == 16) return _mm_srli_si128(v, 8 * Half);
  if constexpr (sizeof v == 32) return __builtin_shufflevector(v, v, 2 * Half, 2 * Half + 1);
  if constexpr (sizeof v == 64) {
    return __builtin_shufflevector((__m512i)v, (__m512i)v, 4 * Half, 4 * Half + 1, 4 * Half + 2, 4 * Half + 3);
  }
}

template <typename Half>
FUSEDOPS_INLINE auto join(Half low, Half high) {
  if constexpr (sizeof low == 16) return _mm256_set_m128i(high, low);
  if constexpr (sizeof low == 32) return __builtin_shufflevector((__m256i)low, (__m256i)high, 0, 1, 2, 3, 4, 5, 6, 7);
}

}  // namespace

#define BY_HALVES(Result, Half, intrinsic, ...)                                                \
  [](auto... v) FUSEDOPS_INLINE_LAMBDA {                                                       \
    return (Result)join(intrinsic((Half)half_of<0>(v)...), intrinsic((Half)half_of<1>(v)...)); \
  }(__VA_ARGS__)

FUSEDOPS_INLINE __m128i to_float16(__m256 v) { return _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
using LowBytes = uint8_t __attribute__((vector_size(16)));

#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(v, nearest) BY_HALVES(__m256i, __m256, to_float16, v)
#define _mm512_fmadd_ps(...) BY_HALVES(__m512, __m256, _mm256_fmadd_ps, __VA_ARGS__)
#define _mm512_max_ps(...) BY_HALVES(__m512, __m256, _mm256_max_ps, __VA_ARGS__)
#define _mm512_min_ps(...) BY_HALVES(__m512, __m256, _mm256_min_ps, __VA_ARGS__)
#define _mm512_cvtph_ps(...) BY_HALVES(__m512, __m128i, _mm256_cvtph_ps, __VA_ARGS__)
#define _mm512_cvtepu16_epi32(...) BY_HALVES(__m512i, __m128i, _mm256_cvtepu16_epi32, __VA_ARGS__)
#define _mm512_cvtepi8_epi32(...) BY_HALVES(__m512i, __m128i, _mm256_cvtepi8_epi32, __VA_ARGS__)
#define _mm512_maddubs_epi16(...) BY_HALVES(__m512i, __m256i, _mm256_maddubs_epi16, __VA_ARGS__)
#define _mm512_madd_epi16(...) BY_HALVES(__m512i, __m256i, _mm256_madd_epi16, __VA_ARGS__)
#define _mm512_shuffle_epi8(...) BY_HALVES(__m512i, __m256i, _mm256_shuffle_epi8, __VA_ARGS__)
#define _mm512_broadcast_i32x4(v) join(join(v, v), join(v, v))
#define _mm512_cvtepi32_epi8(v) __builtin_convertvector((__v16si)(v), LowBytes)

namespace fusedops::cpu::avx512 {

#define FUSEDOPS_VECTOR_BITS 512
constexpr int kLanes = 16;
constexpr int kRegisters = 32;

#include "cpu/isa/simd_types.h"
#include "cpu/isa/simd_avx512.h"
#include "cpu/kernels.h"
#include "cpu/isa/extensions_avx512.h"

}  // namespace fusedops::cpu::avx512
