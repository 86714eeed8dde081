// The primitives of simd_portable.h, which documents them, in AVX2.

FUSEDOPS_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
FUSEDOPS_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
FUSEDOPS_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
FUSEDOPS_INLINE Vec swap_pairs(Vec v) { return _mm256_permute_ps(v, 0b10'11'00'01); }

FUSEDOPS_INLINE Quad sum_each(Vec a, Vec b, Vec c, Vec d) {
  const Vec ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
  const Vec cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
  const Vec abcd = _mm256_shuffle_ps(ab, cd, 0b01'00'01'00) + _mm256_shuffle_ps(ab, cd, 0b11'10'11'10);
  return _mm256_castps256_ps128(abcd) + _mm256_extractf128_ps(abcd, 1);
}

FUSEDOPS_INLINE Vec load(const BFloat16* source) {
  // The load unit does the broadcast, which leaves one shuffle. Zero-extending would also need a shift.
  const __m256i to_high_halves = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706,  //
                                                   -1, 0x0908, -1, 0x0b0a, -1, 0x0d0c, -1, 0x0f0e);
  return (Vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_bits<__m128i>(source)), to_high_halves);
}

FUSEDOPS_INLINE Vec load(const Float16* source) { return _mm256_cvtph_ps(load_bits<__m128i>(source)); }

FUSEDOPS_INLINE Vec load(const int8_t* source) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)source)));
}

FUSEDOPS_INLINE Vec load(const Float8* source) {
  using Halves = int16_t __attribute__((vector_size(16)));
  const Halves codes = (Halves)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)source));
  const Halves halves = (codes << 7) & ~0x4000;
  const Halves nan_bit = (halves + 0x80) & 0x4000;  // Only the NaN code carries this far.
  return _mm256_cvtph_ps((__m128i)(halves | nan_bit)) * 256.0f;
}

// Nothing here moves data between the halves of a register, which on Zen takes longer than the conversion. The
// upper half goes through memory instead.
FUSEDOPS_INLINE void load_panel_over_256(const Float8* pairs, bool second, Vec (&panel)[kPanelVectors]) {
  const __m256i codes = load_bits<__m256i>(pairs);
  const __m256i shifted = second ? _mm256_srai_epi16(codes, 1) : _mm256_maddubs_epi16(_mm256_set1_epi16(128), codes);
  const __m256i halves = shifted & _mm256_set1_epi16(0xbf80);
  __m256i stored = halves;
  asm("" : "+m"(stored));
  panel[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
  panel[1] = _mm256_cvtph_ps(reinterpret_cast<const __m128i*>(&stored)[1]);
}

FUSEDOPS_INLINE void store(Float16* target, Vec v) {
  store_bits(target, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

FUSEDOPS_INLINE __m128i pack_to_16_bits(Words v) {
  return _mm_packus_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
}

FUSEDOPS_INLINE void store_16_bits(void* target, Words v) { store_bits(target, pack_to_16_bits(v)); }

FUSEDOPS_INLINE void store_8_bits(void* target, Words v) {
  const __m128i shorts = pack_to_16_bits(v);
  _mm_storel_epi64((__m128i*)target, _mm_packus_epi16(shorts, shorts));
}

FUSEDOPS_INLINE Shorts multiply_byte_pairs(Words small, Words signed_bytes) {
  return (Shorts)_mm256_maddubs_epi16((__m256i)small, (__m256i)signed_bytes);
}

FUSEDOPS_INLINE Ints multiply_short_pairs(Words a, Words b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

FUSEDOPS_INLINE Words look_up_bytes(const uint8_t (&table)[16], Words indices) {
  return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_bits<__m128i>(table)), (__m256i)indices);
}
