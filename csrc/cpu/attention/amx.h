// The two products of prefill attention on AMX, for bf16 queries, keys and values. See FmaProducts.
//
// A probability is not rounded to bf16. It becomes a pair, its leading bits and the rest, which meets a pair that holds
// the value twice.

class AmxProducts {
 public:
  static constexpr int kMostPanels = 1;

  AmxProducts(const AttentionParams& p, PrefillScratch& scratch)
      : p_(p),
        s_(scratch),
        head_dim_(p.cache.head_dim),
        depth_(round_up(head_dim_, kAmxDepth)),
        scale_(score_scale(p)) {
    tiles_.use_full_tiles();
  }

  static void softmax(int64_t count, QueryPanel& panel) { update_softmax(count, panel); }
  void prepare_queries(QueryPanel& panel) const { pair_queries(panel, head_dim_, depth_); }

  // Keys stay rows of bf16. Values become [head_dim][kKeyBlock] pairs.
  template <typename SlotOf>
  void load_block(int64_t count, const SlotOf& slot_of) const {
    for (int64_t first = 0; first < count; first += kRows) {
      const BFloat16* values[kRows];
      for (int64_t i = 0; i < kRows; ++i) {
        auto* const key = reinterpret_cast<BFloat16*>(s_.keys + (first + i) * kWideHeadStride);
        std::memcpy(key, slot_of(p_.cache.k, first + i).data, head_dim_ * sizeof(BFloat16));
        std::fill(key + head_dim_, key + depth_, BFloat16{});
        values[i] = reinterpret_cast<const BFloat16*>(slot_of(p_.cache.v, first + i).data);
      }
      for_each_vector(head_dim_, [&](int64_t d, int lanes) FUSEDOPS_INLINE_LAMBDA {
        Vec square[kLanes];
        for (int i = 0; i < kLanes; ++i) {
          const Vec value = load(values[i] + d, lanes);
          square[i] = (Vec)bf16_pairs(value, value);
        }
        transpose_square(s_.values + d * kKeyBlock + first, kKeyBlock, reinterpret_cast<float*>(square), kLanes);
      });
    }
  }

  template <int>
  void find_scores(QueryPanel* panels, int64_t count) const {
    for (int64_t first = 0; first < count; first += kPassKeys) score_pass(*panels, first, count - first);
    for (int64_t i = 0; i < count; ++i) panels->scores[i][0] *= scale_;
  }

  template <int>
  void add_values(QueryPanel* panels, int64_t count) const {
    QueryPanel& panel = *panels;
    for (int64_t i = 0; i < round_up(count, kRows); ++i) {
      const Vec probability = i < count ? panel.scores[i][0] : Vec{}, leading = rounded_to_bf16(probability);
      panel.scores[i][0] = (Vec)bf16_pairs(leading, rounded_to_bf16(probability - leading));
    }
    for (int64_t first = 0; first < count; first += kPassKeys) value_pass(panel, first, count - first);
  }

 private:
  static constexpr int64_t kRows = kAmxRows;
  static constexpr int64_t kPassKeys = 3 * kRows;  // Three registers hold their scores or their probabilities.
  static_assert(kKeyBlock % kPassKeys == 0);
  static constexpr int64_t kKeyBytes = kWideHeadStride * sizeof(float), kValueBytes = kKeyBlock * sizeof(float);

  // A pass takes the block's keys from `first` on, of which `count` remain.
  void score_pass(QueryPanel& panel, int64_t first, int64_t count) const {
    Amx::zero<0>(), Amx::zero<1>(), Amx::zero<2>();
    for (int64_t d = 0; d < depth_; d += kAmxDepth) {
      const auto keys = [&](int tile) { return s_.keys + (first + tile * kRows) * kWideHeadStride + d / 2; };
      Amx::load<7>(panel.query + d / 2, kCacheLine);
      Amx::load<4>(keys(0), kKeyBytes), Amx::multiply_add<0, 4, 7>();
      if (count > kRows) Amx::load<5>(keys(1), kKeyBytes), Amx::multiply_add<1, 5, 7>();
      if (count > 2 * kRows) Amx::load<6>(keys(2), kKeyBytes), Amx::multiply_add<2, 6, 7>();
    }
    PanelRow* const scores = panel.scores + first;
    Amx::store<0>(scores, kCacheLine), Amx::store<1>(scores + kRows, kCacheLine);
    Amx::store<2>(scores + 2 * kRows, kCacheLine);
  }

  void value_pass(QueryPanel& panel, int64_t first, int64_t count) const {
    const PanelRow* const probabilities = panel.scores + first;
    Amx::load<5>(probabilities, kCacheLine), Amx::load<6>(probabilities + kRows, kCacheLine);
    Amx::load<7>(probabilities + 2 * kRows, kCacheLine);
    // The sums are stored first and added afterwards, so that the matrix unit does not wait for the vector unit.
    Vec sums[kMaxHeadDim];
    for (int64_t d = 0; d < head_dim_; d += 2 * kRows) {
      multiply_value_tile<0, 2>(d, first, count, sums);
      if (d + kRows < head_dim_) multiply_value_tile<1, 3>(d + kRows, first, count, sums);
    }
    const Vec keep = first == 0 ? panel.keep[0] : splat(1.0f);
    for (int64_t d = 0; d < head_dim_; ++d) panel.output[d][0] = fma(panel.output[d][0], keep, sums[d]);
  }

  template <int Sums, int Values>
  FUSEDOPS_INLINE void multiply_value_tile(int64_t d, int64_t first, int64_t count, Vec* sums) const {
    const float* const values = s_.values + d * kKeyBlock + first;
    Amx::zero<Sums>();
    Amx::load<Values>(values, kValueBytes), Amx::multiply_add<Sums, Values, 5>();
    if (count > kRows) Amx::load<4>(values + kRows, kValueBytes), Amx::multiply_add<Sums, 4, 6>();
    if (count > 2 * kRows) Amx::load<Values>(values + 2 * kRows, kValueBytes), Amx::multiply_add<Sums, Values, 7>();
    Amx::store<Sums>(sums + d, kCacheLine);
  }

  AmxTiles tiles_;
  const AttentionParams& p_;
  PrefillScratch& s_;
  int64_t head_dim_, depth_;
  float scale_;
};
