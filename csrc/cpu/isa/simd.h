// Arithmetic and loops built on an instruction set's primitives.

FUSEDOPS_INLINE Vec abs(Vec v) { return (Vec)((Words)v & 0x7fffffff); }

FUSEDOPS_INLINE Ints lane_numbers() {
  Ints numbers;
  FUSEDOPS_UNROLL
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

FUSEDOPS_INLINE float sum_lanes(Vec v) { return sum_each(v, Vec{}, Vec{}, Vec{})[0]; }

template <typename Vector>
FUSEDOPS_INLINE auto max_lanes(Vector v) {
  auto largest = v[0];
  FUSEDOPS_UNROLL
  for (int i = 1; i < kLanes; ++i) largest = largest > v[i] ? largest : v[i];
  return largest;
}

// Integers can be compared in any order, so each round takes the larger of two halves.
template <int... Lane>
FUSEDOPS_INLINE int32_t max_integer_lanes(Ints v, std::integer_sequence<int, Lane...>) {
  const auto fold = [&]<int Distance>() FUSEDOPS_INLINE_LAMBDA {
    const Ints other = __builtin_shufflevector(v, v, (Lane ^ Distance) % kLanes...);
    if constexpr (Distance < kLanes) v = v > other ? v : other;
  };
  fold.template operator()<8>(), fold.template operator()<4>();
  fold.template operator()<2>(), fold.template operator()<1>();
  return v[0];
}

FUSEDOPS_INLINE int32_t max_lanes(Ints v) { return max_integer_lanes(v, std::make_integer_sequence<int, kLanes>()); }

// Each round interleaves the first half of the rows with the second.
template <int... Lane>
FUSEDOPS_INLINE void transpose_lanes(Vec (&rows)[kLanes], std::integer_sequence<int, Lane...>) {
  FUSEDOPS_UNROLL
  for (int round = 1; round < kLanes; round *= 2) {
    Vec zipped[kLanes];
    FUSEDOPS_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      const Vec a = rows[i], b = rows[i + kLanes / 2];
      zipped[2 * i] = __builtin_shufflevector(a, b, (Lane % 2 * kLanes + Lane / 2)...);
      zipped[2 * i + 1] = __builtin_shufflevector(a, b, (Lane % 2 * kLanes + Lane / 2 + kLanes / 2)...);
    }
    FUSEDOPS_UNROLL
    for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
}

// Writes the transpose of a square of kLanes rows. Strides count floats.
inline void transpose_square(float* target, int64_t target_stride, const float* source, int64_t source_stride) {
  Vec rows[kLanes];
  FUSEDOPS_UNROLL
  for (int i = 0; i < kLanes; ++i) rows[i] = load_bits<Vec>(source + i * source_stride);
  transpose_lanes(rows, std::make_integer_sequence<int, kLanes>());
  FUSEDOPS_UNROLL
  for (int i = 0; i < kLanes; ++i) store_bits(target + i * target_stride, rows[i]);
}

// The largest |value| seen, or NaN if any was NaN: as integers, NaNs order above infinity.
struct PeakMagnitude {
  Ints bits = {};

  FUSEDOPS_INLINE void add(Vec v) {
    const Ints magnitude = (Ints)abs(v);
    bits = bits > magnitude ? bits : magnitude;
  }

  FUSEDOPS_INLINE float value() const { return __builtin_bit_cast(float, max_lanes(bits)); }
};

// Adding this to a float below 2^22 leaves it, rounded to the nearest integer, in the low bits.
constexpr float kRoundingShifter = 0x1.8p23f;

// Within 3 ulp. Gives 0 below -87.7 and infinity above 88.4, and keeps NaN.
FUSEDOPS_INLINE Vec exp(Vec x) {
  x = min(splat(89.0f), max(splat(-88.0f), x));
  const Vec shifted = fma(x, splat(1.44269504f), splat(kRoundingShifter + 127));
  const Vec n = shifted - (kRoundingShifter + 127);
  // x - n ln 2, with ln 2 in two parts so that the first product is exact.
  const Vec r = fma(n, splat(-1.42860682e-6f), fma(n, splat(-0x1.62e4p-1f), x));
  Vec series = splat(1.0f / 720);
  FUSEDOPS_UNROLL
  for (const float coefficient : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fma(series, r, splat(coefficient));
  }
  return series * (Vec)((Words)shifted << 23);
}

// Calls body(i, lanes) for each vector of `count` elements. In all calls but the last, `lanes` is a constant
// and the handling of a partial vector compiles away.
template <typename Body>
FUSEDOPS_INLINE void for_each_vector(int64_t count, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, kLanes);
  if (i < count) body(i, static_cast<int>(count - i));
}

// Hides that a pointer is the same as before. The compiler then loads through it again, instead of keeping
// the old value in a register that a full tile cannot spare.
template <typename T>
FUSEDOPS_INLINE void forget(T*& pointer) {
  asm volatile("" : "+r"(pointer));
}

template <typename T>
FUSEDOPS_INLINE const T* advanced(const T* pointer, int64_t bytes) {
  return reinterpret_cast<const T*>(reinterpret_cast<const std::byte*>(pointer) + bytes);
}

// These two add a vector's products to its sums. Left to itself, GCC regroups the additions of a full tile, and then
// runs out of registers.
#if defined(FUSEDOPS_VECTOR_BITS) && !defined(__clang__)
FUSEDOPS_INLINE Ints add_short_pairs(Ints sums, Words a, Words b) {
  Ints products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(a), "v"(b));
  return sums;
}

FUSEDOPS_INLINE Ints add_byte_pairs(Ints short_sums, Words small, Words signed_bytes) {
  Ints products;
  asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(short_sums), "=&v"(products) : "v"(small), "v"(signed_bytes));
  return short_sums;
}
#else
FUSEDOPS_INLINE Ints add_short_pairs(Ints sums, Words a, Words b) { return sums + multiply_short_pairs(a, b); }

FUSEDOPS_INLINE Ints add_byte_pairs(Ints short_sums, Words small, Words signed_bytes) {
  return (Ints)((WrappingShorts)short_sums + (WrappingShorts)multiply_byte_pairs(small, signed_bytes));
}
#endif

// A constant that is loaded at each use, and so takes no register in between.
template <uint32_t Value>
FUSEDOPS_INLINE Words unkept_constant() {
  static constexpr Words kConstant = Words{} + Value;
  const Words* address = &kConstant;
  forget(address);
  return *address;
}

// Into L2. Aimed at L1, it costs Zen 4 a fifth of its bandwidth, and gains Zen 3 nothing. Asking for an address outside
// any allocation is harmless.
FUSEDOPS_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

FUSEDOPS_INLINE void prefetch_bytes(const void* start, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += kCacheLine) prefetch(static_cast<const std::byte*>(start) + i);
}

// For data that is already in L2.
template <int Bytes>
FUSEDOPS_INLINE void prefetch_to_l1(const void* start) {
#pragma GCC unroll 32
  for (int i = 0; i < Bytes; i += kCacheLine) __builtin_prefetch(static_cast<const std::byte*>(start) + i);
}

// Before a line is written it must be taken from the other cores that have read it, which a plain prefetch does not do.
FUSEDOPS_INLINE void prefetch_to_write(const void* start, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += kCacheLine) {
#ifdef __x86_64__
    // The builtin would need a compiler target for this. Processors that lack the instruction take it as a no-op.
    asm volatile("prefetchw (%0)" : : "r"(advanced(start, i)));
#else
    __builtin_prefetch(advanced(start, i), 1);
#endif
  }
}
