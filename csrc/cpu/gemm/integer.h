// The inner loop on integer weights of 4 to 8 bits. Widening them to fp32 is slower than memory delivers them, so the
// products are integer ones. Those are exact, so every shape of tile gives the same bits.
//
// A `Unit` multiplies an operand of kDepth inputs by a word of x. These two need no dot product instruction.

struct ShortPairs {
  static constexpr int kDepth = 2, kLongestRun = kInputGroup;
  static constexpr bool kPairsRows = false;

  // From what is to be added for the first two inputs of each word, and for the last two.
  static FUSEDOPS_INLINE uint32_t start(int32_t low, int32_t high) { return low + high; }
  static FUSEDOPS_INLINE Ints add(Ints products, Words weights, Words x) {
    return add_short_pairs(products, weights, x);
  }
  static FUSEDOPS_INLINE Ints total(Ints products) { return products; }
};

// For up to 5 bits, or for 6 in runs of 16. Each 16-bit lane sums half of a run's products. It may wrap on the way, but
// the sum without the offset fits.
struct BytePairs {
  static constexpr int kDepth = 4, kLongestRun = 32;
  static constexpr bool kPairsRows = false;

  static FUSEDOPS_INLINE uint32_t start(int32_t low, int32_t high) {
    return static_cast<uint16_t>(low) | static_cast<uint32_t>(high) << 16;
  }
  static FUSEDOPS_INLINE Ints add(Ints products, Words weights, Words x) {
    return add_byte_pairs(products, weights, x);
  }
  static FUSEDOPS_INLINE Ints total(Ints products) {
    return multiply_short_pairs((Words)products, Words{} + 0x00010001);
  }
};

// Q6_K has a scale for every 16 inputs.
template <typename Unit>
struct InRunsOf16 : Unit {
  static constexpr int kLongestRun = 16;
};

// One group's stored scales, for each vector of a tile's outputs.
template <int Vectors>
FUSEDOPS_INLINE void load_tile_scales(const Tile& t, int64_t group, Vec (&stored)[Vectors]) {
  visit_scales(t.scales, [&](const auto* first) FUSEDOPS_INLINE_LAMBDA {
    FUSEDOPS_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const auto* scales = advanced(first, v / kPanelVectors * t.scale_panel_bytes) + group * kPanelWidth;
      if (v % kPanelVectors == 0) prefetch(scales + 8 * kPanelWidth);
      stored[v] = load(scales + v % kPanelVectors * kLanes);
    }
  });
}

// A copy of an InputRun in every lane.
struct RunFactors {
  Vec scale;
  Words less_sum;

  FUSEDOPS_INLINE RunFactors(const InputRun& run) : scale(splat(run.scale)), less_sum(Words{} + run.less_sum) {}
};

// Adds a run's integer products for one vector of outputs to their sums.
template <typename Format>
FUSEDOPS_INLINE void add_run(float* sums, Ints products, Vec stored_scale, const RunFactors& run) {
  if constexpr (Format::kHasZeroPoints) {
    products += multiply_short_pairs((Words)stored_scale & kZeroPointMask, run.less_sum);
  }
  const Vec scale = scale_from<Format>(stored_scale) * run.scale;
  store(sums, fma(__builtin_convertvector(products, Vec), scale, load(sums)));
}

// With Arm's i8mm, one instruction takes two rows of x and two outputs. `first` then holds the first two outputs of
// both rows, and `second` the other two. This turns them into a row each, or back.
template <typename Vector>
FUSEDOPS_INLINE void transpose_row_pair(Vector& first, Vector& second) {
  const Vector a = first, b = second;
  first = __builtin_shufflevector(a, b, 0, 1, 4, 5), second = __builtin_shufflevector(a, b, 2, 3, 6, 7);
}

template <typename Unit, typename Vector>
FUSEDOPS_INLINE void add_row_pair(Ints& first, Ints& second, Vector a, Vector b, const void* x0, const void* x1) {
  using Longs = uint64_t __attribute__((vector_size(16)));
  const Vector x = (Vector)Longs{load_bits<uint64_t>(x0), load_bits<uint64_t>(x1)};
  first = Unit::add_matrices(first, x, __builtin_shufflevector(a, b, 0, 4, 1, 5));
  second = Unit::add_matrices(second, x, __builtin_shufflevector(a, b, 2, 6, 3, 7));
}

// The products of one run, which stay in registers. Vectors are numbered across the tile's panels.
template <typename Format, typename Unit, int Rows, int Panels>
struct RunProducts {
  static constexpr int kVectors = Panels * kPanelVectors, kPairedRows = Unit::kPairsRows ? Rows / 2 * 2 : 0;
  Ints values[Rows][kVectors];

  FUSEDOPS_INLINE void transpose_pairs() {
    if constexpr (kPairedRows > 0) {
      FUSEDOPS_UNROLL
      for (int at = 0; at < kPairedRows / 2 * kVectors; ++at) {
        transpose_row_pair(values[at / kVectors * 2][at % kVectors], values[at / kVectors * 2 + 1][at % kVectors]);
      }
    }
  }

  // Takes two of a step's operands.
  FUSEDOPS_INLINE void add_operands(const std::byte* step, int64_t panel_bytes, int first_operand, const uint32_t* x) {
    constexpr int kRowWords = sizeof(InputGroup<Unit>) / sizeof *x;
    const auto operand = [&](int v, int half) FUSEDOPS_INLINE_LAMBDA {
      return Format::operand(step + v / kPanelVectors * panel_bytes + v % kPanelVectors * sizeof(Vec),
                             first_operand + half);
    };
    if constexpr (kPairedRows > 0) {
      FUSEDOPS_UNROLL
      for (int at = 0; at < kVectors * kPairedRows / 2; ++at) {
        const int v = at / (kPairedRows / 2), r = at % (kPairedRows / 2) * 2;
        add_row_pair<Unit>(values[r][v], values[r + 1][v], operand(v, 0), operand(v, 1), x + r * kRowWords,
                           x + (r + 1) * kRowWords);
      }
    }
    // So many vectors of weights wait in registers while the rows pass.
    constexpr int kHeld = Rows > Panels && kPanelVectors == 1 ? kVectors : kPanelVectors;
    FUSEDOPS_UNROLL
    for (int at = 0; at < 2 * kVectors / kHeld; ++at) {
      const int first = at / 2 * kHeld, half = at % 2;
      Words weights[kHeld];
      FUSEDOPS_UNROLL
      for (int v = 0; v < kHeld; ++v) weights[v] = operand(first + v, half);
      FUSEDOPS_UNROLL
      for (int r = kPairedRows; r < Rows; ++r) {
        const Words inputs = Words{} + x[r * kRowWords + half];
        FUSEDOPS_UNROLL
        for (int v = 0; v < kHeld; ++v) values[r][first + v] = Unit::add(values[r][first + v], weights[v], inputs);
      }
    }
  }
};

// All the accumulators hold integers. The fp32 sums stay in L1, and are touched once for each run.
template <typename Format, typename Unit, int Rows, int Panels>
void multiply_integer_tile(const Tile& tile) {
  constexpr int kVectors = Panels * kPanelVectors;
  const Tile t = tile;  // A copy, which the stores to the sums cannot be thought to change.
  const int group_shift = t.group_shift();
  const std::byte *step = t.weights, *upcoming = t.upcoming;

  // With many rows, the next tile's sums and inputs are in L2, and each run would begin and end by waiting for them.
  constexpr bool kHasNextRows = kWidePanels > 1 && Rows == kWideRows && Panels == kWidePanels;
  FUSEDOPS_UNROLL
  for (int r = Rows; r < 2 * Rows && kHasNextRows; ++r) {
    prefetch_to_l1<Panels * kPanelWidth * sizeof(float)>(t.sums + r * t.sums_stride);
  }
  for (uint64_t k = t.k_begin; k < static_cast<uint64_t>(t.k_end); k += t.run) {
    const InputGroup<Unit>* const groups = &input_group<Unit>(t, 0, k);
    const uint64_t run = k % kInputGroup / kShortestRun<Unit>;
    if (kHasNextRows && run == 0) prefetch_to_l1<Rows * sizeof *groups>(groups + Rows);
    RunProducts<Format, Unit, Rows, Panels> products;
    FUSEDOPS_UNROLL
    for (int r = 0; r < Rows; ++r) {
      FUSEDOPS_UNROLL
      for (Ints& value : products.values[r]) value = (Ints)(Words{} + groups[r].runs[run].start);
    }

    const uint32_t* x = groups->words + k % kInputGroup / Unit::kDepth;
    const auto add_step = [&]() FUSEDOPS_INLINE_LAMBDA {
      FUSEDOPS_UNROLL
      for (int p = 0; p < Panels; ++p) {
        FUSEDOPS_UNROLL
        for (int line = 0; line < Format::kStepPrefetches; ++line) {
          prefetch(upcoming + p * t.upcoming_panel_bytes + line * kCacheLine);
        }
      }
      FUSEDOPS_UNROLL
      for (int i = 0; i < Format::kStepOperands; i += 2) products.add_operands(step, t.panel_bytes, i, x + i);
      x += Format::kStepOperands, step += Format::kStepBytes,
          upcoming += t.upcoming_step * (Format::kStepBytes / kCacheLine);
    };
    products.transpose_pairs();
    if constexpr (Unit::kLongestRun <= kDepthAlignment) {  // The end of so short a loop is dear.
      FUSEDOPS_UNROLL
      for (int i = 0; i < Unit::kLongestRun; i += Format::kStepOperands * Unit::kDepth) add_step();
    } else {
      FUSEDOPS_NO_UNROLL
      for (const uint32_t* end = x + std::min<uint64_t>(t.run, t.k_end - k) / Unit::kDepth; x < end;) add_step();
    }
    products.transpose_pairs();

    Vec stored[kVectors];
    load_tile_scales(t, k >> group_shift, stored);
    float* sums = t.sums;
    forget(sums);
    FUSEDOPS_UNROLL
    for (int r = 0; r < Rows; ++r, sums += t.sums_stride) {
      const RunFactors factors = groups[r].runs[run];
      FUSEDOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        add_run<Format>(sums + v * kLanes, Unit::total(products.values[r][v]), stored[v], factors);
      }
    }
  }
}
