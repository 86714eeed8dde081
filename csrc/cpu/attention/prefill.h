// Prefill: many queries of one sequence against its cache, with an online softmax.
//
// Queries lie across the lanes, 16 to a panel. Both products then have the GEMM's shape, with K or V as the
// broadcast operand, and the softmax needs no horizontal step.

// So many panels share each copied block of K and V. Processors with AVX-512 have 1 MB of L2 or more to hold them.
constexpr int64_t kQueryPanels = kLanes == 16 ? 24 : 12;
constexpr int64_t kKeyBlock = 96;
static_assert(kKeyBlock % kTileRows == 0 && kKeyBlock % kWideRows == 0);

using PanelRow = Vec[kPanelVectors];

// A block of keys or values in fp32. Rows have room for a whole number of tiles, and start on cache lines
// an odd number apart.
constexpr int64_t kWideHeadStride = kMaxHeadDim + kCacheLine / sizeof(float);

struct QueryPanel {
  PanelRow peak, total;
  PanelRow keep;                    // By how much the output so far shrinks when a block of values is added.
  int64_t first_query, last_query;  // The lanes past the last query repeat it.
  KeyRange any, all;                // The keys that any of these queries sees, and those that all of them see.
  Ints begin[kPanelVectors], end[kPanelVectors];  // Each query's own keys, counted from `any.begin`.
  PanelRow query[kMaxHeadDim];
  PanelRow scores[kKeyBlock];
  PanelRow output[kWideHeadStride];
};

struct PrefillScratch {
  QueryPanel panels[kQueryPanels];
  float keys[kKeyBlock * kWideHeadStride], values[kKeyBlock * kWideHeadStride];
};

// Finds sums[row] = the sum over i of a[row][i] * b[i] for one tile, and calls finish(row, panel, v, sum) on each.
// `b` belongs to the first of the adjacent panels, and Products::add(sums, b, a) is the arithmetic.
template <typename Products, int Panels, typename Finish>
FUSEDOPS_INLINE void broadcast_product(const float* a, int64_t row_stride, int64_t depth_stride, const PanelRow* b,
                                       int64_t depth, const Finish& finish) {
  constexpr int kRows = Panels == 1 ? kTileRows : kWideRows, kVectors = Panels * kPanelVectors;
  Vec sums[kRows][kVectors] = {};
#pragma GCC unroll 2
  for (int64_t i = 0; i < depth; ++i) {
    Vec held[kVectors];
    FUSEDOPS_UNROLL
    for (int v = 0; v < kVectors; ++v)
      held[v] = advanced(b, v / kPanelVectors * sizeof(QueryPanel))[i][v % kPanelVectors];
    FUSEDOPS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vec factor = (Vec)(Words{} + load_bits<uint32_t>(a + r * row_stride + i * depth_stride));
      FUSEDOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = Products::add(sums[r][v], held[v], factor);
    }
  }
  FUSEDOPS_UNROLL
  for (int r = 0; r < kRows; ++r) {
    FUSEDOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) finish(r, v / kPanelVectors, v % kPanelVectors, sums[r][v]);
  }
}

// The scores of `count` keys of `depth` words each.
template <typename Products, int Panels>
void multiply_keys(const float* keys, int64_t count, int64_t depth, float scale, QueryPanel* panels) {
  for (int64_t i = 0; i < count; i += Panels == 1 ? kTileRows : kWideRows) {
    broadcast_product<Products, Panels>(keys + i * kWideHeadStride, kWideHeadStride, 1, panels->query, depth,
                                        [=](int r, int p, int v, Vec sum)
                                            FUSEDOPS_INLINE_LAMBDA { panels[p].scores[i + r][v] = sum * scale; });
  }
}

// output = output * keep + probabilities * values. `depth` rows of probabilities have taken the place of the scores.
template <typename Products, int Panels>
void multiply_values(const float* values, int64_t depth, int64_t head_dim, QueryPanel* panels) {
  for (int64_t d = 0; d < head_dim; d += Panels == 1 ? kTileRows : kWideRows) {
    broadcast_product<Products, Panels>(values + d, 1, kWideHeadStride, panels->scores, depth,
                                        [=](int r, int p, int v, Vec sum) FUSEDOPS_INLINE_LAMBDA {
                                          panels[p].output[d + r][v] =
                                              fma(panels[p].output[d + r][v], panels[p].keep[v], sum);
                                        });
  }
}

// The queries that one row of the batch has for one KV head. They are numbered by token, then by head within the group.
struct QueryChunk {
  int64_t row, kv_head, group;
  QuerySpan tokens;

  int64_t count() const { return tokens.count * group; }
  int64_t panels() const { return ceil_div(count(), kPanelWidth); }
  KeyRange keys_of(const AttentionParams& p, int64_t query) const {
    if (p.query_keys) return p.query_keys.get<KeyRange>(token_of(query));
    return p.keys_of(row, tokens.count - 1 - query / group);
  }
  int64_t token_of(int64_t query) const { return tokens.first + query / group; }
  int64_t head_of(int64_t query) const { return kv_head * group + query % group; }
};

// The largest score so far, in four chains that hide the latency. It pads the scores with -inf to a multiple of four.
FUSEDOPS_INLINE Vec raised_peak(int64_t count, QueryPanel& panel, int v) {
  for (int64_t i = count; i % 4; ++i) panel.scores[i][v] = splat(-kInfinity);
  Vec peaks[4] = {panel.peak[v], panel.peak[v], panel.peak[v], panel.peak[v]};
  for (int64_t i = 0; i < count; i += 4) {
    FUSEDOPS_UNROLL
    for (int j = 0; j < 4; ++j) peaks[j] = max(peaks[j], panel.scores[i + j][v]);
  }
  return max(max(peaks[0], peaks[1]), max(peaks[2], peaks[3]));
}

// Takes a block's total, which is relative to `peak`, into the running one.
FUSEDOPS_INLINE void add_to_softmax(Vec peak, Vec total, QueryPanel& panel, int v) {
  panel.keep[v] = exp(panel.peak[v] - peak);
  panel.total[v] = fma(panel.total[v], panel.keep[v], total);
  panel.peak[v] = peak;
}

// Takes the scores of `count` keys into the panel's running softmax, and leaves probabilities in their place.
inline void update_softmax(int64_t count, QueryPanel& panel) {
  for (int v = 0; v < kPanelVectors; ++v) {
    const Vec peak = raised_peak(count, panel, v);
    Vec total = {};
    for (int64_t i = 0; i < count; ++i) total += panel.scores[i][v] = exp(panel.scores[i][v] - peak);
    add_to_softmax(peak, total, panel, v);
  }
}

// The two products with a block of keys and values, on the vector unit.
struct FmaProducts {
  const AttentionParams& p;
  PrefillScratch& s;

  static constexpr int kMostPanels = kWidePanels;

  static FUSEDOPS_INLINE Vec add(Vec sums, Vec a, Vec b) { return fma(a, b, sums); }
  static void softmax(int64_t count, QueryPanel& panel) { update_softmax(count, panel); }
  void prepare_queries(QueryPanel&) const {}

  // slot_of(cache, i) is key or value `i` of the block. It may be asked for more than `count`, to fill a tile.
  template <typename SlotOf>
  void load_block(int64_t count, const SlotOf& slot_of) const {
    const int64_t head_dim = p.cache.head_dim;
    for (int64_t i = 0; i < std::min(count + kTileRows, kKeyBlock); ++i) {
      load_row(s.keys + i * kWideHeadStride, slot_of(p.cache.k, i), head_dim);
      load_row(s.values + i * kWideHeadStride, slot_of(p.cache.v, i), head_dim);
      std::fill_n(s.values + i * kWideHeadStride + head_dim, kTileRows, 0.0f);
    }
  }

  template <int Panels>
  void find_scores(QueryPanel* panels, int64_t count) const {
    multiply_keys<FmaProducts, Panels>(s.keys, count, p.cache.head_dim, score_scale(p), panels);
  }

  template <int Panels>
  void add_values(QueryPanel* panels, int64_t count) const {
    multiply_values<FmaProducts, Panels>(s.values, count, p.cache.head_dim, panels);
  }
};

// The smallest range that holds both. An empty range adds nothing, wherever it lies.
inline KeyRange spanning(KeyRange a, KeyRange b) {
  if (a.begin >= a.end || b.begin >= b.end) return a.begin < a.end ? a : b;
  return {std::min(a.begin, b.begin), std::max(a.end, b.end)};
}

inline KeyRange keys_of_any(const QueryPanel* panels, int64_t count) {
  KeyRange keys = {};
  for (int64_t i = 0; i < count; ++i) keys = spanning(keys, panels[i].any);
  return keys;
}

// A token's heads lie far from the next token's, so the processor does not fetch them ahead by itself.
FUSEDOPS_INLINE void prefetch_head(const View& heads, const QueryChunk& chunk, int64_t query, int64_t head_dim) {
  if (query >= chunk.count()) return;
  prefetch_bytes(heads.at(chunk.token_of(query), chunk.head_of(query)).data, head_dim * size_of(heads.dtype));
}

inline void start_panel(const AttentionParams& p, const QueryChunk& chunk, int64_t first, QueryPanel& panel) {
  const int64_t head_dim = p.cache.head_dim, last = std::min(first + kPanelWidth, chunk.count()) - 1;
  KeyRange keys[kPanelWidth];
  alignas(kCacheLine) float features[kPanelWidth][kMaxHeadDim];
  panel.first_query = first, panel.last_query = last, panel.any = {}, panel.all = {0, INT64_MAX};
  for (int64_t i = 0; i < kPanelWidth; ++i) {
    const int64_t query = std::min(first + i, last);
    prefetch_head(p.q, chunk, query + kPanelWidth, head_dim);
    store(features[i] + (head_dim - 1) / kLanes * kLanes, Vec{});
    load_row(features[i], p.q.at(chunk.token_of(query), chunk.head_of(query)), head_dim);
    keys[i] = chunk.keys_of(p, query);
    panel.any = spanning(panel.any, keys[i]);
    panel.all = {std::max(panel.all.begin, keys[i].begin), std::min(panel.all.end, keys[i].end)};
  }
  for (int64_t i = 0; i < kPanelWidth; ++i) {
    panel.begin[i / kLanes][i % kLanes] = keys[i].begin - panel.any.begin;
    panel.end[i / kLanes][i % kLanes] = keys[i].end - panel.any.begin;
  }
  for (int v = 0; v < kPanelVectors; ++v) {
    for (int64_t d = 0; d < head_dim; d += kLanes) {
      transpose_square(reinterpret_cast<float*>(&panel.query[d][v]), kPanelWidth, &features[v * kLanes][d],
                       kMaxHeadDim);
    }
    panel.peak[v] = splat(std::numeric_limits<float>::lowest());
    panel.total[v] = Vec{};
  }
  std::memset(panel.output, 0, (head_dim + kTileRows) * sizeof(PanelRow));
}

// Of the scores of `count` keys from `key` on, turns those that a query must not see into -inf.
inline void hide_keys(const AttentionParams& p, const QueryChunk& chunk, int64_t key, int64_t count,
                      QueryPanel& panel) {
  const bool sees_all = key >= panel.all.begin && key + count <= panel.all.end;
  for (int v = 0; v < kPanelVectors && !sees_all; ++v) {
    Ints at = Ints{} + static_cast<int32_t>(key - panel.any.begin);
    for (int64_t i = 0; i < count; ++i, at += 1) {
      panel.scores[i][v] = (at >= panel.begin[v]) & (at < panel.end[v]) ? panel.scores[i][v] : splat(-kInfinity);
    }
  }
  for (int lane = 0; lane < kPanelWidth && p.query_mask; ++lane) {
    const int64_t token = std::min(panel.first_query + lane, panel.last_query) / chunk.group;
    for (int64_t i = 0; i < count; ++i) {
      const bool is_visible = *p.query_mask.at(chunk.row, token, key + i).data != std::byte{0};
      float& score = reinterpret_cast<float*>(panel.scores[i])[lane];
      score = is_visible ? score : -kInfinity;
    }
  }
}

inline void finish_panel(const AttentionParams& p, const QueryChunk& chunk, int64_t first, const QueryPanel& panel) {
  alignas(kCacheLine) float features[kPanelWidth][kMaxHeadDim];
  for (int v = 0; v < kPanelVectors; ++v) {
    for (int64_t d = 0; d < p.cache.head_dim; d += kLanes) {
      const auto* const square = reinterpret_cast<const float*>(&panel.output[d][v]);
      transpose_square(&features[v * kLanes][d], kMaxHeadDim, square, kPanelWidth);
    }
  }
  for (int64_t i = 0; i < std::min(kPanelWidth, chunk.count() - first); ++i) {
    prefetch_head(p.out, chunk, first + i + kPanelWidth, p.cache.head_dim);
    finish_head(p, chunk.token_of(first + i), chunk.head_of(first + i), features[i], panel.peak[i / kLanes][i % kLanes],
                panel.total[i / kLanes][i % kLanes]);
  }
}

template <typename Products>
void attend_panels(const AttentionParams& p, const QueryChunk& chunk, int64_t first, int64_t panels) {
  auto& s = *reinterpret_cast<PrefillScratch*>(task_scratch(sizeof(PrefillScratch) / sizeof(float)));
  const Products products = {p, s};
  for (int64_t i = 0; i < panels; ++i) {
    start_panel(p, chunk, (first + i) * kPanelWidth, s.panels[i]);
    products.prepare_queries(s.panels[i]);
  }

  // Blocks start at fixed positions, so how a prompt is cut into chunks does not change its result.
  const KeyRange keys = keys_of_any(s.panels, panels);
  const int64_t first_key = keys.begin, end_key = keys.end;
  for (int64_t key = first_key / kKeyBlock * kKeyBlock; key < end_key; key += kKeyBlock) {
    products.load_block(std::min(kKeyBlock, end_key - key), [&](const View& cache, int64_t i) {
      // A slot that no query sees may hold NaN, so a neighbour stands in for it.
      const auto [page, offset] = p.slot_of(chunk.row, std::clamp(key + i, first_key, end_key - 1));
      return cache.at(page, chunk.kv_head, offset);
    });
    // Each panel fetches its share of the next block, so that memory is busy for the whole of this one.
    int64_t fetched = key + kKeyBlock;
    const auto prefetch_share = [&, last = std::min(key + 2 * kKeyBlock, end_key)] {
      for (const int64_t end = std::min(fetched + ceil_div(kKeyBlock, panels), last); fetched < end; ++fetched) {
        const auto [page, offset] = p.slot_of(chunk.row, fetched);
        for (const View* cache : {&p.cache.k, &p.cache.v}) {
          prefetch_bytes(cache->at(page, chunk.kv_head, offset).data, p.cache.head_dim * size_of(cache->dtype));
        }
      }
    };
    const auto attend = [&]<int Panels>(QueryPanel* adjacent) {
      const KeyRange seen = keys_of_any(adjacent, Panels);
      const int64_t count = std::min(kKeyBlock, seen.end - key);
      if (count <= 0 || key + kKeyBlock <= seen.begin) return;
      products.template find_scores<Panels>(adjacent, count);
      for (int i = 0; i < Panels; ++i) {
        prefetch_share();
        hide_keys(p, chunk, key, count, adjacent[i]);
        Products::softmax(count, adjacent[i]);
      }
      products.template add_values<Panels>(adjacent, count);
    };
    int64_t i = 0;
    constexpr int kMost = Products::kMostPanels;
    for (; i + kMost <= panels; i += kMost) attend.template operator()<kMost>(s.panels + i);
    for (; i < panels; ++i) attend.template operator()<1>(s.panels + i);
  }
  for (int64_t i = 0; i < panels; ++i) finish_panel(p, chunk, (first + i) * kPanelWidth, s.panels[i]);
}

// All the chunks share one parallel region, whose items are panels.
inline void attend_chunks(const AttentionParams& p, const std::vector<QueryChunk>& chunks) {
  const auto extended = is_all_bf16(p) ? extended_tiles().attend_bf16_panels : nullptr;
  const auto attend = extended ? extended : attend_panels<FmaProducts>;
  std::vector<int64_t> first_panel(chunks.size() + 1);
  for (size_t i = 0; i < chunks.size(); ++i) first_panel[i + 1] = first_panel[i] + chunks[i].panels();
  // Each range copies all its keys again, so ranges are as long as they can be while every thread gets four.
  const int64_t share = first_panel.back() / (4 * thread_count());
  const int64_t grain = share < kWidePanels ? 1 : std::min(share / kWidePanels * kWidePanels, kQueryPanels);
  parallel_for(first_panel.back(), grain, [&](int64_t begin, int64_t end) {
    while (begin < end) {
      const int64_t i = std::upper_bound(first_panel.begin(), first_panel.end(), begin) - first_panel.begin() - 1;
      const int64_t panels = std::min({kQueryPanels, end - begin, first_panel[i + 1] - begin});
      attend(p, chunks[i], begin - first_panel[i], panels);
      begin += panels;
    }
  });
}
