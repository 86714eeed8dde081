// The gradients of attention. The probabilities P are found again from the scores S and the log-sum-exp, a block at a
// time. With dO for the result's gradient:
//
//   dV = P^T dO      dS = P * (dO V^T - sum(dO * O)) * scale      dQ = dS K      dK = dS^T Q
//
// The three products that give something for each query use prefill's panels. The other two sum over the queries, and
// so take P and dS as plain matrices.

constexpr int kGradPanels = 4, kGradQueries = kGradPanels * kPanelWidth;
constexpr int64_t kGradKeys = kKeyBlock / 2;  // It has two sets of scores for each key.
static_assert(kGradPanels % kWidePanels == 0 && 2 * kGradPanels <= kQueryPanels);

struct AttentionGradScratch {
  static constexpr int kScoreStride = kGradQueries + kPanelWidth;

  PrefillScratch prefill;  // Its first panels have the queries, and as many again have dO in their place.
  PanelRow lse[kGradPanels], deltas[kGradPanels];
  alignas(kCacheLine) float probabilities[kGradKeys * kScoreStride], score_grads[kGradKeys * kScoreStride];
  alignas(kCacheLine) float q_rows[kGradQueries * kWideHeadStride], grad_rows[kGradQueries * kWideHeadStride];
};

// One task's work: blocks of the queries that one row has for one KV head.
struct AttentionGradients {
  const AttentionBackwardParams& b;
  QueryChunk chunk;
  AttentionGradScratch& s;
  float *k_sums, *v_sums;  // A row of `width()` for each key, in whole blocks.

  int width() const { return round_up(b.forward.cache.head_dim, kPanelWidth); }
  int row_stride() const { return width() + kPanelWidth; }
  QueryPanel* panels() const { return s.prefill.panels; }
  QueryPanel* grad_panels() const { return s.prefill.panels + kGradPanels; }

  void add_block_of_queries(int64_t first) const {
    const AttentionParams& p = b.forward;
    load_queries(first);
    const KeyRange keys = keys_of_any(panels(), kGradPanels);
    for (int64_t key = keys.begin / kGradKeys * kGradKeys; key < keys.end; key += kGradKeys) {
      add_block_of_keys(key, std::min(kGradKeys, keys.end - key), keys);
    }
    for (int64_t i = 0; i < std::min<int64_t>(kGradQueries, chunk.count() - first); ++i) {
      float features[kMaxHeadDim];
      for (int64_t d = 0; d < p.cache.head_dim; ++d) features[d] = lane_of(panels()[i / kPanelWidth].output[d], i);
      store_row(b.q_grad.at(chunk.token_of(first + i), chunk.head_of(first + i)), features, p.cache.head_dim);
    }
  }

  static float& lane_of(PanelRow& row, int64_t query) { return reinterpret_cast<float*>(row)[query % kPanelWidth]; }

  // A lane past the last query, or of one that sees no key, gets an infinite log-sum-exp and so probabilities of zero.
  // Such a query is padding and may hold NaN, so its features and its gradient become zeros.
  void load_queries(int64_t first) const {
    const AttentionParams& p = b.forward;
    AttentionParams of_grad = p;
    of_grad.q = b.grad;
    for (int i = 0; i < kGradPanels; ++i) {
      start_panel(p, chunk, first + i * kPanelWidth, panels()[i]);
      start_panel(of_grad, chunk, first + i * kPanelWidth, grad_panels()[i]);
      std::fill_n(panels()[i].keep, kPanelVectors, splat(1.0f));
    }
    for (int i = 0; i < kGradQueries; ++i) {
      float *const q = s.q_rows + i * row_stride(), *const grad = s.grad_rows + i * row_stride();
      std::fill_n(q, width(), 0.0f), std::fill_n(grad, width(), 0.0f);
      float lse = kInfinity;
      Vec delta = {};
      const KeyRange seen = first + i < chunk.count() ? chunk.keys_of(p, first + i) : KeyRange{};
      if (seen.begin < seen.end) {
        const int64_t token = chunk.token_of(first + i), head = chunk.head_of(first + i), dim = p.cache.head_dim;
        alignas(kCacheLine) float out[kMaxHeadDim];
        load_row(q, p.q.at(token, head), dim);
        load_row(grad, b.grad.at(token, head), dim);
        load_row(out, p.out.at(token, head), dim);
        for_each_vector(dim, [&](int64_t d, int lanes)
                                 FUSEDOPS_INLINE_LAMBDA { delta = fma(load(grad + d), load(out + d, lanes), delta); });
        lse = larger(p.lse.get<float>(token, head), std::numeric_limits<float>::lowest());
      } else {
        for (int64_t d = 0; d < p.cache.head_dim; ++d) {
          lane_of(panels()[i / kPanelWidth].query[d], i) = lane_of(grad_panels()[i / kPanelWidth].query[d], i) = 0;
        }
      }
      lane_of(s.lse[i / kPanelWidth], i) = lse;
      lane_of(s.deltas[i / kPanelWidth], i) = sum_lanes(delta);
    }
  }

  void add_block_of_keys(int64_t key, int64_t count, KeyRange keys) const {
    const AttentionParams& p = b.forward;
    const int64_t dim = p.cache.head_dim, rows = round_up(count, kPanelWidth);
    constexpr int kStride = AttentionGradScratch::kScoreStride;
    FmaProducts{p, s.prefill}.load_block(count, [&](const View& side, int64_t i) {
      return side.at(chunk.row, chunk.kv_head, std::clamp(key + i, keys.begin, keys.end - 1));
    });
    for (int i = 0; i < kGradPanels; i += kWidePanels) {
      multiply_keys<FmaProducts, kWidePanels>(s.prefill.keys, count, dim, p.scale, panels() + i);
      multiply_keys<FmaProducts, kWidePanels>(s.prefill.values, count, dim, 1, grad_panels() + i);
    }
    for (int i = 0; i < kGradPanels; ++i) {
      hide_keys(p, chunk, key, count, panels()[i]);
      for (int64_t at = 0; at < count * kPanelVectors; ++at) {
        const int64_t r = at / kPanelVectors, v = at % kPanelVectors,
                      place = r * kStride + i * kPanelWidth + v * kLanes;
        const Vec probability = exp(panels()[i].scores[r][v] - s.lse[i][v]);
        panels()[i].scores[r][v] = probability * (grad_panels()[i].scores[r][v] - s.deltas[i][v]) * p.scale;
        store(s.probabilities + place, probability);
        store(s.score_grads + place, panels()[i].scores[r][v]);
      }
    }
    for (int i = 0; i < kGradPanels; i += kWidePanels) {
      multiply_values<FmaProducts, kWidePanels>(s.prefill.keys, count, dim, panels() + i);
    }
    const auto add_product = [&](float* sums, float* by_key, float* by_query) {
      std::fill(by_key + count * kStride, by_key + rows * kStride, 0.0f);
      Team::multiply({sums + key * width(), width()}, 1, {by_key, kStride}, {by_query, row_stride()}, rows,
                     kGradQueries, width());
    };
    add_product(v_sums, s.probabilities, s.grad_rows);
    add_product(k_sums, s.score_grads, s.q_rows);
  }
};

// Where threads outnumber the KV heads of all rows, several tasks share a head's queries, each with sums of its own.
inline void attention_backward(const AttentionBackwardParams& b) {
  const AttentionParams& p = b.forward;
  const int64_t kv_heads = p.cache.kv_heads, group = p.heads / kv_heads, heads = p.batch * kv_heads;
  const int64_t queries = p.tokens / p.batch, blocks = ceil_div(queries * group, kGradQueries);
  const int64_t parts = clamped(ceil_div(thread_count(), heads), 1, std::max<int64_t>(blocks, 1));
  const int64_t width = round_up(p.cache.head_dim, kPanelWidth), side_floats = round_up(p.capacity, kGradKeys) * width;
  Scratch shared;
  float* const shared_sums = shared.reserve(parts > 1 ? heads * parts * 2 * side_floats : 0);

  // Adds up the parts of one key's gradients.
  const auto store_key = [&](int64_t head, int64_t key, float* sums) {
    for (const View& side : {b.k_grad, b.v_grad}) {
      float* const row = sums + key * width;
      for (int64_t part = 1; part < parts; ++part) {
        add_row(row, {reinterpret_cast<std::byte*>(row + part * 2 * side_floats), Dtype::kFloat32}, width);
      }
      store_row(side.at(head / kv_heads, key, head % kv_heads), row, p.cache.head_dim);
      sums += side_floats;
    }
  };
  parallel_for(heads * parts, 1, [&](int64_t begin, int64_t end) {
    auto& s = *reinterpret_cast<AttentionGradScratch*>(task_scratch(sizeof(AttentionGradScratch) / sizeof(float)));
    std::ranges::fill(s.prefill.keys, 0.0f);  // dQ's tiles read a few features past a key's last.
    Scratch own;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t head = task / parts, row = head / kv_heads;
      float* const sums = parts > 1 ? shared_sums + task * 2 * side_floats : own.reserve(2 * side_floats);
      std::fill_n(sums, 2 * side_floats, 0.0f);
      const AttentionGradients gradients = {
          b, {row, head % kv_heads, group, {row * queries, queries}}, s, sums, sums + side_floats};
      for (int64_t block = task % parts; block < blocks; block += parts)
        gradients.add_block_of_queries(block * kGradQueries);
      for (int64_t key = 0; parts == 1 && key < p.capacity; ++key) store_key(head, key, sums);
    }
  });
  parallel_for(parts > 1 ? heads * p.capacity : 0, grain_for(parts * width), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      store_key(i / p.capacity, i % p.capacity, shared_sums + i / p.capacity * parts * 2 * side_floats);
    }
  });
}
