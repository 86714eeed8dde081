// out = x * weight^T + bias + residual. x is widened once, a batch of rows at a time.

constexpr int64_t kWideRowsFloats = 1 << 20;

inline void widen_input(const GemmParams& p, int64_t row, float* target) {
  const int64_t depth = round_up(p.k, kDepthAlignment);
  load_row(target, p.x.at(row), p.k);
  std::fill(target + p.k, target + depth, 0.0f);
  if (p.x_scale) {
    for (int64_t k = 0; k < p.k; k += p.x_group) {
      scale_row(target + k, p.x_scale.get<float>(row, k / p.x_group), std::min(p.x_group, p.k - k));
    }
  }
  if (p.format == WeightFormat::kInt8) quantise_inputs<Int8Weights>(target, depth);
  if (p.format == WeightFormat::kInt4) quantise_inputs<Int4Weights>(target, depth);
}

inline void gemm(const GemmParams& p) {
  // An odd number of cache lines, so that the rows of a tile fall in different sets.
  const int64_t stride = round_up(p.k, kDepthAlignment) + kCacheLine / sizeof(float);
  const int64_t max_rows = round_up(ceil_div(kWideRowsFloats, stride), kBlockRows);
  const int64_t batches = ceil_div(p.m, max_rows);
  for (int64_t i = 0; i < batches; ++i) {
    const Share rows(p.m, batches, i);
    const WideRows x = {call_scratch(rows.size * stride), stride, rows.begin, rows.size};
    parallel_for(x.count, grain_for(p.k), [&](int64_t begin, int64_t end) {
      for (int64_t r = begin; r < end; ++r) widen_input(p, x.first + r, x.row(r));
    });
    p.format == WeightFormat::kPlain ? multiply_plain(p, x) : multiply_packed(p, x);
  }
}
