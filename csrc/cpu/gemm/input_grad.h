// The gradient of a GEMM's input through a packed weight: grad [m, n] times the weight [n, k].
//
// It is computed transposed, on the dense GEMM's fp32 tiles. A widened block of the weight, whose panels lie side by
// side as [k][n], plays the part of x, and 16 rows of the transposed gradient that of a panel.

constexpr int64_t kGradRows = 512, kGradOutputs = 4 * kSegmentDepth;  // Of the gradient, transposed at a time.
constexpr int64_t kGradInputs = 96;                                   // Of the weight, widened at a time.
constexpr int64_t kGradPanelFloats = (kGradOutputs + 1) * kPanelWidth;

struct TransposedGrad {
  float* panels;  // [rows / 16][outputs][16]
  int64_t rows, first_output, outputs;
};

// Pads with zeros, to whole panels both ways.
inline void transpose_grad(const View& grad, int64_t first_row, const TransposedGrad& out) {
  parallel_for(round_up(out.rows, kPanelWidth), kPanelWidth, [&](int64_t begin, int64_t end) {
    float* const row = task_scratch(kGradOutputs);
    for (int64_t r = begin; r < end; ++r) {
      std::fill_n(row, round_up(out.outputs, kPanelWidth), 0.0f);
      if (r < out.rows) load_row(row, grad.at(first_row + r) + out.first_output, out.outputs);
      float* const column = out.panels + r / kPanelWidth * kGradPanelFloats + r % kPanelWidth;
      for (int64_t i = 0; i < round_up(out.outputs, kPanelWidth); ++i) column[i * kPanelWidth] = row[i];
    }
  });
}

// Adds to sums[k][row], for at most kGradInputs inputs [begin, end).
inline void add_input_grad_block(const GemmParams& p, const TransposedGrad& grad, int64_t begin, int64_t end,
                                 float* sums, int64_t sums_stride) {
  constexpr int64_t kStride = kSegmentDepth + kPanelWidth;
  float* const block = task_scratch(kGradInputs * kStride);
  for (int64_t first = 0; first < grad.outputs; first += kSegmentDepth) {
    const int64_t depth = std::min(kSegmentDepth, round_up(grad.outputs, kPanelWidth) - first);
    for (int64_t n = 0; n < depth; n += kPanelWidth) {
      const auto widen = [&](int64_t k, int v, Vec a, Vec b, Vec scale) FUSEDOPS_INLINE_LAMBDA {
        float* const target = block + (k - begin) * kStride + n + v * kLanes;
        store(target, a * scale), store(target + kStride, b * scale);
      };
      visit_weight_pairs(p, (grad.first_output + first + n) / kPanelWidth, begin, end, widen);
    }
    Tile tile = {.x = block, .x_stride = kStride, .group = depth, .k_end = depth, .sums_stride = sums_stride};
    tile.panel_bytes = kGradPanelFloats * sizeof(float);
    for (int64_t row = 0; row < grad.rows;) {
      const float* const panel = grad.panels + row / kPanelWidth * kGradPanelFloats + first * kPanelWidth;
      tile.upcoming = tile.weights = reinterpret_cast<const std::byte*>(panel);
      tile.sums = sums + begin * sums_stride + row;
      row += kPanelWidth * multiply_fp32_panels(tile, end - begin, ceil_div(grad.rows - row, kPanelWidth));
    }
  }
}

inline void input_grad_of_rows(const GemmParams& p, int64_t first_row, int64_t rows) {
  const int64_t depth = round_up(p.k, kDepthAlignment), panels = ceil_div(rows, kPanelWidth);
  const int64_t stride = (panels | 1) * kPanelWidth;  // An odd number of cache lines.
  float* const sums = call_scratch(depth * stride + panels * kGradPanelFloats);
  std::fill_n(sums, depth * stride, 0.0f);
  for (int64_t output = 0; output < p.n; output += kGradOutputs) {
    const TransposedGrad grad = {sums + depth * stride, rows, output, std::min(kGradOutputs, p.n - output)};
    transpose_grad(p.x, first_row, grad);
    parallel_for(depth, kDepthAlignment, [&](int64_t begin, int64_t end) {
      for (int64_t k = begin; k < end; k += kGradInputs) {
        add_input_grad_block(p, grad, k, std::min(end, k + kGradInputs), sums, stride);
      }
    });
  }
  parallel_for(rows, kPanelWidth, [&](int64_t begin, int64_t end) {
    float* const row = task_scratch(p.k);
    for (int64_t r = begin; r < end; ++r) {
      for (int64_t k = 0; k < p.k; ++k) row[k] = sums[k * stride + r];
      store_row(p.out.at(first_row + r), row, p.k);
    }
  });
}

// `x` is the gradient of the product, and `out` is [m, k].
inline void input_grad(const GemmParams& p) {
  for (int64_t row = 0; row < p.m; row += kGradRows) input_grad_of_rows(p, row, std::min(kGradRows, p.m - row));
}
