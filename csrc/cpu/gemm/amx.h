// The GEMM's inner loops on AMX, for bf16 x and weights in bf16 or FP8. 32 inputs of a bf16 panel are a tile just as
// they lie. FP8 is first widened to such panels, a segment at a time.
//
// Registers 0 to 3 hold sums, 4 and 5 rows of x, and 6 and 7 weights. Sums restart with each segment, as in the vector
// tiles, and these weights come here for any number of rows, so a row's bits do not depend on its batch.

constexpr int64_t kAmxTileBytes = kAmxRows * kCacheLine;

inline bool suits_amx(const GemmParams& p) {
  return p.x.dtype == Dtype::kBFloat16 && (p.format == WeightFormat::kBFloat16 || p.format == WeightFormat::kFloat8);
}

// Rewrites inputs [begin, end) of an FP8 panel as bf16, in which its codes are exact. The scale waits for the sums.
inline void widen_for_amx(Words* target, const GemmParams& p, int64_t panel, int64_t begin, int64_t end) {
  constexpr float kNoScales[kPanelWidth] = {};
  visit_float_pairs<Float8>(p.weight.at(panel).data + packed_bytes(p, begin), 0, end - begin, kNoScales,
                            [=](int64_t k, int, Vec first, Vec second, Vec)
                                FUSEDOPS_INLINE_LAMBDA { target[k >> 1] = bf16_pairs(first, second); });
}

// Up to 32 rows of x by two panels, over part of a segment.
struct AmxTile {
  const BFloat16* x;
  int64_t x_stride;  // In bytes.
  int64_t rows, depth;
  const std::byte* weights[2];
  const std::byte* upcoming[2];  // Weights to prefetch, so many lines for each 32 inputs.
  int64_t upcoming_lines;
};

using AmxSums = Vec[2][2 * kAmxRows];  // By panel, then by row.

inline void multiply_amx_tile(AmxTiles& tiles, const AmxTile& t, AmxSums& sums) {
  const uint8_t top = std::min<int64_t>(t.rows, kAmxRows), bottom = t.rows - top;
  tiles.shape({top, top, bottom, bottom, top, bottom, kAmxRows, kAmxRows});
  Amx::zero<0>(), Amx::zero<1>();
  if (bottom) Amx::zero<2>(), Amx::zero<3>();
  for (int64_t step = 0; step < t.depth / kAmxDepth; ++step) {
    const auto* const x = reinterpret_cast<const std::byte*>(t.x + step * kAmxDepth);
    Amx::load<4>(x, t.x_stride);
    Amx::load<6>(t.weights[0] + step * kAmxTileBytes, kCacheLine);
    Amx::multiply_add<0, 4, 6>();
    Amx::load<7>(t.weights[1] + step * kAmxTileBytes, kCacheLine);
    Amx::multiply_add<1, 4, 7>();
    if (bottom) {
      Amx::load<5>(x + kAmxRows * t.x_stride, t.x_stride);
      Amx::multiply_add<2, 5, 6>(), Amx::multiply_add<3, 5, 7>();
    }
    for (int64_t line = step * t.upcoming_lines; line < (step + 1) * t.upcoming_lines; ++line) {
      for (const std::byte* upcoming : t.upcoming) prefetch(upcoming + line * kCacheLine);
    }
  }
  Amx::store<0>(sums[0], kCacheLine), Amx::store<1>(sums[1], kCacheLine);
  if (bottom) Amx::store<2>(sums[0] + kAmxRows, kCacheLine), Amx::store<3>(sums[1] + kAmxRows, kCacheLine);
}

// Adds inputs [begin, end) of two adjacent panels to the sums of all rows. The second may be absent.
inline void multiply_amx_segment(AmxTiles& tiles, const GemmParams& p, const WideRows& x, int64_t first_panel,
                                 int64_t panels, int64_t begin, int64_t end, const std::byte* next, Words* widened,
                                 float* sums, int64_t sums_stride) {
  const int bits = traits_of(p.format).bits;
  AmxTile tile = {.x_stride = x.stride * 4};
  const std::byte* segments[2];
  for (int64_t i = 0; i < panels; ++i) {
    Words* const own = widened + i * kSegmentDepth / 2;
    if (bits < 16) widen_for_amx(own, p, first_panel + i, begin, end);
    segments[i] = bits < 16 ? reinterpret_cast<std::byte*>(own) : p.weight.at(first_panel + i, begin / 2).data;
  }
  // Each tile prefetches its share of the next segment, so memory is busy for the whole of this one.
  tile.upcoming_lines = ceil_div(bits, ceil_div(x.count, 2 * kAmxRows));
  const int64_t group = bits == 8 && p.weight_group ? p.weight_group : kSegmentDepth;
  for (int64_t row = 0; row < x.count; row += 2 * kAmxRows) {
    tile.rows = std::min<int64_t>(2 * kAmxRows, x.count - row);
    for (int64_t k = begin; k < end; k += group) {
      tile.x = reinterpret_cast<const BFloat16*>(x.row(row)) + k;
      tile.depth = std::min(group, end - k);
      for (int64_t i = 0; i < 2; ++i) {
        tile.weights[i] = segments[std::min(i, panels - 1)] + (k - begin) / kAmxDepth * kAmxTileBytes;
        tile.upcoming[i] = next + i * p.weight.byte_strides[0];
      }
      next += tile.depth / kAmxDepth * tile.upcoming_lines * kCacheLine;
      AmxSums products;
      multiply_amx_tile(tiles, tile, products);
      for (int64_t i = 0; i < panels; ++i) {
        const int64_t at = p.weight_group ? k / p.weight_group : 0;
        const Vec scale = bits == 8 ? load(&p.weight_scale.get<float>(first_panel + i, at)) : splat(1);
        for (int64_t r = 0; r < tile.rows; ++r) {
          float* const total = sums + (row + r) * sums_stride + i * kPanelWidth;
          store(total, fma(products[i][r], scale, load(total)));
        }
      }
    }
  }
}

// A segment of two panels (32 KiB) stays in L1 while the rows pass, and the same segment of those rows stays in L2
// while the panels pass. With few rows, all of x stays there, so two panels are read from end to end as two streams.
inline void multiply_with_amx(const GemmParams& p, const WideRows& x, int64_t first_panel, int64_t count) {
  const int64_t depth = round_up(p.k, kDepthAlignment), block = x.count <= 2 * kAmxRows ? 2 : kBlockPanels;
  const int64_t sums_stride = (block + 1) * kPanelWidth;
  float* const widened = task_scratch(kSegmentDepth * kPanelWidth + x.count * sums_stride);
  float* const sums = widened + kSegmentDepth * kPanelWidth;
  const auto address = [&](int64_t panel, int64_t k) { return p.weight.at(panel).data + packed_bytes(p, k); };
  AmxTiles tiles;
  for (int64_t first = first_panel; first < first_panel + count; first += block) {
    const int64_t last = std::min(first + block, first_panel + count);
    std::fill_n(sums, x.count * sums_stride, 0.0f);
    for (int64_t k = 0; k < depth; k += kSegmentDepth) {
      const int64_t end = std::min(depth, k + kSegmentDepth);
      for (int64_t panel = first; panel < last; panel += 2) {
        const std::byte* next = panel + 2 < last ? address(panel + 2, k)
                                : end < depth    ? address(first, end)
                                                 : address(last, 0);
        multiply_amx_segment(tiles, p, x, panel, std::min<int64_t>(2, last - panel), k, end, next,
                             reinterpret_cast<Words*>(widened), sums + (panel - first) * kPanelWidth, sums_stride);
      }
    }
    for (int64_t r = 0; r < x.count; ++r) {
      finish_outputs(p, x.first + r, first * kPanelWidth, sums + r * sums_stride, (last - first) * kPanelWidth);
    }
  }
}

// AMX would use up a block of 96 rows faster than its weights arrive.
constexpr PackedKernel kAmxKernel = {.prepare_inputs = narrow_inputs, .block_rows = 256, .multiply = multiply_with_amx};
