// GGUF's scales, which weight_formats.h describes. A segment's are widened to fp32 just before the tiles read them, so
// those formats need no tiles of their own. An offset is the same for 32 inputs, and so multiplies their sum.

// One panel's. With offsets, the scales take the first half of the lines, and the offsets the second.
struct SegmentScales {
  static constexpr int kOffsets = kIntegerSegmentDepth / 32;
  alignas(kCacheLine) float lines[2 * kOffsets][kPanelWidth];
};

// For so many runs of one group, from `run` of the segment on.
template <bool Offsets, bool Multipliers, bool Halves, int Runs>
FUSEDOPS_INLINE void widen_runs(const Float16* group, const Float16* pairs, Vec middle, int64_t run,
                                SegmentScales& out) {
  // Each multiplier is converted at the top of a word, which saves shifting it down again.
  constexpr float kUnit = Multipliers ? 0x1p-24f : 1;
  FUSEDOPS_UNROLL
  for (int v = 0; v < kPanelVectors; ++v) {
    const Vec scale = load(group + v * kLanes) * kUnit;
    const Vec offset = Offsets ? load(group + kPanelWidth + v * kLanes) * kUnit : scale;
    FUSEDOPS_UNROLL
    for (int i = 0; i < Runs; ++i) {
      Vec first = scale, second = offset;
      if constexpr (Multipliers) {
        // Loaded as bf16, 16 bits land in the high half of a word.
        const Words pair = (Words)load(reinterpret_cast<const BFloat16*>(pairs) + i * kPanelWidth + v * kLanes);
        first *= __builtin_convertvector((Ints)(pair << 8), Vec);
        second *= __builtin_convertvector((Ints)(pair & 0xff000000), Vec);
      }
      store(out.lines[(run + i) << Halves] + v * kLanes, first);
      if constexpr (Halves) store(out.lines[2 * (run + i) + 1] + v * kLanes, second);
      if constexpr (Offsets) store(out.lines[out.kOffsets + run + i] + v * kLanes, fma(first, middle, second));
    }
  }
}

template <bool Offsets, bool Multipliers, bool Halves>
void widen_scale_lines(const GemmParams& p, const std::byte* panel, int64_t begin, int64_t end, SegmentScales& out) {
  constexpr ScaleLines kLines = {true, Offsets, Multipliers, Halves};
  const int shift = Multipliers ? std::countr_zero<uint64_t>(p.weight_group / 32) : 0;
  const int64_t group_elements = kLines.per_group(32 << shift) * kPanelWidth, runs = (end - begin) / 32;
  const Vec middle = splat(1 << (traits_of(p.format).bits - 1));
  const auto group_of = [&](int64_t index) {
    return reinterpret_cast<const Float16*>(panel) + (index >> shift) * group_elements;
  };
  for (int64_t run = 0; run < runs;) {
    const int64_t index = begin / 32 + run, within = index & ((1 << shift) - 1);
    const Float16 *const group = group_of(index), *const pairs = group + (1 + Offsets + within) * kPanelWidth;
    if (runs - run >= 8 && (!Multipliers || (shift == 3 && within == 0))) {
      // The next segment's lines go to L1, and those after it to L2.
      constexpr int64_t kBytes =
          (Multipliers ? kLines.per_group(256) : 8 * kLines.per_group(32)) * sizeof(Float16) * kPanelWidth;
      FUSEDOPS_UNROLL
      for (int64_t at = 0; at < kBytes; at += kCacheLine) {
        __builtin_prefetch(advanced(group, 2 * kBytes + at));
        prefetch(advanced(group, 6 * kBytes + at));
      }
      if constexpr (Multipliers) {
        widen_runs<Offsets, true, Halves, 8>(group, pairs, middle, run, out);
      } else {
        FUSEDOPS_UNROLL
        for (int i = 0; i < 8; ++i)
          widen_runs<Offsets, false, false, 1>(group + i * group_elements, pairs, middle, run + i, out);
      }
      run += 8;
    } else {
      widen_runs<Offsets, Multipliers, Halves, 1>(group, pairs, middle, run++, out);
    }
  }
}

using ScaleWidener = void (*)(const GemmParams&, const std::byte* panel, int64_t begin, int64_t end, SegmentScales&);

inline ScaleWidener scale_widener(ScaleLines lines) {
  if (lines.halves) return widen_scale_lines<false, true, true>;
  if (lines.offsets)
    return lines.multipliers ? widen_scale_lines<true, true, false> : widen_scale_lines<true, false, false>;
  return lines.multipliers ? widen_scale_lines<false, true, false> : widen_scale_lines<false, false, false>;
}

// Points the tile at its scales in `segments`, one for each panel.
inline void widen_scales(const GemmParams& p, Tile& tile, int64_t panels, SegmentScales* segments) {
  const ScaleWidener widen = scale_widener(p.scale_lines);
  for (int64_t i = 0; i < panels; ++i) {
    widen(p, tile.scales.data + i * tile.scale_panel_bytes, tile.k_begin, tile.k_end, segments[i]);
  }
  // The tiles count groups from the start of K.
  const int64_t skipped = (tile.k_begin >> tile.group_shift()) * sizeof segments->lines[0];
  tile.scales = {reinterpret_cast<std::byte*>(segments) - skipped, Dtype::kFloat32};
  tile.scale_panel_bytes = sizeof(SegmentScales);
}

template <typename Unit, int Rows, int Panels>
FUSEDOPS_INLINE void add_offsets_to_block(const Tile& t, const SegmentScales* segments, int64_t row, int64_t panel) {
  constexpr int kVectors = Panels * kPanelVectors;
  float* const first = t.sums + row * t.sums_stride + panel * kPanelWidth;
  Vec sums[Rows * kVectors];
  FUSEDOPS_UNROLL
  for (int at = 0; at < Rows * kVectors; ++at)
    sums[at] = load(first + at / kVectors * t.sums_stride + at % kVectors * kLanes);
  for (uint64_t k = t.k_begin, line = SegmentScales::kOffsets; k < static_cast<uint64_t>(t.k_end); k += 32, ++line) {
    const InputGroup<Unit>* const groups = &input_group<Unit>(t, row, k);
    FUSEDOPS_UNROLL
    for (int at = 0; at < Rows * kVectors; ++at) {
      const int v = at % kVectors;
      const Vec offsets = load(segments[panel + v / kPanelVectors].lines[line] + v % kPanelVectors * kLanes);
      sums[at] = fma(offsets, splat(groups[at / kVectors].runs[k % kInputGroup / 32].sum), sums[at]);
    }
  }
  FUSEDOPS_UNROLL
  for (int at = 0; at < Rows * kVectors; ++at)
    store(first + at / kVectors * t.sums_stride + at % kVectors * kLanes, sums[at]);
}

// Four rows or four panels at a time hide the FMA's latency. Each sum takes its terms in the same order in any of them.
template <typename Unit>
void add_offsets(const Tile& tile, const SegmentScales* segments, int64_t panels) {
  const Tile t = tile;
  int64_t row = 0;
  for (; row + 4 <= t.rows; row += 4) {
    for (int64_t panel = 0; panel < panels; ++panel) add_offsets_to_block<Unit, 4, 1>(t, segments, row, panel);
  }
  for (; row < t.rows; ++row) {
    int64_t panel = 0;
    for (; panel + 4 <= panels; panel += 4) add_offsets_to_block<Unit, 1, 4>(t, segments, row, panel);
    for (; panel < panels; ++panel) add_offsets_to_block<Unit, 1, 1>(t, segments, row, panel);
  }
}
