// GGUF's scales, which weight_formats.h describes. A segment's are widened to fp32 just before the tiles read them, so
// those formats need no tiles of their own. An offset is the same for 32 inputs, and so multiplies their sum.

// One panel's. With offsets, the scales take the first half of the lines, and the offsets the second.
struct SegmentScales {
  static constexpr int kOffsets = kIntegerSegmentDepth / 32;
  alignas(kCacheLine) float lines[2 * kOffsets][kPanelWidth];
};

template <bool Offsets, bool Multipliers, bool Halves>
void widen_scale_lines(const GemmParams& p, const std::byte* panel, int64_t begin, int64_t end, SegmentScales& out) {
  constexpr ScaleLines kLines = {true, Offsets, Multipliers, Halves};
  using NarrowShorts = int16_t __attribute__((vector_size(sizeof(Vec) / 2)));
  const int shift = std::countr_zero<uint64_t>(p.weight_group / 32), per_group = kLines.per_group(p.weight_group);
  const int64_t runs = (end - begin) / 32, runs_in_group = Multipliers ? 1 << shift : 1;
  const float middle = 1 << (traits_of(p.format).bits - 1);
  for (int64_t run = 0; run < runs;) {
    const int64_t index = begin / 32 + run, stop = std::min(runs, run + runs_in_group - (index & (runs_in_group - 1)));
    const Float16* const group = reinterpret_cast<const Float16*>(panel) + (index >> shift) * per_group * kPanelWidth;
    const Float16* pairs = group + (1 + Offsets + (index & (runs_in_group - 1))) * kPanelWidth;
    Vec scales[kPanelVectors], offsets[kPanelVectors];
    FUSEDOPS_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      scales[v] = load(group + v * kLanes);
      offsets[v] = Offsets ? load(group + kPanelWidth + v * kLanes) : scales[v];
    }
    for (; run < stop; ++run, pairs += kPanelWidth) {
      prefetch(pairs + 40 * kPanelWidth);
      FUSEDOPS_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        Vec first = scales[v], second = offsets[v];
        if constexpr (Multipliers) {
          const Ints pair = __builtin_convertvector(load_bits<NarrowShorts>(pairs + v * kLanes), Ints);
          first *= __builtin_convertvector((Ints)((Words)pair << 24) >> 24, Vec);
          second *= __builtin_convertvector(pair >> 8, Vec);
        }
        store(out.lines[run << Halves] + v * kLanes, first);
        if constexpr (Halves) store(out.lines[2 * run + 1] + v * kLanes, second);
        if constexpr (Offsets) store(out.lines[out.kOffsets + run] + v * kLanes, fma(first, splat(middle), second));
      }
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

// Returns the tile with its scales in `segments`, one for each panel.
inline Tile with_widened_scales(const GemmParams& p, Tile tile, int64_t panels, SegmentScales* segments) {
  const ScaleWidener widen = scale_widener(p.scale_lines);
  for (int64_t i = 0; i < panels; ++i) {
    widen(p, tile.scales.data + i * tile.scale_panel_bytes, tile.k_begin, tile.k_end, segments[i]);
  }
  // The tiles count groups from the start of K.
  const int64_t skipped = (tile.k_begin >> tile.group_shift()) * sizeof segments->lines[0];
  tile.scales = {reinterpret_cast<std::byte*>(segments) - skipped, Dtype::kFloat32};
  tile.scale_panel_bytes = sizeof(SegmentScales);
  return tile;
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
