// Attention's two products for a `Unit` that multiplies pairs of bf16 values. See FmaProducts and FmaHeads.
//
// Scores pair neighbouring features, and outputs pair neighbouring keys. Probabilities are rounded to bf16, as in a
// GPU's flash attention.

// Turns the queries into `depth` / 2 rows of pairs.
inline void pair_queries(QueryPanel& panel, int64_t head_dim, int64_t depth) {
  std::memset(panel.query + head_dim, 0, (depth - head_dim) * sizeof(PanelRow));
  for (int64_t d = 0; d < depth; d += 2) {
    for (int v = 0; v < kPanelVectors; ++v) {
      panel.query[d / 2][v] = (Vec)bf16_pairs(panel.query[d][v], panel.query[d + 1][v]);
    }
  }
}

// exp(x) for x <= 0, within 3e-6 of its value. That is enough for a bf16 probability, and for the log-sum-exp.
FUSEDOPS_INLINE Vec coarse_exp(Vec x) {
  const Vec power = max(splat(-127.0f), x * 1.44269504f), shifted = power + (kRoundingShifter + 127);
  const Vec r = power - (shifted - (kRoundingShifter + 127));
  Vec series = splat(0.00958286f);
  FUSEDOPS_UNROLL
  for (const float coefficient : {0.05590647f, 0.24024099f, 0.69312419f, 1.0f}) {
    series = fma(series, r, splat(coefficient));
  }
  return series * (Vec)((Words)shifted << 23);
}

template <typename Unit>
struct PairProducts {
  const AttentionParams& p;
  PrefillScratch& s;

  static constexpr int kMostPanels = kWidePanels;

  static FUSEDOPS_INLINE Vec add(Vec sums, Vec a, Vec b) { return Unit::add_pair_dots(sums, (Words)a, (Words)b); }
  void prepare_queries(QueryPanel& panel) const {
    pair_queries(panel, p.cache.head_dim, round_up(p.cache.head_dim, 2));
  }

  template <typename SlotOf>
  void load_block(int64_t count, const SlotOf& slot_of) const {
    const int64_t head_dim = p.cache.head_dim;
    for (int64_t i = 0; i < std::min(count + kTileRows, kKeyBlock); ++i) {
      auto* const key = reinterpret_cast<BFloat16*>(s.keys + i * kWideHeadStride);
      std::memcpy(key, slot_of(p.cache.k, i).data, head_dim * sizeof(BFloat16));
      key[head_dim] = {};
    }
    for (int64_t i = 0; i < count; i += 2) {
      const auto* const first = reinterpret_cast<const BFloat16*>(slot_of(p.cache.v, i).data);
      const auto* const second = reinterpret_cast<const BFloat16*>(slot_of(p.cache.v, i + 1).data);
      float* const pairs = s.values + i / 2 * kWideHeadStride;
      std::fill_n(pairs + head_dim, kTileRows, 0.0f);
      for_each_vector(head_dim, [&](int64_t d, int lanes) FUSEDOPS_INLINE_LAMBDA {
        store_bits(pairs + d, bf16_pairs(load(first + d, lanes), load(second + d, lanes)));
      });
    }
  }

  template <int Panels>
  void find_scores(QueryPanel* panels, int64_t count) const {
    multiply_keys<PairProducts, Panels>(s.keys, count, ceil_div(p.cache.head_dim, 2), score_scale(p), panels);
  }

  // As `update_softmax`, but it leaves pairs of rounded probabilities in the first half of the scores' place.
  static void softmax(int64_t count, QueryPanel& panel) {
    for (int v = 0; v < kPanelVectors; ++v) {
      const Vec peak = raised_peak(count, panel, v);
      Vec total = {};
      for (int64_t i = 0; i < count; i += 2) {
        const Vec first = coarse_exp(panel.scores[i][v] - peak), second = coarse_exp(panel.scores[i + 1][v] - peak);
        total += first + second;
        panel.scores[i / 2][v] = (Vec)bf16_pairs((Vec)((Words)first + 0x8000), (Vec)((Words)second + 0x8000));
      }
      add_to_softmax(peak, total, panel, v);
    }
  }

  template <int Panels>
  void add_values(QueryPanel* panels, int64_t count) const {
    multiply_values<PairProducts, Panels>(s.values, ceil_div(count, 2), p.cache.head_dim, panels);
  }
};

template <typename Unit>
struct PairHeads {
  using Element = BFloat16;
  static constexpr int64_t kSlice = 4 * kLanes;  // The features in two vectors of pairs.

  static void load_query(float* target, Span query, int64_t head_dim) {
    std::memcpy(target, query.data, head_dim * sizeof(BFloat16));
  }

  // Each even weight becomes a pair of itself and the next. `exponentiate` has left zeros after the last.
  static void prepare_weights(float* weights, int64_t count) {
    for (int64_t i = 0; i < count; i += kLanes) {
      const Vec rounded = rounded_to_bf16(load(weights + i));
      store_bits(weights + i, bf16_pairs(rounded, swap_pairs(rounded)));
    }
  }

  // `sum_values` leaves a vector of even features and then one of odd features.
  static void finish_output(float* output, int64_t head_dim) {
    for (int64_t d = 0; d < head_dim; d += 2 * kLanes) {
      const Vec even = load(output + d), odd = load(output + d + kLanes);
      for (int i = 0; i < kLanes; ++i) output[d + 2 * i] = even[i], output[d + 2 * i + 1] = odd[i];
    }
  }

  template <int Heads>
  static FUSEDOPS_INLINE void score_keys(const float* queries, int64_t width, const std::byte* const* keys,
                                         int64_t head_dim, float scale, float* scores) {
    Vec sums[Heads][4] = {};
    for (int64_t word = 0; word < head_dim / 2; word += kLanes) {
      FUSEDOPS_UNROLL
      for (int at = 0; at < 4 * Heads; ++at) {
        const int i = at / Heads, h = at % Heads;
        sums[h][i] = Unit::add_pair_dots(sums[h][i], load_bits<Words>(keys[i] + 4 * word),
                                         (Words)load(queries + h * width + word));
      }
    }
    FUSEDOPS_UNROLL
    for (int h = 0; h < Heads; ++h) {
      store_bits(scores + h * kSplitKeys, sum_each(sums[h][0], sums[h][1], sums[h][2], sums[h][3]) * scale);
    }
  }

  template <int Heads>
  static void sum_values(const float* weights, const std::byte* const* values, int64_t count, int64_t head_dim,
                         float* outputs, int64_t output_stride) {
    for (int64_t d = 0; d < head_dim; d += kSlice) {
      Vec sums[Heads][4] = {};
      for (int64_t i = 0; i < count; i += 2) {
        FUSEDOPS_UNROLL
        for (int v = 0; v < 2; ++v) {
          const int64_t at = 2 * d + v * sizeof(Vec);
          prefetch(values[i + kValueBlock] + at), prefetch(values[i + 1 + kValueBlock] + at);
          const Words first = load_bits<Words>(values[i] + at), second = load_bits<Words>(values[i + 1] + at);
          const Words even = (first & 0xffff) | second << 16, odd = bf16_pairs((Vec)first, (Vec)second);
          FUSEDOPS_UNROLL
          for (int h = 0; h < Heads; ++h) {
            const Words pair = Words{} + load_bits<uint32_t>(weights + h * kSplitKeys + i);
            sums[h][2 * v] = Unit::add_pair_dots(sums[h][2 * v], even, pair);
            sums[h][2 * v + 1] = Unit::add_pair_dots(sums[h][2 * v + 1], odd, pair);
          }
        }
      }
      add_to_outputs(outputs + d, output_stride, sums);
    }
  }
};

// With fewer than four query heads for each KV head, memory sets the pace on any unit.
template <typename Unit>
SplitFunction pair_split_function(const AttentionParams& p) {
  const bool suits =
      is_all_bf16(p) && p.heads >= 4 * p.cache.kv_heads && p.cache.head_dim % PairHeads<Unit>::kSlice == 0;
  return suits ? attend_split<PairHeads<Unit>> : nullptr;
}

// All that a unit for bf16 pairs replaces, beside the packed kernels that `choose` gives.
template <typename Unit>
ExtendedTiles pair_tiles(const PackedKernel* (*choose)(const GemmParams&)) {
  return {choose, attend_panels<PairProducts<Unit>>, pair_probe<Unit>, kPairDotTiles<Unit>, pair_split_function<Unit>};
}
