// The inner loop on int4 weights. Widening nibbles to fp32 is slower than memory delivers them, so x is
// quantised to int8 instead and the products are integer ones.

constexpr int kBlockDepth = 32;

struct InputBlock {
  int8_t codes[kBlockDepth];
  float scale;
  int32_t offset;  // Weights are stored plus 8. This takes 8 * sum(codes) off again.
};

// Overwrites the start of a row of fp32 with its InputBlocks.
inline void quantise_inputs(float* row, int64_t depth) {
  for (int64_t i = 0; i < depth / kBlockDepth; ++i) {
    const float* values = row + i * kBlockDepth;
    PeakMagnitude peak;
    for (int k = 0; k < kBlockDepth; k += kLanes) peak.add(load(values + k));

    InputBlock block;
    block.scale = std::max(peak.value() / 127, std::numeric_limits<float>::min());
    const Vec inverse = splat(1 / block.scale);
    Vec total = {};
    for (int k = 0; k < kBlockDepth; k += kLanes) {
      // The bound turns a NaN into a number. The scale carries it to the result.
      const Vec shifted = min(load(values + k) * inverse, splat(127)) + kRoundingShifter;
      store_8_bits(block.codes + k, (Words)shifted & 0xff);
      total += shifted - kRoundingShifter;
    }
    block.offset = -8 * static_cast<int32_t>(sum_lanes(total));
    store_bits(reinterpret_cast<InputBlock*>(row) + i, block);
  }
}

// A cache line holds 8 inputs for each of 16 outputs: the first four in the low nibbles of the output's
// four bytes, and the next four in the high ones.
template <int Rows, int Panels>
void multiply_int4_tile(const Tile& t) {
  constexpr int kLines = kBlockDepth / 8;
  const int64_t panel_bytes = t.panel_bytes, x_stride = t.x_stride, upcoming_step = t.upcoming_step;
  const int group_shift = __builtin_ctzll(t.group);
  const Span scales = t.scales;
  const std::byte *lines = t.weights, *upcoming = t.upcoming;
  Vec sums[Rows][Panels][kPanelVectors] = {};

  for (int64_t k = t.k_begin; k < t.k_end; k += kBlockDepth) {
    const auto block = [&](int r) FUSEDOPS_INLINE_LAMBDA {
      return reinterpret_cast<const InputBlock*>(t.x + r * x_stride) + k / kBlockDepth;
    };
    FUSEDOPS_UNROLL
    for (int p = 0; p < Panels; ++p) {
      // 16 products of at most 15 * 127 stay within 16 bits.
      Shorts products[Rows][kPanelVectors] = {};
#pragma GCC unroll 1
      for (int i = 0; i < kLines; ++i) {
        prefetch(upcoming + p * panel_bytes + i * upcoming_step);
        FUSEDOPS_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          const Words both = load_bits<Words>(lines + p * panel_bytes + i * kCacheLine + v * sizeof(Vec));
          const Words low = both & 0x0f0f0f0f, high = both >> 4 & 0x0f0f0f0f;
          FUSEDOPS_UNROLL
          for (int r = 0; r < Rows; ++r) {
            const int8_t* codes = block(r)->codes + 8 * i;
            products[r][v] += multiply_byte_pairs(low, Words{} + load_bits<uint32_t>(codes)) +
                              multiply_byte_pairs(high, Words{} + load_bits<uint32_t>(codes + 4));
          }
        }
      }

      const std::byte* panel_scales = scales.data + p * t.scale_panel_bytes;
      FUSEDOPS_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        const int64_t at = (k >> group_shift) * kPanelWidth + v * kLanes;
        const Vec scale = scales.dtype == Dtype::kBFloat16
                              ? load(reinterpret_cast<const BFloat16*>(panel_scales) + at)
                              : load(reinterpret_cast<const float*>(panel_scales) + at);
        FUSEDOPS_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const Ints dot = add_pairs(products[r][v]) + block(r)->offset;
          sums[r][p][v] = fma(__builtin_convertvector(dot, Vec), scale * block(r)->scale, sums[r][p][v]);
        }
      }
    }
    lines += kLines * kCacheLine;
    upcoming += kLines * upcoming_step;
  }

  for (int r = 0; r < Rows; ++r) {
    const Span row = {reinterpret_cast<std::byte*>(sums[r]), Dtype::kFloat32};
    add_row(t.sums + r * t.sums_stride, row, Panels * kPanelWidth);
  }
}
