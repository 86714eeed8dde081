// Walks packed weights: as long streams when x has few rows, and in cache blocks when it has many.

// A segment of a tile's panels stays in L1 while the rows pass, and the same segment of a block of rows stays in L2
// while so many panels pass.
constexpr int64_t kBlockPanels = 16;

constexpr int64_t kBytesInFlight = 4096;  // How far a thread prefetches, shared among its streams.

inline int64_t packed_bytes(const GemmParams& p, int64_t depth) {
  return depth * kPanelWidth * traits_of(p.format).bits / 8;
}

// A tile from one panel on, for all the rows of x and the segment from `k`. Its sums and its prefetching are left out.
inline Tile tile_at(const GemmParams& p, const PackedKernel& kernel, const WideRows& x, int64_t panel, int64_t k) {
  const int64_t depth = round_up(p.k, kDepthAlignment);
  return {.x = x.data,
          .x_stride = x.stride,
          .weights = p.weight.at(panel).data + packed_bytes(p, k),
          .panel_bytes = p.weight.byte_strides[0],
          .scales = p.weight_scale.at(panel),
          .scale_panel_bytes = p.weight_scale.byte_strides[0],
          .group = scaled_group(p, depth),
          .k_begin = k,
          .k_end = std::min(depth, k + kernel.segment_depth),
          .rows = x.count,
          .run = kernel.run_depth ? kernel.run_depth(p) : 0,
          .depth = depth,
          .x_group_stride = x.group_stride,
          .upcoming_panel_bytes = p.weight.byte_strides[0]};
}

// Takes a segment of so many panels through `multiply`, with what must come before and after the tiles. It changes
// the tile in place, since copying one for each segment shows in the time of a decode step.
template <typename Multiply>
FUSEDOPS_INLINE void around_tiles(const GemmParams& p, const PackedKernel& kernel, Tile& tile, int64_t panels,
                                  SegmentScales* segments, const Multiply& multiply) {
  const Span stored = tile.scales;
  const int64_t stored_panel_bytes = tile.scale_panel_bytes;
  if (p.scale_lines.fp16) widen_scales(p, tile, panels, segments);
  multiply(tile);
  if (p.scale_lines.offsets) kernel.add_offsets(tile, segments, panels);
  if (p.scale_lines.fp16) tile.scales = stored, tile.scale_panel_bytes = stored_panel_bytes;
}

// All of x fits one tile, so each weight is read once and memory sets the pace. The panels are cut into
// equal runs that are read side by side, since one core cannot fill the bus from a single stream.
inline void stream_panels(const GemmParams& p, const PackedKernel& kernel, const WideRows& x, int64_t first,
                          int64_t count) {
  const int64_t streams = streams_for(x.count, kernel.accumulators), run = count / streams;
  const int64_t depth = round_up(p.k, kDepthAlignment), segment_bytes = packed_bytes(p, kernel.segment_depth);
  const int64_t width = count * kPanelWidth;
  float* const outputs = task_scratch(x.count * width);
  Tile start = tile_at(p, kernel, x, first, 0);
  start.upcoming_step = kCacheLine;
  SegmentScales segments[kMaxStreams];

  const auto multiply = [&](TileFunction function, int64_t panel, int64_t panels) {
    Vec sums[kAccumulators];
    std::memset(sums, 0, x.count * panels * kPanelWidth * sizeof(float));
    Tile tile = start;
    tile.weights += panel * tile.panel_bytes;
    if (tile.scales.data) tile.scales.data += panel * tile.scale_panel_bytes;
    tile.upcoming_panel_bytes = tile.panel_bytes *= run;
    tile.scale_panel_bytes *= run;
    tile.sums = reinterpret_cast<float*>(sums), tile.sums_stride = panels * kPanelWidth;
    for (; tile.k_begin < depth; tile.k_begin = tile.k_end, tile.weights += segment_bytes) {
      tile.k_end = std::min(depth, tile.k_begin + kernel.segment_depth);
      tile.upcoming = tile.weights + kBytesInFlight / panels;
      around_tiles(p, kernel, tile, panels, segments, [&](const Tile& segment) FUSEDOPS_INLINE_LAMBDA {
        function(segment);
        if (kernel.add_kept_inputs) kernel.add_kept_inputs(segment, panels);
      });
    }
    const Vec* sum = sums;
    for (int64_t r = 0; r < x.count; ++r) {
      for (int64_t s = 0; s < panels; ++s) {
        FUSEDOPS_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          store(outputs + r * width + (panel + s * run) * kPanelWidth + v * kLanes, *sum++);
        }
      }
    }
  };
  for (int64_t i = 0; i < run; ++i) multiply(kernel.streams[x.count - 1], i, streams);
  for (int64_t i = run * streams; i < count; ++i) multiply(kernel.one_panel[x.count - 1], i, 1);
  for (int64_t r = 0; r < x.count; ++r) finish_outputs(p, x.first + r, first * kPanelWidth, outputs + r * width, width);
}

// Passes all the rows by a segment of kWidePanels panels, or of one. `next` is the segment that follows it.
inline void multiply_segment(const GemmParams& p, const PackedKernel& kernel, Tile tile, bool is_wide,
                             const std::byte* next, std::byte* unpacked) {
  const int64_t depth = tile.k_end - tile.k_begin, bytes = packed_bytes(p, depth);
  int64_t lines = bytes / kCacheLine;
  if (is_wide && kernel.unpack) {
    lines = depth * kPanelWidth * kernel.unpacked_bits / 8 / kCacheLine;
    for (int64_t i = 0; i < kWidePanels; ++i) {
      kernel.unpack(unpacked + i * lines * kCacheLine, tile.weights + i * tile.panel_bytes, bytes);
    }
    tile.weights = unpacked;
    tile.panel_bytes = lines * kCacheLine;
  }
  // Each tile prefetches its share of the next segment, so memory is busy for the whole of this one.
  const int64_t rows = tile.rows, tiles = ceil_div(rows, is_wide ? kernel.wide_rows : kernel.tile_rows);
  tile.upcoming = next;
  tile.upcoming_step = ceil_div(bytes, lines * tiles);
  for (int64_t i = 0; i < tiles; ++i) {
    tile.rows = rows / tiles + (i < rows % tiles);
    (is_wide ? kernel.wide : kernel.one_panel[tile.rows - 1])(tile);
    if (kernel.add_kept_inputs_to_wide_tile) {
      is_wide ? kernel.add_kept_inputs_to_wide_tile(tile) : kernel.add_kept_inputs(tile, 1);
    }
    tile.x += tile.rows * tile.x_stride, tile.sums += tile.rows * tile.sums_stride;
    tile.upcoming += lines * tile.upcoming_step;
  }
}

inline void multiply_block(const GemmParams& p, const PackedKernel& kernel, const WideRows& x, int64_t first_panel,
                           int64_t panels) {
  constexpr int64_t kUnpackedFloats = kWidePanels * kSegmentDepth * kPanelWidth;
  const int64_t depth = round_up(p.k, kDepthAlignment), last_panel = first_panel + panels;
  const int64_t sums_stride = (panels + 1) * kPanelWidth;  // The spare line spreads rows over cache sets.
  float* const unpacked = task_scratch(kUnpackedFloats + x.count * sums_stride);
  float* const sums = unpacked + kUnpackedFloats;
  std::fill_n(sums, x.count * sums_stride, 0.0f);
  SegmentScales segments[kBlockPanels];

  const auto multiply = [&](const Tile& segment) {
    Tile tile = segment;
    for (int64_t panel = first_panel, width; panel < last_panel; panel += width) {
      width = last_panel - panel >= kWidePanels ? kWidePanels : 1;
      const std::byte* next = panel + width < last_panel ? tile.weights + width * tile.panel_bytes
                              : tile.k_end < depth       ? p.weight.at(first_panel).data + packed_bytes(p, tile.k_end)
                                                         : p.weight.at(last_panel).data;
      multiply_segment(p, kernel, tile, width == kWidePanels, next, reinterpret_cast<std::byte*>(unpacked));
      tile.weights += width * tile.panel_bytes, tile.sums += width * kPanelWidth;
      if (tile.scales.data) tile.scales.data += width * tile.scale_panel_bytes;
    }
    if (kernel.add_kept_inputs && !kernel.add_kept_inputs_to_wide_tile) kernel.add_kept_inputs(segment, panels);
  };
  for (int64_t k = 0; k < depth; k += kernel.segment_depth) {
    Tile tile = tile_at(p, kernel, x, first_panel, k);
    tile.sums = sums, tile.sums_stride = sums_stride;
    around_tiles(p, kernel, tile, panels, segments, multiply);
  }
  for (int64_t r = 0; r < x.count; ++r) {
    if (r + kRowsAhead < x.count) {
      prefetch_outputs(p, x.first + r + kRowsAhead, first_panel * kPanelWidth, panels * kPanelWidth);
    }
    finish_outputs(p, x.first + r, first_panel * kPanelWidth, sums + r * sums_stride, panels * kPanelWidth);
  }
}

inline void multiply_panels_by_tiles(const GemmParams& p, const WideRows& x, int64_t first_panel, int64_t panels) {
  const PackedKernel& kernel = packed_kernel(p);
  if (x.count <= kernel.tile_rows) return stream_panels(p, kernel, x, first_panel, panels);
  for (int64_t i = 0; i < panels; i += kBlockPanels) {
    multiply_block(p, kernel, x, first_panel + i, std::min(kBlockPanels, panels - i));
  }
}

// For at most the kernel's block_rows.
inline void multiply_packed(const GemmParams& p, const WideRows& x, int64_t first_panel, int64_t panels) {
  const auto own = packed_kernel(p).multiply;
  (own ? own : multiply_panels_by_tiles)(p, x, first_panel, panels);
}
