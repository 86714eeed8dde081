// The two products of prefill attention on AMX, for bf16 queries, keys and values. See FmaProducts.
//
// A probability is not rounded to bf16. It becomes a pair, its leading bits and the rest, which meets a pair that holds
// the value twice.

FUSEDOPS_INLINE void transpose(Words (&rows)[kLanes]) {
  FUSEDOPS_UNROLL
  for (int pass = 0; pass < 4; ++pass) {
    Words zipped[kLanes];
    FUSEDOPS_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      const Words a = rows[i], b = rows[i + kLanes / 2];
      zipped[2 * i] = __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
      zipped[2 * i + 1] = __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    }
    std::copy_n(zipped, kLanes, rows);
  }
}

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
        Words square[kLanes];
        for (int i = 0; i < kLanes; ++i) {
          const Vec value = load(values[i] + d, lanes);
          square[i] = bf16_pairs(value, value);
        }
        transpose(square);
        for (int i = 0; i < kLanes; ++i) store_bits(s_.values + (d + i) * kKeyBlock + first, square[i]);
      });
    }
  }

  template <int>
  void find_scores(QueryPanel* panels, int64_t count) const {
    QueryPanel& panel = *panels;
    static_assert(kKeyBlock == 3 * kRows);
    Amx::zero<0>(), Amx::zero<1>(), Amx::zero<2>();
    for (int64_t d = 0; d < depth_; d += kAmxDepth) {
      const auto keys = [&](int tile) { return s_.keys + tile * kRows * kWideHeadStride + d / 2; };
      Amx::load<7>(panel.query + d / 2, kCacheLine);
      Amx::load<4>(keys(0), kKeyBytes), Amx::multiply_add<0, 4, 7>();
      if (count > kRows) Amx::load<5>(keys(1), kKeyBytes), Amx::multiply_add<1, 5, 7>();
      if (count > 2 * kRows) Amx::load<6>(keys(2), kKeyBytes), Amx::multiply_add<2, 6, 7>();
    }
    Amx::store<0>(panel.scores, kCacheLine), Amx::store<1>(panel.scores + kRows, kCacheLine);
    Amx::store<2>(panel.scores + 2 * kRows, kCacheLine);
    for (int64_t i = 0; i < count; ++i) panel.scores[i][0] *= scale_;
  }

  template <int>
  void add_values(QueryPanel* panels, int64_t count) const {
    QueryPanel& panel = *panels;
    for (int64_t i = 0; i < round_up(count, kRows); ++i) {
      const Vec probability = i < count ? panel.scores[i][0] : Vec{}, leading = rounded_to_bf16(probability);
      panel.scores[i][0] = (Vec)bf16_pairs(leading, rounded_to_bf16(probability - leading));
    }
    Amx::load<5>(panel.scores, kCacheLine), Amx::load<6>(panel.scores + kRows, kCacheLine);
    Amx::load<7>(panel.scores + 2 * kRows, kCacheLine);
    // The sums are stored first and added afterwards, so that the matrix unit does not wait for the vector unit.
    Vec sums[kMaxHeadDim];
    for (int64_t d = 0; d < head_dim_; d += 2 * kRows) {
      multiply_value_tile<0, 2>(d, count, sums);
      if (d + kRows < head_dim_) multiply_value_tile<1, 3>(d + kRows, count, sums);
    }
    for (int64_t d = 0; d < head_dim_; ++d) panel.output[d][0] = fma(panel.output[d][0], panel.keep[0], sums[d]);
  }

 private:
  static constexpr int64_t kRows = kAmxRows;
  static constexpr int64_t kKeyBytes = kWideHeadStride * sizeof(float), kValueBytes = kKeyBlock * sizeof(float);

  template <int Sums, int Values>
  FUSEDOPS_INLINE void multiply_value_tile(int64_t d, int64_t count, Vec* sums) const {
    const float* const values = s_.values + d * kKeyBlock;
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
