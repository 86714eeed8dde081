// The inner loop on 8-bit integer and 4-bit weights. Widening them to fp32 is slower than memory delivers them, so x is
// quantised instead, in blocks of 32, and the products are integer ones.
//
// An output's 32-bit word holds two halves of its inputs, interleaved. A mask or a shift picks out either half, and
// one instruction multiplies it by a word of x.

constexpr int kBlockDepth = 32;

// Each format says how x is quantised for it, how its words become integers, and how a block's products add up.
struct Int8Weights {
  using Code = int16_t;  // Of x.
  using Products = Ints;
  static constexpr WeightFormat kFormat = WeightFormat::kInt8;
  // Weights are used in the high byte of their 16 bits, and 32 * 2^15 * 2047 is just below 2^31.
  static constexpr int kLargestCode = 2047, kWeightFactor = 256;
  static constexpr bool kPairsRows = false;

  static FUSEDOPS_INLINE Words first_half(Words word) { return (Words)((Shorts)word << 8); }
  static FUSEDOPS_INLINE Words second_half(Words word) { return word & 0xff00ff00; }
  static FUSEDOPS_INLINE void add_product(Ints& products, int, Words half, Words x) {
    products += multiply_short_pairs(half, x);
  }
  static FUSEDOPS_INLINE void store_codes(Code* target, Words codes) { store_16_bits(target, codes & 0xffff); }
  static FUSEDOPS_INLINE uint32_t correction(int32_t, int32_t) { return 0; }
  static FUSEDOPS_INLINE Ints total(Ints products, uint32_t, Vec) { return products; }
  static FUSEDOPS_INLINE Vec scale(Vec stored) { return stored; }
};

// The instruction takes unsigned weights, so they are multiplied plus Offset, which times the sum of x is taken off
// again. Each 16-bit lane sums 16 products. It may wrap on the way, but the corrected sum fits.
template <int Offset>
struct NibbleWeights {
  using Code = int8_t;
  using Products = WrappingShorts;
  static constexpr int kLargestCode = 127, kWeightFactor = 1;
  static constexpr bool kPairsRows = false;

  static FUSEDOPS_INLINE Words first_half(Words word) { return word & 0x0f0f0f0f; }
  static FUSEDOPS_INLINE Words second_half(Words word) { return word >> 4 & 0x0f0f0f0f; }
  static FUSEDOPS_INLINE void add_product(Products& products, int, Words half, Words x) {
    products += (Products)multiply_byte_pairs(half, x);
  }
  static FUSEDOPS_INLINE void store_codes(Code* target, Words codes) { store_8_bits(target, codes & 0xff); }
  // From the sums of the codes of x that meet in the low and in the high 16 bits of a word.
  static FUSEDOPS_INLINE uint32_t correction(int32_t low_sum, int32_t high_sum) {
    return static_cast<uint16_t>(-Offset * low_sum) | static_cast<uint32_t>(-Offset * high_sum) << 16;
  }
  static FUSEDOPS_INLINE Ints total(Products products, uint32_t correction, Vec) {
    return multiply_short_pairs((Words)(products + (Products)(Words{} + correction)), Words{} + 0x00010001);
  }
  static FUSEDOPS_INLINE Vec scale(Vec stored) { return stored; }
  static FUSEDOPS_INLINE Ints zero_point(Vec) { return Ints{} + Offset; }
};

struct Int4Weights : NibbleWeights<kInt4Offset> {
  static constexpr WeightFormat kFormat = WeightFormat::kInt4;
};

// The offset is each output's own zero point. 16 products of at most 15 * 128 fit 16 bits without it.
struct Uint4Weights : NibbleWeights<0> {
  static constexpr WeightFormat kFormat = WeightFormat::kUint4;

  static FUSEDOPS_INLINE uint32_t correction(int32_t low_sum, int32_t high_sum) { return -(low_sum + high_sum); }
  static FUSEDOPS_INLINE Ints total(Products products, uint32_t correction, Vec stored_scale) {
    return multiply_short_pairs((Words)products, Words{} + 0x00010001) +
           multiply_short_pairs((Words)stored_scale & kZeroPointMask, Words{} + correction);
  }
  static FUSEDOPS_INLINE Vec scale(Vec stored) { return (Vec)((Words)stored & ~kZeroPointMask); }
  static FUSEDOPS_INLINE Ints zero_point(Vec stored) { return (Ints)((Words)stored & kZeroPointMask); }
};

// Twice an e2m1 value is an integer from -12 to 12.
struct Mxfp4Weights : NibbleWeights<12> {
  static constexpr WeightFormat kFormat = WeightFormat::kMxfp4;
  static constexpr int kWeightFactor = 2;
  static constexpr uint8_t kTwicePlus12[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

  static FUSEDOPS_INLINE Words first_half(Words word) {
    return look_up_bytes(kTwicePlus12, NibbleWeights::first_half(word));
  }
  static FUSEDOPS_INLINE Words second_half(Words word) {
    return look_up_bytes(kTwicePlus12, NibbleWeights::second_half(word));
  }
};

template <typename Weights>
struct InputBlock {
  static constexpr int kHalfDepth = 4 / sizeof(typename Weights::Code);
  static constexpr int kLines = kBlockDepth / (2 * kHalfDepth);  // Of one panel.

  typename Weights::Code codes[kBlockDepth];
  float scale;
  uint32_t correction;
};

// Overwrites the start of a row of x, in fp32, with its InputBlocks. If x is int8, the row holds its codes, not yet
// scaled, and they are kept as they are.
template <typename Weights>
void quantise_inputs(const GemmParams& p, int64_t row, float* wide) {
  const bool has_codes = p.x.dtype == Dtype::kInt8;
  for (int64_t first = 0; first < p.k; first += kBlockDepth) {
    const float* values = wide + first;
    PeakMagnitude peak;
    for (int k = 0; k < kBlockDepth; k += kLanes) peak.add(load(values + k));
    const float step = has_codes ? p.x_scale.get<float>(row, first / p.x_group)
                                 : std::max(peak.value() / Weights::kLargestCode, 0x1p-118f);
    const float inverse = has_codes ? 1 : 1 / step;

    InputBlock<Weights> block;
    Vec total = {};
    for (int k = 0; k < kBlockDepth; k += kLanes) {
      // The bound turns a NaN into a number. The scale carries it to the result.
      const Vec shifted = min(load(values + k) * inverse, splat(Weights::kLargestCode)) + kRoundingShifter;
      Weights::store_codes(block.codes + k, (Words)shifted);
      total += shifted - kRoundingShifter;
    }
    const Ints is_high = (lane_numbers() & 2) != 0;
    const Quad sums = sum_each(is_high ? Vec{} : total, is_high ? total : Vec{}, Vec{}, Vec{});
    block.scale = step / Weights::kWeightFactor;
    block.correction = Weights::correction(sums[0], sums[1]);
    store_bits(reinterpret_cast<InputBlock<Weights>*>(wide) + first / kBlockDepth, block);
  }
}

// With Arm's i8mm, one instruction takes two rows of x and two outputs. Until `separate_rows`, `first` then holds the
// first two outputs of both rows, and `second` the other two.
template <typename Unit, typename Vector>
FUSEDOPS_INLINE void add_row_pair(Ints& first, Ints& second, Vector a, Vector b, const void* x0, const void* x1) {
  using Longs = uint64_t __attribute__((vector_size(16)));
  const Vector x = (Vector)Longs{load_bits<uint64_t>(x0), load_bits<uint64_t>(x1)};
  first = Unit::add_byte_matrices(first, x, __builtin_shufflevector(a, b, 0, 4, 1, 5));
  second = Unit::add_byte_matrices(second, x, __builtin_shufflevector(a, b, 2, 6, 3, 7));
}

template <typename Vector>
FUSEDOPS_INLINE void separate_rows(Vector& first, Vector& second) {
  const Vector a = first, b = second;
  first = __builtin_shufflevector(a, b, 0, 1, 4, 5), second = __builtin_shufflevector(a, b, 2, 3, 6, 7);
}

template <typename Weights, int Rows, int Panels>
void multiply_integer_tile(const Tile& t) {
  using Block = InputBlock<Weights>;
  constexpr int kPairedRows = Weights::kPairsRows ? Rows / 2 * 2 : 0;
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
        Words halves[2][kPanelVectors];
        FUSEDOPS_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          const Words word = load_bits<Words>(line + p * panel_bytes + v * sizeof(Vec));
          halves[0][v] = Weights::first_half(word);
          halves[1][v] = Weights::second_half(word);
        }
        if constexpr (kPairedRows > 0) {
          FUSEDOPS_UNROLL
          for (int at = 0; at < kPairedRows / 2 * kPanelVectors; ++at) {
            const int r = at / kPanelVectors * 2, v = at % kPanelVectors, input = 2 * i * Block::kHalfDepth;
            add_row_pair<typename Weights::DotUnit>(products[r][p][v], products[r + 1][p][v], halves[0][v],
                                                    halves[1][v], block(r)->codes + input, block(r + 1)->codes + input);
          }
        }
        FUSEDOPS_UNROLL
        for (int half = 0; half < 2; ++half) {
          FUSEDOPS_UNROLL
          for (int r = kPairedRows; r < Rows; ++r) {
            const Words x = Words{} + load_bits<uint32_t>(block(r)->codes + (2 * i + half) * Block::kHalfDepth);
            FUSEDOPS_UNROLL
            for (int v = 0; v < kPanelVectors; ++v) Weights::add_product(products[r][p][v], half, halves[half][v], x);
          }
        }
      }
    }
    if constexpr (kPairedRows > 0) {
      FUSEDOPS_UNROLL
      for (int at = 0; at < kPairedRows / 2 * Panels * kPanelVectors; ++at) {
        const int r = at / (Panels * kPanelVectors) * 2, p = at / kPanelVectors % Panels, v = at % kPanelVectors;
        separate_rows(products[r][p][v], products[r + 1][p][v]);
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
          const Vec stored = load(scales + v * kLanes), scale = Weights::scale(stored);
          FUSEDOPS_UNROLL
          for (int r = 0; r < Rows; ++r) {
            const Ints dot = Weights::total(products[r][p][v], block(r)->correction, stored);
            sums[r][p][v] = fma(__builtin_convertvector(dot, Vec), scale * block(r)->scale, sums[r][p][v]);
          }
        }
      }
    };
    const int64_t at = (k >> group_shift) * kPanelWidth;
    constexpr FormatTraits kTraits = traits_of(Weights::kFormat);
    if (kTraits.bf16_scales && (!kTraits.fp32_scales || t.scales.dtype == Dtype::kBFloat16)) {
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
