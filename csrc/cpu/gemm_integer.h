// The inner loop on int8 and int4 weights. Widening them to fp32 is slower than memory delivers them, so x is
// quantised instead, in blocks of 32, and the products are integer ones.
//
// An output's 32-bit word holds two runs of inputs, interleaved. A mask or a shift picks out either run, and
// one instruction multiplies it by a word of x.

constexpr int kBlockDepth = 32;

struct Int8Weights {
  using Code = int16_t;
  using Products = Ints;
  // Weights are used in the high byte of their 16 bits, and 32 * 2^15 * 2047 is just below 2^31.
  static constexpr int kLargestCode = 2047, kWeightFactor = 256, kWeightOffset = 0;

  static FUSEDOPS_INLINE Words first_run(Words word) { return (Words)((Shorts)word << 8); }
  static FUSEDOPS_INLINE Words second_run(Words word) { return word & 0xff00ff00; }
  static FUSEDOPS_INLINE Ints multiply(Words run, Words x) { return multiply_short_pairs(run, x); }
  static FUSEDOPS_INLINE Ints total(Ints products, int32_t) { return products; }
  static FUSEDOPS_INLINE void store_codes(Code* target, Words codes) { store_16_bits(target, codes & 0xffff); }
};

struct Int4Weights {
  using Code = int8_t;
  using Products = Shorts;  // 16 products of at most 15 * 127 fit.
  static constexpr int kLargestCode = 127, kWeightFactor = 1, kWeightOffset = 8;

  static FUSEDOPS_INLINE Words first_run(Words word) { return word & 0x0f0f0f0f; }
  static FUSEDOPS_INLINE Words second_run(Words word) { return word >> 4 & 0x0f0f0f0f; }
  static FUSEDOPS_INLINE Shorts multiply(Words run, Words x) { return multiply_byte_pairs(run, x); }
  static FUSEDOPS_INLINE Ints total(Shorts products, int32_t offset) {
    return multiply_short_pairs((Words)products, Words{} + 0x00010001) + offset;
  }
  static FUSEDOPS_INLINE void store_codes(Code* target, Words codes) { store_8_bits(target, codes & 0xff); }
};

template <typename Weights>
struct InputBlock {
  static constexpr int kRunDepth = 4 / sizeof(typename Weights::Code);
  static constexpr int kLines = kBlockDepth / (2 * kRunDepth);  // Of one panel.

  typename Weights::Code codes[kBlockDepth];
  float scale;
  int32_t offset;  // Takes kWeightOffset * sum(codes) off the products again.
};

// Overwrites the start of a row of fp32 with its InputBlocks.
template <typename Weights>
void quantise_inputs(float* row, int64_t depth) {
  for (int64_t i = 0; i < depth / kBlockDepth; ++i) {
    const float* values = row + i * kBlockDepth;
    PeakMagnitude peak;
    for (int k = 0; k < kBlockDepth; k += kLanes) peak.add(load(values + k));
    const float step = std::max(peak.value() / Weights::kLargestCode, 0x1p-118f);

    InputBlock<Weights> block;
    Vec total = {};
    for (int k = 0; k < kBlockDepth; k += kLanes) {
      // The bound turns a NaN into a number. The scale carries it to the result.
      const Vec shifted = min(load(values + k) * (1 / step), splat(Weights::kLargestCode)) + kRoundingShifter;
      Weights::store_codes(block.codes + k, (Words)shifted);
      total += shifted - kRoundingShifter;
    }
    block.scale = step / Weights::kWeightFactor;
    block.offset = -Weights::kWeightOffset * static_cast<int32_t>(sum_lanes(total));
    store_bits(reinterpret_cast<InputBlock<Weights>*>(row) + i, block);
  }
}

template <typename Weights, int Rows, int Panels>
void multiply_integer_tile(const Tile& t) {
  using Block = InputBlock<Weights>;
  const int64_t panel_bytes = t.panel_bytes, x_stride = t.x_stride, upcoming_step = t.upcoming_step;
  const int group_shift = std::bit_width<uint64_t>(t.group - 1);  // Groups are a power of two, or all of K.
  const std::byte *line = t.weights, *upcoming = t.upcoming;
  const Block* first_block = reinterpret_cast<const Block*>(t.x) + t.k_begin / kBlockDepth;
  Vec sums[Rows][Panels][kPanelVectors] = {};

  for (int64_t k = t.k_begin; k < t.k_end; k += kBlockDepth, ++first_block) {
    const auto block = [&](int r) FUSEDOPS_INLINE_LAMBDA {
      return reinterpret_cast<const Block*>(reinterpret_cast<const float*>(first_block) + r * x_stride);
    };
    typename Weights::Products products[Rows][Panels][kPanelVectors] = {};
#pragma GCC unroll 1
    for (int i = 0; i < Block::kLines; ++i, line += kCacheLine, upcoming += upcoming_step) {
      FUSEDOPS_UNROLL
      for (int p = 0; p < Panels; ++p) {
        prefetch(upcoming + p * panel_bytes);
        Words runs[2][kPanelVectors];
        FUSEDOPS_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          const Words word = load_bits<Words>(line + p * panel_bytes + v * sizeof(Vec));
          runs[0][v] = Weights::first_run(word);
          runs[1][v] = Weights::second_run(word);
        }
        FUSEDOPS_UNROLL
        for (int run = 0; run < 2; ++run) {
          FUSEDOPS_UNROLL
          for (int r = 0; r < Rows; ++r) {
            const Words x = Words{} + load_bits<uint32_t>(block(r)->codes + (2 * i + run) * Block::kRunDepth);
            FUSEDOPS_UNROLL
            for (int v = 0; v < kPanelVectors; ++v) products[r][p][v] += Weights::multiply(runs[run][v], x);
          }
        }
      }
    }

    const auto add_scaled = [&]<typename Scale>(const Scale* first_scales) FUSEDOPS_INLINE_LAMBDA {
      FUSEDOPS_UNROLL
      for (int p = 0; p < Panels; ++p) {
        const auto* scales =
            reinterpret_cast<const Scale*>(reinterpret_cast<const std::byte*>(first_scales) + p * t.scale_panel_bytes);
        prefetch(scales + 4 * kPanelWidth);
        FUSEDOPS_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          const Vec scale = load(scales + v * kLanes);
          FUSEDOPS_UNROLL
          for (int r = 0; r < Rows; ++r) {
            const Vec dot = __builtin_convertvector(Weights::total(products[r][p][v], block(r)->offset), Vec);
            sums[r][p][v] = fma(dot, scale * block(r)->scale, sums[r][p][v]);
          }
        }
      }
    };
    const int64_t at = (k >> group_shift) * kPanelWidth;
    if (Weights::kWeightOffset && t.scales.dtype == Dtype::kBFloat16) {
      add_scaled(reinterpret_cast<const BFloat16*>(t.scales.data) + at);
    } else {
      add_scaled(reinterpret_cast<const float*>(t.scales.data) + at);
    }
  }

  for (int r = 0; r < Rows; ++r) {
    const Span row = {reinterpret_cast<std::byte*>(sums[r]), Dtype::kFloat32};
    add_row(t.sums + r * t.sums_stride, row, Panels * kPanelWidth);
  }
}
