// out = x * weight^T + bias + residual. x is widened once, a batch of rows at a time.

constexpr int64_t kWideRowsFloats = 1 << 20;
constexpr int64_t kSpareRows =
    16;  // A matrix unit reads whole tiles, past the last row. What it finds there is dropped.

inline void prepare_input(const GemmParams& p, const WideRows& x, int64_t i) {
  const bool is_plain = p.format == WeightFormat::kPlain;
  const auto prepare = is_plain ? bf16_dot_tiles(p) ? narrow_inputs : nullptr : packed_kernel(p).prepare_inputs;
  const int64_t depth = round_up(p.k, kDepthAlignment), row = x.first + i;
  float* const wide = prepare ? task_scratch(depth) : x.row(i);
  load_row(wide, p.x.at(row), p.k);
  std::fill(wide + p.k, wide + depth, 0.0f);
  if (p.x_scale && !(prepare && p.x.dtype == Dtype::kInt8)) {
    for (int64_t k = 0; k < p.k; k += p.x_group) {
      scale_row(wide + k, p.x_scale.get<float>(row, k / p.x_group), std::min(p.x_group, p.k - k));
    }
  }
  if (prepare) prepare(p, wide, x, i);
}

// Rows of x that share a weight.
struct ServedRows {
  int64_t begin, end, weight;
};

// One run for a dense GEMM. For a grouped one, a run for each weight, and the other rows are zeroed.
inline std::vector<ServedRows> served_rows(const GemmParams& p) {
  if (!p.grouped) return {{0, p.m, 0}};
  std::vector<ServedRows> runs;
  int64_t row = 0;
  for (int64_t group = 0; group < p.groups.first + p.groups.weights; ++group) {
    const int64_t begin = std::exchange(row, row + p.groups.sizes.index(group));
    if (group >= p.groups.first && begin < row) runs.push_back({begin, row, group - p.groups.first});
  }
  const int64_t first = runs.empty() ? row : runs.front().begin;
  for (int64_t r = 0; r < p.m; ++r) {
    if (r < first || r >= row) std::memset(p.out.at(r).data, 0, p.n * size_of(p.out.dtype));
  }
  return runs;
}

inline int64_t block_rows(const GemmParams& p) {
  return p.format == WeightFormat::kPlain ? kDotBlockRows : packed_kernel(p).block_rows;
}

// A GEMM with more rows than this uses the wide tile.
inline int64_t narrow_tile_rows(const GemmParams& p) {
  return p.format == WeightFormat::kPlain ? kTileRows : packed_kernel(p).tile_rows;
}

// All the runs share one parallel region, whose items are a block of rows by kPanelWidth outputs.
inline void multiply_served_rows(const GemmParams& p, const WideRows& x, const std::vector<ServedRows>& runs) {
  std::vector<std::pair<WideRows, int64_t>> blocks;
  for (const ServedRows& run : runs) {
    const int64_t begin = std::max(run.begin, x.first), rows = std::min(run.end, x.first + x.count) - begin;
    const int64_t parts = ceil_div(rows, block_rows(p));
    for (int64_t i = 0; i < parts; ++i) {
      const Share share(rows, parts, i);
      blocks.emplace_back(x.slice(begin - x.first + share.begin, share.size), run.weight);
    }
  }
  const int64_t units = ceil_div(p.out_width(), kPanelWidth), items = std::ssize(blocks) * units;
  int64_t grain = std::max(grain_for(kPanelWidth * p.k), std::min<int64_t>(4, items / (4 * thread_count())));
  // Wide tiles gain enough to be worth leaving up to half of the threads idle.
  if (x.count > narrow_tile_rows(p) && 2 * items >= kWidePanels * thread_count()) grain = round_up(grain, kWidePanels);
  parallel_for(items, grain, [&](int64_t begin, int64_t end) {
    GemmParams own = p;
    for (int64_t count; begin < end; begin += count) {
      const auto& [rows, weight] = blocks[begin / units];
      own.weight.data = p.weight.data + weight * p.groups.weight_bytes;
      if (p.weight_scale) own.weight_scale.data = p.weight_scale.data + weight * p.groups.weight_scale_bytes;
      if (p.bias) own.bias.data = p.bias.at(weight).data;
      count = std::min(end - begin, units - begin % units);
      (p.swiglu ? multiply_with_swiglu : multiply_panels)(own, rows, begin % units, count);
    }
  });
}

inline void gemm(const GemmParams& p) {
  const std::vector<ServedRows> runs = served_rows(p);
  if (runs.empty()) return;
  // Rows in fp32 lie an odd number of cache lines apart, so that those of a tile fall in different sets.
  const int64_t group_words = p.format == WeightFormat::kPlain ? 0 : packed_kernel(p).input_group_words;
  const int64_t stride = group_words ? group_words : round_up(p.k, kDepthAlignment) + kCacheLine / sizeof(float);
  const int64_t row_words = stride * (group_words ? std::max<int64_t>(ceil_div(p.k, kInputGroup), 1) : 1);
  const int64_t max_rows = round_up(ceil_div(kWideRowsFloats, row_words), block_rows(p));
  const int64_t first = runs.front().begin, served = runs.back().end - first, batches = ceil_div(served, max_rows);
  for (int64_t i = 0; i < batches; ++i) {
    const Share rows(served, batches, i);
    // With an odd number of rows between them, the InputGroups of one row fall in different cache sets.
    const int64_t odd_rows = rows.size | 1;
    float* const scratch = call_scratch(odd_rows * row_words + kSpareRows * group_words);
    const WideRows x = {scratch, stride, first + rows.begin, rows.size, odd_rows * stride};
    parallel_for(x.count, grain_for(p.k), [&](int64_t begin, int64_t end) {
      for (int64_t r = begin; r < end; ++r) {
        if (r + 1 < end) prefetch_bytes(p.x.at(x.first + r + 1).data, p.k * size_of(p.x.dtype));
        prepare_input(p, x, r);
      }
    });
    multiply_served_rows(p, x, runs);
  }
}
