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
  Ints position[kPanelVectors];  // Relative to the first query of the call.
  int64_t first_key, end_key;    // The keys that any of these queries sees.
  PanelRow query[kMaxHeadDim];
  PanelRow output[kWideHeadStride];
};

struct CausalScratch {
  QueryPanel panels[kQueryPanels];
  PanelRow scores[kKeyBlock];
  float keys[kKeyBlock * kWideHeadStride], values[kKeyBlock * kWideHeadStride];
};

// A KV head's queries are numbered by token, then by head within the group.
inline Span query_at(const CausalAttentionParams& p, const View& view, int64_t kv_head, int64_t query) {
  const int64_t group = p.heads / p.cache.kv_heads;
  return view.at(query / group, kv_head * group + query % group);
}

inline void start_panel(const CausalAttentionParams& p, int64_t kv_head, int64_t first, QueryPanel& panel) {
  const int64_t group = p.heads / p.cache.kv_heads, head_dim = p.cache.head_dim;
  const int64_t last = std::min(first + kPanelWidth, p.tokens * group) - 1;
  const float scale = p.scale * p.cache.k_scale.scalar_or(1);
  for (int64_t i = 0; i < kPanelWidth; ++i) {
    const int64_t query = std::min(first + i, last);
    float features[kMaxHeadDim];
    load_row(features, query_at(p, p.q, kv_head, query), head_dim);
    for (int64_t d = 0; d < head_dim; ++d) panel.query[d][i / kLanes][i % kLanes] = features[d] * scale;
    panel.position[i / kLanes][i % kLanes] = query / group;
  }
  for (int v = 0; v < kPanelVectors; ++v) {
    panel.peak[v] = splat(std::numeric_limits<float>::lowest());
    panel.total[v] = Vec{};
  }
  std::memset(panel.output, 0, round_up(head_dim, kTileRows) * sizeof(PanelRow));
  panel.first_key = std::max<int64_t>(p.start + first / group + 1 - p.window, 0);
  panel.end_key = p.start + last / group + 1;
}

// Takes the `count` widened keys from position `first_key` into the panel's running softmax.
inline void attend_block(const CausalAttentionParams& p, int64_t first_key, int64_t count, CausalScratch& s,
                         QueryPanel& panel) {
  for (int64_t i = 0; i < count; i += kTileRows) {
    broadcast_product(s.keys + i * kWideHeadStride, kWideHeadStride, 1, panel.query, p.cache.head_dim, nullptr,
                      s.scores + i);
  }

  PanelRow keep;
  for (int v = 0; v < kPanelVectors; ++v) {
    Vec peak = panel.peak[v], total = {};
    Words age = (Words)(panel.position[v] + static_cast<int32_t>(p.start - first_key));
    for (int64_t i = 0; i < count; ++i, age -= 1) {
      // Unsigned, a key in the future is older than any window.
      s.scores[i][v] = age < static_cast<uint32_t>(p.window) ? s.scores[i][v] : splat(-kInfinity);
      peak = max(peak, s.scores[i][v]);
    }
    for (int64_t i = 0; i < count; ++i) total += s.scores[i][v] = exp(s.scores[i][v] - peak);
    keep[v] = exp(panel.peak[v] - peak);
    panel.total[v] = fma(panel.total[v], keep[v], total);
    panel.peak[v] = peak;
  }

  for (int64_t d = 0; d < p.cache.head_dim; d += kTileRows) {
    broadcast_product(s.values + d, 1, kWideHeadStride, s.scores, count, keep, panel.output + d);
  }
}

inline void finish_panel(const CausalAttentionParams& p, int64_t kv_head, int64_t first, const QueryPanel& panel) {
  const int64_t queries = p.tokens * (p.heads / p.cache.kv_heads);
  for (int64_t i = 0; i < std::min(kPanelWidth, queries - first); ++i) {
    const float scale = p.cache.v_scale.scalar_or(1) / panel.total[i / kLanes][i % kLanes];
    float features[kMaxHeadDim];
    for (int64_t d = 0; d < p.cache.head_dim; ++d) features[d] = panel.output[d][i / kLanes][i % kLanes] * scale;
    store_row(query_at(p, p.out, kv_head, first + i), features, p.cache.head_dim);
  }
}

inline void attend_panels(const CausalAttentionParams& p, int64_t kv_head, int64_t first, int64_t panels) {
  const int64_t head_dim = p.cache.head_dim;
  auto& s = *reinterpret_cast<CausalScratch*>(task_scratch(sizeof(CausalScratch) / sizeof(float)));
  for (int64_t i = 0; i < panels; ++i) start_panel(p, kv_head, (first + i) * kPanelWidth, s.panels[i]);

  // Blocks start at fixed positions, so how a prompt is cut into chunks does not change its result.
  const int64_t end_key = s.panels[panels - 1].end_key;
  for (int64_t key = s.panels[0].first_key / kKeyBlock * kKeyBlock; key < end_key; key += kKeyBlock) {
    for (int64_t i = 0; i < round_up(std::min(kKeyBlock, end_key - key), kTileRows); ++i) {
      const int64_t position = std::min(key + i, end_key - 1);
      load_row(s.keys + i * kWideHeadStride, p.cache.k.at(p.page, kv_head, position), head_dim);
      load_row(s.values + i * kWideHeadStride, p.cache.v.at(p.page, kv_head, position), head_dim);
      std::fill_n(s.values + i * kWideHeadStride + head_dim, kTileRows, 0.0f);
    }
    for (int64_t i = 0; i < panels; ++i) {
      QueryPanel& panel = s.panels[i];
      if (key >= panel.end_key || key + kKeyBlock <= panel.first_key) continue;
      attend_block(p, key, std::min(kKeyBlock, panel.end_key - key), s, panel);
    }
  }
  for (int64_t i = 0; i < panels; ++i) finish_panel(p, kv_head, (first + i) * kPanelWidth, s.panels[i]);
}

inline void causal_attention(const CausalAttentionParams& p) {
  const int64_t head_panels = ceil_div(p.tokens * (p.heads / p.cache.kv_heads), kPanelWidth);
  parallel_for(p.cache.kv_heads * head_panels, 1, [&](int64_t begin, int64_t end) {
    while (begin < end) {
      const int64_t first = begin % head_panels;
      const int64_t panels = std::min({kQueryPanels, end - begin, head_panels - first});
      attend_panels(p, begin / head_panels, first, panels);
      begin += panels;
    }
  });
}
