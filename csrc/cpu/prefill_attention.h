// Prefill: many queries of one sequence against its cache, with an online softmax.
//
// Queries lie across the lanes, 16 to a panel. Both products then have the GEMM's shape, with K or V as the
// broadcast operand, and the softmax needs no horizontal step.

constexpr int64_t kQueryPanels = 8;  // Share each widened block of K and V.
constexpr int64_t kKeyBlock = 48;
static_assert(kKeyBlock % kTileRows == 0);

using PanelRow = Vec[kPanelVectors];

// out[row] = out[row] * keep + sum over i of a[row][i] * b[i]. Without `keep`, out is only written.
FUSEDOPS_INLINE void broadcast_product(const float* a, int64_t row_stride, int64_t depth_stride, const PanelRow* b,
                                       int64_t depth, const Vec* keep, PanelRow* out) {
  Vec sums[kTileRows][kPanelVectors] = {};
#pragma GCC unroll 2
  for (int64_t i = 0; i < depth; ++i) {
    FUSEDOPS_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      const Vec factor = splat(a[r * row_stride + i * depth_stride]);
      FUSEDOPS_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = fma(b[i][v], factor, sums[r][v]);
    }
  }
  FUSEDOPS_UNROLL
  for (int r = 0; r < kTileRows; ++r) {
    FUSEDOPS_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) out[r][v] = keep ? fma(out[r][v], keep[v], sums[r][v]) : sums[r][v];
  }
}

// A block of keys or values in fp32. Rows have room for a whole number of tiles, and start on cache lines
// an odd number apart.
constexpr int64_t kWideHeadStride = kMaxHeadDim + kCacheLine / sizeof(float);

struct QueryPanel {
  PanelRow peak, total;
  Ints position[kPanelVectors];  // Relative to the first query of the chunk.
  int64_t first_key, end_key;    // The keys that any of these queries sees.
  PanelRow query[kMaxHeadDim];
  PanelRow output[kWideHeadStride];
};

struct PrefillScratch {
  QueryPanel panels[kQueryPanels];
  PanelRow scores[kKeyBlock];
  float keys[kKeyBlock * kWideHeadStride], values[kKeyBlock * kWideHeadStride];
};

// The queries that one row of the batch has for one KV head. They are numbered by token, then by head within the group.
struct QueryChunk {
  int64_t row, kv_head, group;
  QuerySpan tokens;

  int64_t count() const { return tokens.count * group; }
  int64_t panels() const { return ceil_div(count(), kPanelWidth); }
  KeyRange keys_of(const AttentionParams& p, int64_t query) const {
    return p.keys_of(row, tokens.count - 1 - query / group);
  }
  Span at(const View& view, int64_t query) const {
    return view.at(tokens.first + query / group, kv_head * group + query % group);
  }
};

inline float score_scale(const AttentionParams& p) { return p.scale * p.cache.k_scale.scalar_or(1); }

// The two products with a block of keys and values, on the vector unit.
struct FmaProducts {
  const AttentionParams& p;
  PrefillScratch& s;

  void prepare_queries(QueryPanel& panel) const {
    scale_row(reinterpret_cast<float*>(panel.query), score_scale(p), p.cache.head_dim * kPanelWidth);
  }

  // slot_of(cache, i) is key or value `i` of the block. It may be asked for more than `count`, to fill a tile.
  template <typename SlotOf>
  void load_block(const AttentionParams&, int64_t count, const SlotOf& slot_of) const {
    const int64_t head_dim = p.cache.head_dim;
    for (int64_t i = 0; i < round_up(count, kTileRows); ++i) {
      load_row(s.keys + i * kWideHeadStride, slot_of(p.cache.k, i), head_dim);
      load_row(s.values + i * kWideHeadStride, slot_of(p.cache.v, i), head_dim);
      std::fill_n(s.values + i * kWideHeadStride + head_dim, kTileRows, 0.0f);
    }
  }

  void find_scores(const QueryPanel& panel, int64_t count) const {
    for (int64_t i = 0; i < count; i += kTileRows) {
      broadcast_product(s.keys + i * kWideHeadStride, kWideHeadStride, 1, panel.query, p.cache.head_dim, nullptr,
                        s.scores + i);
    }
  }

  // output = output * keep + probabilities * values. The probabilities have taken the place of the scores.
  void add_values(QueryPanel& panel, int64_t count, const PanelRow& keep) const {
    for (int64_t d = 0; d < p.cache.head_dim; d += kTileRows) {
      broadcast_product(s.values + d, 1, kWideHeadStride, s.scores, count, keep, panel.output + d);
    }
  }
};

inline void start_panel(const AttentionParams& p, const QueryChunk& chunk, int64_t first, QueryPanel& panel) {
  const int64_t head_dim = p.cache.head_dim, last = std::min(first + kPanelWidth, chunk.count()) - 1;
  for (int64_t i = 0; i < kPanelWidth; ++i) {
    const int64_t query = std::min(first + i, last);
    float features[kMaxHeadDim];
    load_row(features, chunk.at(p.q, query), head_dim);
    for (int64_t d = 0; d < head_dim; ++d) panel.query[d][i / kLanes][i % kLanes] = features[d];
    panel.position[i / kLanes][i % kLanes] = query / chunk.group;
  }
  for (int v = 0; v < kPanelVectors; ++v) {
    panel.peak[v] = splat(std::numeric_limits<float>::lowest());
    panel.total[v] = Vec{};
  }
  std::memset(panel.output, 0, round_up(head_dim, kTileRows) * sizeof(PanelRow));
  panel.first_key = chunk.keys_of(p, first).begin;
  panel.end_key = chunk.keys_of(p, last).end;
}

// Takes the scores of `count` keys into the panel's running softmax, and finds by how much its output so far must
// shrink. The first key is `first_age` positions before the chunk's first query.
inline void update_softmax(const AttentionParams& p, int64_t first_age, int64_t count, PrefillScratch& s,
                           QueryPanel& panel, PanelRow& keep) {
  const uint32_t window = std::min<int64_t>(p.window, INT32_MAX);
  for (int v = 0; v < kPanelVectors; ++v) {
    Vec peak = panel.peak[v], total = {};
    Words age = (Words)(panel.position[v] + static_cast<int32_t>(first_age));
    for (int64_t i = 0; i < count; ++i, age -= 1) {
      // Unsigned, a key in the future is older than any window.
      s.scores[i][v] = age < window ? s.scores[i][v] : splat(-kInfinity);
      peak = max(peak, s.scores[i][v]);
    }
    for (int64_t i = 0; i < count; ++i) total += s.scores[i][v] = exp(s.scores[i][v] - peak);
    keep[v] = exp(panel.peak[v] - peak);
    panel.total[v] = fma(panel.total[v], keep[v], total);
    panel.peak[v] = peak;
  }
}

inline void finish_panel(const AttentionParams& p, const QueryChunk& chunk, int64_t first, const QueryPanel& panel) {
  for (int64_t i = 0; i < std::min(kPanelWidth, chunk.count() - first); ++i) {
    const float total = panel.total[i / kLanes][i % kLanes], scale = p.cache.v_scale.scalar_or(1) / total;
    float features[kMaxHeadDim];
    for (int64_t d = 0; d < p.cache.head_dim; ++d) features[d] = panel.output[d][i / kLanes][i % kLanes] * scale;
    store_row(chunk.at(p.out, first + i), features, p.cache.head_dim);
    if (p.lse) store_bits(chunk.at(p.lse, first + i).data, panel.peak[i / kLanes][i % kLanes] + std::log(total));
  }
}

template <typename Products>
void attend_panels(const AttentionParams& p, const QueryChunk& chunk, int64_t first, int64_t panels) {
  const int64_t start = p.end(chunk.row) - chunk.tokens.count;
  auto& s = *reinterpret_cast<PrefillScratch*>(task_scratch(sizeof(PrefillScratch) / sizeof(float)));
  const Products products = {p, s};
  for (int64_t i = 0; i < panels; ++i) {
    start_panel(p, chunk, (first + i) * kPanelWidth, s.panels[i]);
    products.prepare_queries(s.panels[i]);
  }

  // Blocks start at fixed positions, so how a prompt is cut into chunks does not change its result.
  const int64_t first_key = s.panels[0].first_key, end_key = s.panels[panels - 1].end_key;
  for (int64_t key = first_key / kKeyBlock * kKeyBlock; key < end_key; key += kKeyBlock) {
    products.load_block(p, std::min(kKeyBlock, end_key - key), [&](const View& cache, int64_t i) {
      // A slot that no query sees may hold NaN, so a neighbour stands in for it.
      const auto [page, offset] = p.slot_of(chunk.row, std::clamp(key + i, first_key, end_key - 1));
      return cache.at(page, chunk.kv_head, offset);
    });
    for (int64_t i = 0; i < panels; ++i) {
      QueryPanel& panel = s.panels[i];
      if (key >= panel.end_key || key + kKeyBlock <= panel.first_key) continue;
      const int64_t count = std::min(kKeyBlock, panel.end_key - key);
      PanelRow keep;
      products.find_scores(panel, count);
      update_softmax(p, start - key, count, s, panel, keep);
      products.add_values(panel, count, keep);
    }
  }
  for (int64_t i = 0; i < panels; ++i) finish_panel(p, chunk, (first + i) * kPanelWidth, s.panels[i]);
}

// All the chunks share one parallel region, whose items are panels.
inline void attend_chunks(const AttentionParams& p, const std::vector<QueryChunk>& chunks) {
  const bool is_bf16 = p.q.dtype == Dtype::kBFloat16 && p.cache.k.dtype == Dtype::kBFloat16;
  const auto extended = is_bf16 ? extended_tiles().attend_bf16_panels : nullptr;
  const auto attend = extended ? extended : attend_panels<FmaProducts>;
  std::vector<int64_t> first_panel(chunks.size() + 1);
  for (size_t i = 0; i < chunks.size(); ++i) first_panel[i + 1] = first_panel[i] + chunks[i].panels();
  parallel_for(first_panel.back(), 1, [&](int64_t begin, int64_t end) {
    while (begin < end) {
      const int64_t i = std::upper_bound(first_panel.begin(), first_panel.end(), begin) - first_panel.begin() - 1;
      const int64_t panels = std::min({kQueryPanels, end - begin, first_panel[i + 1] - begin});
      attend(p, chunks[i], begin - first_panel[i], panels);
      begin += panels;
    }
  });
}
