// Loads that widen to fp32 and stores that round from it, for vectors and for rows.

constexpr float kFloat8Max = 448.0f;

FUSEDOPS_INLINE Vec load(const float* source) { return load_bits<Vec>(source); }
FUSEDOPS_INLINE void store(float* target, Vec v) { store_bits(target, v); }

FUSEDOPS_INLINE void store(BFloat16* target, Vec v) {
  const Words bits = (Words)v;
  const Words nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store_16_bits(target, v == v ? nearest_even : Words{} + 0x7fc0);
}

// Rounds to nearest even, saturates, and keeps NaN.
FUSEDOPS_INLINE Words float8_codes(Vec v) {
  const Vec magnitude = min(splat(kFloat8Max), abs(v));
  // Adding 2^20 times the value's own power of two makes the adder round it to 3 mantissa bits.
  const Words power = (Words)max((Vec)((Words)magnitude & 0x7f800000), splat(0x1p-6f));
  const Words shifter = power + (20 << 23);
  const Words code = (Words)(magnitude + (Vec)shifter) - shifter + (power >> 20) - (121 << 3);
  const Words nan_code = Words{} + 0x7f;  // Only a NaN comes out above it.
  return (code < nan_code ? code : nan_code) | ((Words)v >> 24 & 0x80);
}

FUSEDOPS_INLINE void store(Float8* target, Vec v) { store_8_bits(target, float8_codes(v)); }

// Reads only `lanes` elements; the other lanes are zero.
template <typename T>
FUSEDOPS_INLINE Vec load(const T* source, int lanes) {
  if (lanes == kLanes) return load(source);
  T padded[kLanes] = {};
  std::memcpy(padded, source, lanes * sizeof(T));
  return load(padded);
}

template <typename T>
FUSEDOPS_INLINE void store(T* target, Vec v, int lanes) {
  if (lanes == kLanes) return store(target, v);
  T padded[kLanes];
  store(padded, v);
  std::memcpy(target, padded, lanes * sizeof(T));
}

// Calls body with a typed pointer to a span of fp32, bf16 or fp16.
template <typename Body>
FUSEDOPS_INLINE void visit_floats(Span span, const Body& body) {
  switch (span.dtype) {
    case Dtype::kBFloat16: return body(reinterpret_cast<BFloat16*>(span.data));
    case Dtype::kFloat16: return body(reinterpret_cast<Float16*>(span.data));
    default: return body(reinterpret_cast<float*>(span.data));
  }
}

// The same, with FP8 too.
template <typename Body>
FUSEDOPS_INLINE void visit_floats_or_fp8(Span span, const Body& body) {
  if (span.dtype == Dtype::kFloat8) return body(reinterpret_cast<Float8*>(span.data));
  visit_floats(span, body);
}

inline void load_row(float* target, Span source, int64_t count) {
  const auto widen = [&](const auto* typed) {
    for_each_vector(
        count, [&](int64_t i, int lanes) FUSEDOPS_INLINE_LAMBDA { store(target + i, load(typed + i, lanes), lanes); });
  };
  if (source.dtype == Dtype::kInt8) return widen(reinterpret_cast<const int8_t*>(source.data));
  visit_floats_or_fp8(source, widen);
}

inline void store_row(Span target, const float* source, int64_t count) {
  visit_floats_or_fp8(target, [&](auto* typed) {
    for_each_vector(
        count, [&](int64_t i, int lanes) FUSEDOPS_INLINE_LAMBDA { store(typed + i, load(source + i, lanes), lanes); });
  });
}

inline void add_row(float* target, Span source, int64_t count) {
  visit_floats(source, [&](const auto* typed) {
    for_each_vector(count, [&](int64_t i, int lanes) FUSEDOPS_INLINE_LAMBDA {
      store(target + i, load(target + i, lanes) + load(typed + i, lanes), lanes);
    });
  });
}

inline void scale_row(float* row, float factor, int64_t count) {
  for_each_vector(count, [&](int64_t i, int lanes)
                             FUSEDOPS_INLINE_LAMBDA { store(row + i, load(row + i, lanes) * factor, lanes); });
}

// Two fp32 vectors whose values fit bf16, as the pairs that a bf16 dot product takes.
FUSEDOPS_INLINE Words bf16_pairs(Vec first, Vec second) { return (Words)first >> 16 | ((Words)second & 0xffff0000); }

// To the nearest bf16, for finite values.
FUSEDOPS_INLINE Vec rounded_to_bf16(Vec v) { return (Vec)(((Words)v + 0x8000) & 0xffff0000); }
