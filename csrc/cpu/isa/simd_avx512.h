// The primitives of simd_portable.h, which documents them, in AVX-512.

using HalfVec = float __attribute__((vector_size(32)));
using Halves = int16_t __attribute__((vector_size(32)));

FUSEDOPS_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
FUSEDOPS_INLINE Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
FUSEDOPS_INLINE Vec min(Vec a, Vec b) { return _mm512_min_ps(a, b); }

FUSEDOPS_INLINE Vec swap_pairs(Vec v) {
  return __builtin_shufflevector(v, v, 1, 0, 3, 2, 5, 4, 7, 6, 9, 8, 11, 10, 13, 12, 15, 14);
}

FUSEDOPS_INLINE Quad sum_each(Vec a, Vec b, Vec c, Vec d) {
  const auto fold = [](Vec v) FUSEDOPS_INLINE_LAMBDA -> HalfVec {
    return __builtin_shufflevector(v, v, 0, 1, 2, 3, 4, 5, 6, 7) +
           __builtin_shufflevector(v, v, 8, 9, 10, 11, 12, 13, 14, 15);
  };
  const HalfVec abcd = _mm256_hadd_ps(_mm256_hadd_ps(fold(a), fold(b)), _mm256_hadd_ps(fold(c), fold(d)));
  return _mm256_castps256_ps128(abcd) + _mm256_extractf128_ps(abcd, 1);
}

FUSEDOPS_INLINE Vec load(const BFloat16* source) {
  return (Vec)((Words)_mm512_cvtepu16_epi32(load_bits<__m256i>(source)) << 16);
}

FUSEDOPS_INLINE Vec load(const Float16* source) { return _mm512_cvtph_ps(load_bits<__m256i>(source)); }

FUSEDOPS_INLINE Vec load(const int8_t* source) {
  return __builtin_convertvector((Ints)_mm512_cvtepi8_epi32(load_bits<__m128i>(source)), Vec);
}

FUSEDOPS_INLINE Vec load(const Float8* source) {
  const Halves halves = ((Halves)_mm256_cvtepi8_epi16(load_bits<__m128i>(source)) << 7) & ~0x4000;
  const Halves nan_bit = (halves + 0x80) & 0x4000;  // Only the NaN code carries this far.
  return _mm512_cvtph_ps((__m256i)(halves | nan_bit)) * 256.0f;
}

FUSEDOPS_INLINE void load_panel_over_256(const Float8* pairs, bool second, Vec (&panel)[kPanelVectors]) {
  const __m256i codes = load_bits<__m256i>(pairs);
  const __m256i shifted = second ? _mm256_srai_epi16(codes, 1) : _mm256_maddubs_epi16(_mm256_set1_epi16(128), codes);
  panel[0] = _mm512_cvtph_ps(shifted & _mm256_set1_epi16(0xbf80));
}

FUSEDOPS_INLINE void store(Float16* target, Vec v) {
  store_bits(target, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}
FUSEDOPS_INLINE void store_16_bits(void* target, Words v) { store_bits(target, __builtin_convertvector(v, Halves)); }
FUSEDOPS_INLINE void store_8_bits(void* target, Words v) { store_bits(target, _mm512_cvtepi32_epi8((__m512i)v)); }

FUSEDOPS_INLINE Shorts multiply_byte_pairs(Words small, Words signed_bytes) {
  return (Shorts)_mm512_maddubs_epi16((__m512i)small, (__m512i)signed_bytes);
}

FUSEDOPS_INLINE Ints multiply_short_pairs(Words a, Words b) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }

FUSEDOPS_INLINE Words look_up_bytes(const uint8_t (&table)[16], Words indices) {
  return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_bits<__m128i>(table)), (__m512i)indices);
}
