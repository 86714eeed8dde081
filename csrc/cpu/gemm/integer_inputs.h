// Rounds x for the integer tiles: to 8 bits, in groups of 128 inputs.
//
// Real models have single activations that are thousands of times the rest. So the largest input of each group is left
// out of its codes and its step, and `add_kept_inputs` multiplies it in fp32.

constexpr int kInputGroup = 128, kLargestCode = 127;

// Inputs whose products are summed as integers, since neither the weights' scale nor that of x changes among them.
struct InputRun {
  float scale;
  uint32_t start;  // The products start from this, which takes the format's offset off again.
  union {
    uint32_t less_sum;  // Minus the sum of the codes, which a zero point multiplies.
    float sum;  // Without zero points: the sum of the rounded inputs and any kept one, which an offset multiplies.
  };
};

template <typename Unit>
constexpr int kShortestRun = std::min<int>(Unit::kLongestRun, kDepthAlignment);

// The inputs that share one of the scales that the tiles read.
inline int64_t scaled_group(const GemmParams& p, int64_t whole_row) {
  const ScaleLines lines = p.scale_lines;
  return lines.halves ? 16 : lines.fp16 ? 32 : p.weight_group ? p.weight_group : whole_row;
}

// All the rows' first groups lie side by side, then their second ones. A tile thus reads one short stretch of memory,
// at offsets that are constants.
template <typename Unit>
struct alignas(kCacheLine) InputGroup {
  uint32_t words[kInputGroup / Unit::kDepth];
  InputRun runs[kInputGroup / kShortestRun<Unit>];  // By the multiple of kShortestRun at which each starts.
  float kept;
  int32_t kept_index;
};

template <typename Unit>
int64_t run_depth(const GemmParams& p) {
  const int64_t x_group = p.x.dtype == Dtype::kInt8 && p.scales_x_along_k() ? p.x_group : kInputGroup;
  return std::min<int64_t>({Unit::kLongestRun, x_group, scaled_group(p, kInputGroup)});
}

// Where the largest magnitude lies, or a NaN. The index takes the place of each value's lowest bits.
inline int32_t index_of_largest(const float* values, int64_t count) {
  Ints largest = {}, index = lane_numbers();
  for (int64_t k = 0; k < count; k += kLanes, index += kLanes) {
    const Ints key = (load_bits<Ints>(values + k) & (INT32_MAX - (kInputGroup - 1))) | index;
    largest = largest > key ? largest : key;
  }
  return max_lanes(largest) % kInputGroup;
}

struct KeptInput {
  float value = 0;
  int32_t index = 0;
};

// Takes the kept input out of `values`, and returns the step of the rest.
FUSEDOPS_INLINE float keep_largest(float* values, int64_t count, KeptInput& kept) {
  kept.index = index_of_largest(values, count);
  kept.value = values[kept.index];
  PeakMagnitude peak;
  Ints index = lane_numbers();
  for (int64_t k = 0; k < count; k += kLanes, index += kLanes) {
    const Vec rest = index == kept.index ? Vec{} : load(values + k);
    store(values + k, rest);
    peak.add(rest);
  }
  return std::max(peak.value() / kLargestCode, 0x1p-118f);
}

// Puts each four lanes in the order 0, 2, 1, 3.
template <int... Lane>
FUSEDOPS_INLINE Words crossed_lanes(Words v, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(v, v, (Lane / 4 * 4 + Lane % 2 * 2 + Lane / 2 % 2)...);
}

// Fills the InputGroups of row `i`. If x is int8, `wide` holds its codes, not yet scaled, and they are taken as they
// are. Other cores have read those lines for the last GEMM, so reading one back here would wait for them.
template <typename Format, typename Unit>
void quantize_inputs(const GemmParams& p, float* wide, const WideRows& x, int64_t i) {
  const bool has_codes = p.x.dtype == Dtype::kInt8;
  const int64_t depth = round_up(p.k, kDepthAlignment), run = run_depth<Unit>(p);
  for (int64_t first = 0; first < depth; first += kInputGroup) {
    float* const values = wide + first;
    const int64_t count = std::min<int64_t>(kInputGroup, depth - first);
    auto& group = *reinterpret_cast<InputGroup<Unit>*>(x.row(i) + first / kInputGroup * x.group_stride);
    prefetch_to_write(&group + 1, sizeof group);
    KeptInput kept;
    const float step = has_codes ? 1 : keep_largest(values, count, kept), inverse = 1 / step;

    for (int64_t begin = 0; begin < count; begin += run) {
      Vec total = {};
      for (int64_t k = begin; k < std::min(count, begin + run); k += kLanes) {
        // The bound turns a NaN into a number. The scale carries it to the result.
        const Vec shifted = min(load(values + k) * inverse, splat(kLargestCode)) + kRoundingShifter;
        const Words crossed = crossed_lanes((Words)shifted, std::make_integer_sequence<int, kLanes>());
        const Words bytes = (Format::kIsCrossed ? crossed : (Words)shifted) & 0xff;
        if (Unit::kDepth == 4) store_8_bits(group.words + k / 4, bytes);
        if (Unit::kDepth == 2) store_16_bits(group.words + k / 2, (Words)shifted & 0xffff);
        total += shifted - kRoundingShifter;
      }
      const Ints is_high = (lane_numbers() & 2) != 0;
      const Quad sums = sum_each(is_high ? Vec{} : total, is_high ? total : Vec{}, Vec{}, Vec{});
      const int32_t low = sums[0], high = sums[1];
      const float scale = has_codes ? p.x_scale.get<float>(x.first + i, (first + begin) / p.x_group) : step;
      InputRun& own = group.runs[begin / kShortestRun<Unit>];
      own.scale = scale * (Format::kUnit / Format::kFactor);
      own.start = Unit::start(-Format::kOffset * low, -Format::kOffset * high);
      if constexpr (Format::kHasZeroPoints) {
        own.less_sum = -low - high;
      } else {
        const bool has_kept = static_cast<uint64_t>(kept.index - begin) < static_cast<uint64_t>(run);
        own.sum = scale * (low + high) + (has_kept ? kept.value : 0);
      }
    }
    group.kept = kept.value * Format::kUnit, group.kept_index = kept.index;
  }
}

// The group that holds input `k` of a tile's row.
template <typename Unit>
FUSEDOPS_INLINE const InputGroup<Unit>& input_group(const Tile& t, int64_t row, uint64_t k) {
  return reinterpret_cast<const InputGroup<Unit>*>(t.x + k / kInputGroup * t.x_group_stride)[row];
}

// Unpacked, a segment of a wide tile's panels takes half of L1.
constexpr int64_t kIntegerSegmentDepth = kWidePanels > 1 ? kSegmentDepth / 2 : kSegmentDepth;

// Adds the products of a segment's kept inputs. It follows the tiles, which have brought these weights into the cache.
template <typename Format, typename Unit>
void add_kept_inputs(const Tile& tile, int64_t panels) {
  constexpr int kGroups = kIntegerSegmentDepth / kInputGroup;
  const Tile t = tile;
  const int group_shift = t.group_shift();
  visit_scales(t.scales, [&]<typename Scale>(const Scale* first_scales) FUSEDOPS_INLINE_LAMBDA {
    for (int64_t r = 0; r < t.rows; ++r) {
      uint64_t inputs[kGroups];
      Vec kept[kGroups];
      FUSEDOPS_UNROLL
      for (int g = 0; g < kGroups; ++g) {
        const bool exists = t.k_begin + g * kInputGroup < t.k_end;  // A short segment is filled with zeros.
        const int64_t k = t.k_begin + exists * g * kInputGroup;
        inputs[g] = k + input_group<Unit>(t, r, k).kept_index;
        kept[g] = splat(exists ? input_group<Unit>(t, r, k).kept : 0);
      }
      const std::byte* lines = t.weights;
      const Scale* scales = first_scales;
      float* sums = t.sums + r * t.sums_stride;
      for (int64_t p = 0; p < panels; ++p, lines += t.panel_bytes, scales = advanced(scales, t.scale_panel_bytes)) {
        FUSEDOPS_UNROLL
        for (int v = 0; v < kPanelVectors; ++v, sums += kLanes) {
          Vec sum = load(sums);
          FUSEDOPS_UNROLL
          for (int g = 0; g < kGroups; ++g) {
            const std::byte* const block =
                lines + (inputs[g] - t.k_begin) / Format::kBlockDepth * Format::kBlockLines * kCacheLine;
            const Vec stored = load(scales + (inputs[g] >> group_shift) * kPanelWidth + v * kLanes);
            const Ints code = Format::code(block + v * sizeof(Vec), inputs[g] % Format::kBlockDepth, stored);
            sum = fma(__builtin_convertvector(code, Vec), scale_from<Format>(stored) * kept[g], sum);
          }
          store(sums, sum);
        }
      }
    }
  });
}

// The same sums, right after a wide tile, while its sums and its unpacked weights are in L1. Each of those weights is
// an unsigned byte that holds its code plus Offset.
template <bool HasZeroPoints, int Offset, bool IsCrossed, typename Unit>
void add_kept_inputs_to_wide_tile(const Tile& tile) {
  constexpr int kGroups = kIntegerSegmentDepth / kInputGroup;
  constexpr uint32_t kTwoToThe23 = 0x4b000000;  // With a byte in its low bits, this float is 2^23 plus that byte.
  const Tile t = tile;
  const int group_shift = t.group_shift();
  visit_scales(t.scales, [&]<typename Scale>(const Scale* first_scales) FUSEDOPS_INLINE_LAMBDA {
    for (int64_t r = 0; r < t.rows; ++r) {
      float* const row = t.sums + r * t.sums_stride;
      Vec sums[kWidePanels];
      FUSEDOPS_UNROLL
      for (int p = 0; p < kWidePanels; ++p) sums[p] = load(row + p * kPanelWidth);
      FUSEDOPS_UNROLL
      for (int g = 0; g < kGroups; ++g) {
        const bool exists = t.k_begin + g * kInputGroup < t.k_end;
        const uint64_t first = exists * g * kInputGroup;
        const InputGroup<Unit>& group = input_group<Unit>(t, r, t.k_begin + first);
        const uint64_t input = first + group.kept_index;
        const Vec kept = splat(exists ? group.kept : 0);
        const Words shift = Words{} + (IsCrossed ? IntegerFormat::crossed_shift(input % 4) : int(input % 4) * 8);
        const Scale* const scales = first_scales + ((t.k_begin + input) >> group_shift) * kPanelWidth;
        FUSEDOPS_UNROLL
        for (int p = 0; p < kWidePanels; ++p) {
          const Words line = IntegerFormat::line(t.weights + p * t.panel_bytes, input / 4);
          const Vec stored = load(advanced(scales, p * t.scale_panel_bytes));
          const Words zero = (HasZeroPoints ? (Words)stored & kZeroPointMask : Words{} + Offset) | kTwoToThe23;
          const Vec code = (Vec)((line >> shift & 0xff) | kTwoToThe23) - (Vec)zero;
          sums[p] = fma(code, scale_from<Unpacked<HasZeroPoints>>(stored) * kept, sums[p]);
        }
      }
      FUSEDOPS_UNROLL
      for (int p = 0; p < kWidePanels; ++p) store(row + p * kPanelWidth, sums[p]);
    }
  });
}
