// Quantisation to e4m3 with a scale for each group of a row.

// Rows pass through fp32 in chunks that stay in L1. A multiple of every group size.
constexpr int64_t kChunk = 256;

constexpr float kSmallestPeak = 1e-4f;

inline void store_scale(const Fp8Output& out, int64_t row, int64_t group, float scale) {
  if (out.scales.dtype == Dtype::kFloat32) {
    out.scales.get<float>(row, group) = scale;
    return;
  }
  // Groups arrive in order, so the first of a word clears its spare bytes.
  uint32_t& word = out.scales.get<uint32_t>(row, group / 4);
  const uint32_t exponent = __builtin_bit_cast(uint32_t, scale) >> 23 & 0xff;
  word = group % 4 == 0 ? exponent : word | exponent << 8 * (group % 4);
}

inline float round_up_to_power_of_two(float value) {
  if (value != value) return value;
  return __builtin_bit_cast(float, (__builtin_bit_cast(uint32_t, value) + 0x7fffff) & 0x7f800000);
}

// Quantises at most kChunk values of a row, from `column`, where a group starts.
inline void quantize_chunk(const Fp8Output& out, int64_t row, int64_t column, const float* values, int64_t count) {
  const int64_t size = out.group, first_group = column >> __builtin_ctzll(size);
  // All the factors first: each waits on a reduction and a division, and this way the waits overlap.
  float factors[kChunk / 32];
  for (int64_t g = 0; g * size < count; ++g) {
    PeakMagnitude seen;
    for_each_vector(std::min(size, count - g * size),
                    [&](int64_t i, int lanes) FUSEDOPS_INLINE_LAMBDA { seen.add(load(values + g * size + i, lanes)); });
    const float peak = std::max(seen.value(), kSmallestPeak);
    const float scale = out.round_scale ? round_up_to_power_of_two(peak / kFloat8Max) : peak / kFloat8Max;
    factors[g] = out.round_scale ? 1 / scale : kFloat8Max / peak;
    store_scale(out, row, first_group + g, scale);
  }
  auto* const codes = reinterpret_cast<Float8*>(out.codes.at(row).data) + column;
  for (int64_t g = 0; g * size < count; ++g) {
    for_each_vector(std::min(size, count - g * size), [&](int64_t i, int lanes) FUSEDOPS_INLINE_LAMBDA {
      store(codes + g * size + i, load(values + g * size + i, lanes) * factors[g], lanes);
    });
  }
}

// Does nothing for an absent output, as does the overload below.
inline void zero_row(const View& out, int64_t row, int64_t width) {
  if (out) std::memset(out.at(row).data, 0, width * size_of(out.dtype));
}

inline void zero_row(const Fp8Output& out, int64_t row, int64_t width) {
  if (!out.codes) return;
  zero_row(out.codes, row, width);
  for (int64_t group = 0; group * out.group < width; ++group) store_scale(out, row, group, 0);
}

// Asks for the chunk after the next, so that memory is busy while this one is computed.
FUSEDOPS_INLINE void prefetch_chunk_ahead(Span chunk) {
  prefetch_bytes((chunk + 2 * kChunk).data, kChunk * size_of(chunk.dtype));
}

inline void fp8_quant(const Fp8QuantParams& p) {
  parallel_for(p.rows, grain_for(p.width), [&](int64_t begin, int64_t end) {
    alignas(kCacheLine) float values[kChunk];
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t column = 0; column < p.width; column += kChunk) {
        const int64_t count = std::min(kChunk, p.width - column);
        prefetch_chunk_ahead(p.x.at(row) + column);
        load_row(values, p.x.at(row) + column, count);
        quantize_chunk(p.out, row, column, values, count);
      }
    }
  });
}
