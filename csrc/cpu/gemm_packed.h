// Walks packed weights: as long streams when x has few rows, and in cache blocks when it has many.

// A segment of a tile's panels stays near the core while the rows pass, and the same segment of those rows (192 KiB)
// stays in L2 while the panels pass.
constexpr int64_t kBlockRows = 96;
constexpr int64_t kBlockPanels = 16;

// A weight format's inner loops. The arrays are indexed by the number of rows, less one.
struct PackedKernel {
  int64_t line_depth;  // Inputs in one cache line of a panel.
  int64_t tile_rows, accumulators;
  std::array<TileFunction, kTileRows> one_panel, streams;
  // Set where widening is dear enough to do once per block, rather than in every tile.
  void (*widen)(float*, const std::byte*, int64_t);
  void (*prepare_inputs)(const GemmParams&, int64_t row, float* wide);  // Set where the tiles do not take x in fp32.
  int64_t block_rows = kBlockRows;
  // Set by a matrix unit, whose tiles have other shapes than those above.
  void (*multiply)(const GemmParams&, const WideRows&, int64_t first_panel, int64_t panels);
  // Set where tiles of kTilePanels adjacent panels are faster than those of one.
  std::array<TileFunction, kTileRows> adjacent_panels;

  int64_t bytes(int64_t depth) const { return depth / line_depth * kCacheLine; }
  // How many of the remaining panels the next tiles take, and the function for such a tile.
  int64_t tile_width(int64_t panels) const { return adjacent_panels[0] && panels >= kTilePanels ? kTilePanels : 1; }
  TileFunction tile(int64_t rows, int64_t width) const { return (width == 1 ? one_panel : adjacent_panels)[rows - 1]; }
};

template <typename Step, int... I>
constexpr PackedKernel float_kernel(std::integer_sequence<int, I...>) {
  return {Step::kLineDepth,
          kTileRows,
          kAccumulators,
          {multiply_tile<Step, I + 1, 1>...},
          {multiply_tile<Step, I + 1, streams_for(I + 1, kAccumulators)>...}};
}

template <typename T, int... I>
constexpr PackedKernel fma_kernel(std::integer_sequence<int, I...> rows) {
  PackedKernel kernel = float_kernel<FmaStep<T>>(rows);
  if constexpr (std::is_same_v<T, Float8>) {
    kernel.widen = widen_panel<T>;
  } else {
    kernel.adjacent_panels = {multiply_tile<FmaStep<T>, I + 1, kTilePanels>...};
  }
  return kernel;
}

// An integer product takes a register on its way to the accumulator, so these tiles are shorter.
template <typename Weights>
constexpr int kIntegerAccumulators = kRegisters / 2 * sizeof(Vec) / sizeof(typename Weights::Products);
template <typename Weights>
constexpr int kIntegerTileRows = std::min(kTileRows, kIntegerAccumulators<Weights> / kPanelVectors);

template <typename Weights, int... I>
constexpr PackedKernel integer_kernel(std::integer_sequence<int, I...>) {
  return {kBlockDepth / InputBlock<Weights>::kLines,
          kIntegerTileRows<Weights>,
          kIntegerAccumulators<Weights>,
          {multiply_integer_tile<Weights, I + 1, 1>...},
          {multiply_integer_tile<Weights, I + 1, streams_for(I + 1, kIntegerAccumulators<Weights>)>...},
          nullptr,
          quantise_inputs<Weights>};
}

template <typename T>
constexpr PackedKernel kFloatKernel = fma_kernel<T>(std::make_integer_sequence<int, kTileRows>());
template <typename Weights>
constexpr PackedKernel kIntegerKernel =
    integer_kernel<Weights>(std::make_integer_sequence<int, kIntegerTileRows<Weights>>());

inline const PackedKernel& packed_kernel(const GemmParams& p) {
  const auto choose = extended_tiles().packed_kernel;
  if (const PackedKernel* extended = choose ? choose(p) : nullptr) return *extended;
  switch (p.format) {
    case WeightFormat::kPlain: break;
    case WeightFormat::kBFloat16: return kFloatKernel<BFloat16>;
    case WeightFormat::kFloat16: return kFloatKernel<Float16>;
    case WeightFormat::kFloat32: return kFloatKernel<float>;
    case WeightFormat::kFloat8: return kFloatKernel<Float8>;
    case WeightFormat::kInt8: return kIntegerKernel<Int8Weights>;
    case WeightFormat::kInt4: return kIntegerKernel<Int4Weights>;
    case WeightFormat::kUint4: return kIntegerKernel<Uint4Weights>;
    case WeightFormat::kMxfp4: return kIntegerKernel<Mxfp4Weights>;
  }
  std::abort();  // The bindings let only packed formats come here.
}

// A tile from one panel on and over all of K, with x, sums and prefetching still to be filled in.
inline Tile tile_at(const GemmParams& p, const WideRows& x, int64_t panel) {
  Tile tile = {};
  tile.x_stride = x.stride;
  tile.weights = p.weight.at(panel).data;
  tile.panel_bytes = p.weight.byte_strides[0];
  tile.scales = p.weight_scale.at(panel);
  tile.scale_panel_bytes = p.weight_scale.byte_strides[0];
  tile.k_end = round_up(p.k, kDepthAlignment);
  tile.group = p.weight_group ? p.weight_group : tile.k_end;
  return tile;
}

constexpr int64_t kBytesInFlight = 2048;  // How far a thread prefetches, shared among its streams.

// All of x fits one tile, so each weight is read once and memory sets the pace. The panels are cut into
// equal runs that are read side by side, since one core cannot fill the bus from a single stream.
inline void stream_panels(const GemmParams& p, const WideRows& x, int64_t first, int64_t count) {
  const PackedKernel& kernel = packed_kernel(p);
  const int64_t streams = streams_for(x.count, kernel.accumulators), run = count / streams;

  const auto multiply = [&](TileFunction function, int64_t panel, int64_t panels) {
    alignas(kCacheLine) float sums[kAccumulators * kLanes] = {};
    Tile tile = tile_at(p, x, panel);
    tile.x = x.data;
    tile.panel_bytes *= run;
    tile.scale_panel_bytes *= run;
    tile.sums = sums;
    tile.sums_stride = panels * kPanelWidth;
    tile.upcoming = tile.weights + kBytesInFlight / panels;
    tile.upcoming_step = kCacheLine;
    function(tile);
    for (int64_t r = 0; r < x.count; ++r) {
      for (int64_t s = 0; s < panels; ++s) {
        float* outputs = sums + (r * panels + s) * kPanelWidth;
        finish_outputs(p, x.first + r, (panel + s * run) * kPanelWidth, outputs, kPanelWidth);
      }
    }
  };
  for (int64_t i = 0; i < run; ++i) multiply(kernel.streams[x.count - 1], first + i, streams);
  for (int64_t i = run * streams; i < count; ++i) multiply(kernel.one_panel[x.count - 1], first + i, 1);
}

inline void multiply_block(const GemmParams& p, const WideRows& x, int64_t first_panel, int64_t panels) {
  const int64_t rows = x.count;
  const PackedKernel& kernel = packed_kernel(p);
  const int64_t depth = round_up(p.k, kDepthAlignment), tiles = ceil_div(rows, kernel.tile_rows);
  const int64_t sums_stride = (panels + 1) * kPanelWidth;  // The spare line spreads rows over cache sets.
  constexpr int64_t kSegmentFloats = kSegmentDepth * kPanelWidth;
  float* const widened = task_scratch(kTilePanels * kSegmentFloats + rows * sums_stride);
  float* const sums = widened + kTilePanels * kSegmentFloats;
  std::fill_n(sums, rows * sums_stride, 0.0f);
  const PackedKernel& tile_kernel = kernel.widen ? kFloatKernel<float> : kernel;

  for (int64_t k = 0; k < depth; k += kSegmentDepth) {
    const int64_t k_end = std::min(depth, k + kSegmentDepth);
    const auto segment = [&](int64_t panel, int64_t from) {
      return p.weight.at(first_panel + panel).data + kernel.bytes(from);
    };
    for (int64_t panel = 0, width; panel < panels; panel += width) {
      width = tile_kernel.tile_width(panels - panel);
      Tile tile = tile_at(p, x, first_panel + panel);
      tile.k_begin = k;
      tile.k_end = k_end;
      tile.weights = segment(panel, k);
      tile.sums_stride = sums_stride;
      if (kernel.widen) {
        for (int64_t i = 0; i < width; ++i) {
          kernel.widen(widened + i * kSegmentFloats, segment(panel + i, k), k_end - k);
        }
        tile.weights = reinterpret_cast<const std::byte*>(widened);
        tile.panel_bytes = kSegmentFloats * sizeof(float);
      }
      // Each tile prefetches its share of the next segment, so memory is busy for the whole of this one.
      const std::byte* next = panel + width < panels ? segment(panel + width, k)
                              : k_end < depth        ? segment(0, k_end)
                                                     : segment(panels, 0);
      const int64_t lines = (k_end - k) / tile_kernel.line_depth;
      tile.upcoming_step = ceil_div(kernel.bytes(k_end - k), lines * tiles);
      for (int64_t i = 0; i < tiles; ++i) {
        const Share share(rows, tiles, i);
        tile.x = x.row(share.begin);
        tile.sums = sums + share.begin * sums_stride + panel * kPanelWidth;
        tile.upcoming = next + i * lines * tile.upcoming_step;
        tile_kernel.tile(share.size, width)(tile);
      }
    }
  }
  for (int64_t r = 0; r < rows; ++r) {
    finish_outputs(p, x.first + r, first_panel * kPanelWidth, sums + r * sums_stride, panels * kPanelWidth);
  }
}

// For at most the kernel's block_rows.
inline void multiply_packed(const GemmParams& p, const WideRows& x, int64_t first_panel, int64_t panels) {
  const PackedKernel& kernel = packed_kernel(p);
  if (kernel.multiply) return kernel.multiply(p, x, first_panel, panels);
  if (x.count <= kernel.tile_rows) return stream_panels(p, x, first_panel, panels);
  for (int64_t i = 0; i < panels; i += kBlockPanels) {
    multiply_block(p, x, first_panel + i, std::min(kBlockPanels, panels - i));
  }
}
