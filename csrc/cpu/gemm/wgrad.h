// The weight gradient of a grouped GEMM, on the dense GEMM's fp32 tiles. The sum runs over a group's rows, so
// 16 columns of x play the part of a panel, and the transposed gradient that of the inputs.

constexpr int64_t kWgradRows = 96, kWgradDepth = 256;
constexpr int64_t kWgradColumns = kBlockPanels * kPanelWidth;

// One block of out[group]: up to kWgradRows of its rows from `row`, by kWgradColumns from `column`.
inline void wgrad_block(const WgradParams& p, int64_t group, ServedRows run, int64_t row, int64_t column) {
  const int64_t rows = std::min(kWgradRows, p.n - row), columns = std::min(kWgradColumns, p.k - column);
  constexpr int64_t kSumsStride = kWgradColumns + kPanelWidth, kGradStride = kWgradDepth + kPanelWidth;
  constexpr int64_t kPanelFloats = (kWgradDepth + 1) * kPanelWidth;  // Each spare line spreads the cache sets.
  float* const sums = task_scratch(kWgradRows * (kSumsStride + kGradStride) + kBlockPanels * kPanelFloats);
  float *const grad = sums + kWgradRows * kSumsStride, *const panels = grad + kWgradRows * kGradStride;
  std::fill_n(sums, rows * kSumsStride, 0.0f);

  for (int64_t first = run.begin; first < run.end; first += kWgradDepth) {
    const int64_t depth = std::min(kWgradDepth, run.end - first);
    alignas(kCacheLine) float x_row[kWgradColumns] = {}, grad_row[kWgradRows];
    for (int64_t i = 0; i < depth; ++i) {
      load_row(x_row, p.x.at(first + i) + column, columns);
      for (int64_t c = 0; c < columns; c += kPanelWidth) {
        std::copy_n(x_row + c, kPanelWidth, panels + c / kPanelWidth * kPanelFloats + i * kPanelWidth);
      }
      load_row(grad_row, p.grad.at(first + i) + row, rows);
      for (int64_t r = 0; r < rows; ++r) grad[r * kGradStride + i] = grad_row[r];
    }
    Tile tile = {.x = grad, .x_stride = kGradStride, .group = depth, .k_end = depth, .sums_stride = kSumsStride};
    tile.panel_bytes = kPanelFloats * sizeof(float);
    for (int64_t c = 0; c < columns;) {
      tile.upcoming = tile.weights = reinterpret_cast<const std::byte*>(panels + c / kPanelWidth * kPanelFloats);
      tile.sums = sums + c;
      c += kPanelWidth * multiply_fp32_panels(tile, rows, ceil_div(columns - c, kPanelWidth));
    }
  }
  for (int64_t r = 0; r < rows; ++r) store_row(p.out.at(group, row + r) + column, sums + r * kSumsStride, columns);
}

inline void wgrad(const WgradParams& p) {
  std::vector<int64_t> starts(p.groups + 1);
  for (int64_t group = 0; group < p.groups; ++group) starts[group + 1] = starts[group] + p.sizes.index(group);
  const int64_t across = ceil_div(p.k, kWgradColumns), blocks = ceil_div(p.n, kWgradRows) * across;
  parallel_for(p.groups * blocks, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t group = i / blocks, block = i % blocks;
      wgrad_block(p, group, {starts[group], starts[group + 1]}, block / across * kWgradRows,
                  block % across * kWgradColumns);
    }
  });
}
