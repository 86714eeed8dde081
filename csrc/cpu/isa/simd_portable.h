// The primitives that each instruction set supplies, here in compiler vector code.

using NarrowWords = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

// a * b + c
FUSEDOPS_INLINE Vec fma(Vec a, Vec b, Vec c) {
#ifdef __aarch64__
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Both return b if either is NaN.
FUSEDOPS_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
FUSEDOPS_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }

FUSEDOPS_INLINE Vec swap_pairs(Vec v) { return Vec{v[1], v[0], v[3], v[2]}; }

// The sum of the lanes of each argument.
FUSEDOPS_INLINE Quad sum_each(Vec a, Vec b, Vec c, Vec d) {
  const Vec ab = Vec{a[0], b[0], a[1], b[1]} + Vec{a[2], b[2], a[3], b[3]};
  const Vec cd = Vec{c[0], d[0], c[1], d[1]} + Vec{c[2], d[2], c[3], d[3]};
  return Vec{ab[0], ab[1], cd[0], cd[1]} + Vec{ab[2], ab[3], cd[2], cd[3]};
}

// Store lanes that already fit the narrower type.
FUSEDOPS_INLINE void store_16_bits(void* target, Words v) {
  store_bits(target, __builtin_convertvector(v, NarrowWords));
}
FUSEDOPS_INLINE void store_8_bits(void* target, Words v) { store_bits(target, __builtin_convertvector(v, Bytes)); }

FUSEDOPS_INLINE Words load_16_bits(const void* source) {
  return __builtin_convertvector(load_bits<NarrowWords>(source), Words);
}

// Puts byte i in the top of lane i. Compilers widen a vector of four bytes one lane at a time.
FUSEDOPS_INLINE Ints load_top_bytes(const void* source) {
  const Words all = Words{} + load_bits<uint32_t>(source);
  return (Ints)((all * Words{1 << 24, 1 << 16, 1 << 8, 1}) & 0xff000000);
}

// Widens the exponent and mantissa of a small float, given at the place of fp32's. No step has a subnormal
// operand, which is slow on many processors and reads as zero under torch.set_flush_denormal.
template <int Bias>
FUSEDOPS_INLINE Vec widen_magnitude(Ints bits) {
  const Ints normal = bits + ((127 - Bias) << 23);
  const Vec smallest_normal = (Vec)(Ints{} + ((128 - Bias) << 23));
  return bits < (1 << 23) ? (Vec)(normal + (1 << 23)) - smallest_normal : (Vec)normal;
}

FUSEDOPS_INLINE Vec load(const BFloat16* source) { return (Vec)(load_16_bits(source) << 16); }

FUSEDOPS_INLINE Vec load(const Float16* source) {
#ifdef __aarch64__
  return vcvt_f32_f16(load_bits<float16x4_t>(source));
#else
  const Words half = load_16_bits(source);
  const Ints bits = (Ints)(half & 0x7fff) << 13;
  const Ints special = (bits >= (0x7c00 << 13)) & 0x7f800000;
  return (Vec)((Words)widen_magnitude<15>(bits) | (Words)special | (half & 0x8000) << 16);
#endif
}

FUSEDOPS_INLINE Vec load(const int8_t* source) { return __builtin_convertvector(load_top_bytes(source) >> 24, Vec); }

FUSEDOPS_INLINE Vec load(const Float8* source) {
  const Ints code = load_top_bytes(source);
  const Ints bits = (code & 0x7f000000) >> 4;
  const Ints nan = (bits == (0x7f << 20)) & 0x7fc00000;
  return (Vec)((Ints)widen_magnitude<7>(bits) | nan | (code & INT32_MIN));
}

// The first or the second code of a panel's 16 pairs, divided by 256: what e4m3's bits mean when read as fp16's.
// None is NaN.
FUSEDOPS_INLINE void load_panel_over_256(const Float8* pairs, bool second, Vec (&panel)[kPanelVectors]) {
  FUSEDOPS_UNROLL
  for (int i = 0; i < kPanelVectors; ++i) {
    const Ints code = (Ints)(load_16_bits(pairs + 2 * i * kLanes) << (second ? 16 : 24));
    panel[i] = (Vec)((Ints)widen_magnitude<15>((code & 0x7f000000) >> 4) | (code & INT32_MIN));
  }
}

FUSEDOPS_INLINE void store(Float16* target, Vec v) {
#ifdef __aarch64__
  store_bits(target, vcvt_f16_f32(v));
#else
  const Vec magnitude = min((Vec)((Words)v & 0x7fffffff), splat(65536.0f));  // Encodes as infinity.
  // Adding 2^13 times the value's own power of two makes the adder round it to 10 mantissa bits.
  const Words power = (Words)max((Vec)((Words)magnitude & 0x7f800000), splat(0x1p-14f));
  const Words shifter = power + (13 << 23);
  const Words half = (Words)(magnitude + (Vec)shifter) - shifter + (power >> 13) - (113 << 10);
  store_16_bits(target, half | ((Words)(v != v) & 0x200) | ((Words)v >> 16 & 0x8000));
#endif
}

// Each 16-bit lane gets the two products of its bytes, added. The bytes of `small` are 0 to 127.
FUSEDOPS_INLINE Shorts multiply_byte_pairs(Words small, Words signed_bytes) {
  const Shorts a = (Shorts)small, b = (Shorts)signed_bytes;
  return (a & 0xff) * ((Shorts)(signed_bytes << 8) >> 8) + (a >> 8) * (b >> 8);
}

// Each 32-bit lane gets the two products of its signed halves, added.
FUSEDOPS_INLINE Ints multiply_short_pairs(Words a, Words b) {
#ifdef __SSE2__
  return (Ints)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
  return ((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16) + ((Ints)a >> 16) * ((Ints)b >> 16);
#endif
}

// Each byte of `indices`, from 0 to 15, picks one of the table's.
FUSEDOPS_INLINE Words look_up_bytes(const uint8_t (&table)[16], Words indices) {
#ifdef __aarch64__
  return (Words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
#else
  auto bytes = load_bits<std::array<uint8_t, sizeof(Words)>>(&indices);
  for (uint8_t& byte : bytes) byte = table[byte];
  return load_bits<Words>(bytes.data());
#endif
}
