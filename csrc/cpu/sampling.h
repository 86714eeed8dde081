// Chooses each row's next token from its logits. fusedops/ops/sampling.py has the rules.

// Returns the first of the likeliest tokens, or -1 if a logit is NaN or the largest is infinite.
inline int32_t likeliest_token(const float* logits, int64_t vocab) {
  Vec peaks = splat(-kInfinity);
  Ints nans = {};
  for_each_vector(vocab, [&](int64_t i, int lanes) FUSEDOPS_INLINE_LAMBDA {
    const Vec values = lane_numbers() < lanes ? load(logits + i, lanes) : peaks;
    nans -= values != values;
    peaks = max(values, peaks);
  });
  const float peak = max_lanes(peaks);
  if (max_lanes(nans) > 0 || !std::isfinite(peak)) return -1;
  return std::find(logits, logits + vocab, peak) - logits;
}

// A row's tokens with their weights, exp((logit - peak) / temperature). The likeliest has a weight of 1.
struct WeightedTokens {
  const float* logits;
  int64_t vocab;
  float peak, temperature;

  // How far below the peak the scaled logits are. Lanes past the end are infinitely far.
  FUSEDOPS_INLINE Vec depth(int64_t first, int lanes) const {
    return lane_numbers() < lanes ? (peak - load(logits + first, lanes)) / temperature : splat(kInfinity);
  }
};

// Without top_k and top_p nothing need be sorted.
inline int32_t sample_in_vocabulary_order(const WeightedTokens& row, const SampleFilters& filters) {
  constexpr int64_t kBlock = 256;
  float* const weights = task_scratch(round_up(row.vocab, kLanes));
  std::vector<double> ends;  // The total weight up to the end of each block.
  double total = 0;
  for (int64_t first = 0; first < row.vocab; first += kBlock) {
    Vec sums = {};
    for_each_vector(std::min(kBlock, row.vocab - first), [&](int64_t i, int lanes) FUSEDOPS_INLINE_LAMBDA {
      const Vec all = exp(-row.depth(first + i, lanes)), kept = all >= filters.min_p ? all : Vec{};
      store(weights + first + i, kept);
      sums += kept;
    });
    ends.push_back(total += sum_lanes(sums));
  }
  const double target = std::min(filters.uniform * total, std::nextafter(total, 0.0));
  const int64_t block = std::upper_bound(ends.begin(), ends.end(), target) - ends.begin();
  int32_t token = -1;
  double sum = block > 0 ? ends[block - 1] : 0;
  for (int64_t i = block * kBlock; i < std::min(row.vocab, (block + 1) * kBlock) && sum <= target; ++i) {
    if (weights[i] > 0) token = i;
    sum += weights[i];
  }
  return token;
}

// The tokens from likeliest to least likely, without the cost of sorting them all. A histogram by depth finds the bin
// in which a running total is reached, and only that bin is sorted.
class RankedTokens {
 public:
  // The tokens up to and including one.
  struct Prefix {
    double weight = 0;
    int64_t count = 0;
    int32_t token = -1;
  };

  explicit RankedTokens(const WeightedTokens& row)
      : row_(row),
        weights_(task_scratch(2 * round_up(row.vocab, kLanes))),
        bin_of_(reinterpret_cast<int32_t*>(weights_ + round_up(row.vocab, kLanes))),
        bins_(kBins + 1) {
    for_each_vector(row.vocab, [&](int64_t i, int lanes) FUSEDOPS_INLINE_LAMBDA {
      const Vec depth = row.depth(i, lanes);
      store(weights_ + i, exp(-depth));
      store_bits(bin_of_ + i, __builtin_convertvector(min(depth * kBinsPerUnit, splat(kBins)), Ints));
    });
    for (int64_t i = 0; i < row.vocab; ++i) {
      if (bin_of_[i] == kBins) continue;
      bins_[bin_of_[i]].weight += weights_[i];
      ++bins_[bin_of_[i]].count;
    }
  }

  double total() const {
    double sum = 0;
    for (const Bin& bin : bins_) sum += bin.weight;
    return sum;
  }

  double total_of_weights_from(float least) const {
    double sum = 0;
    for (int64_t i = 0; i < row_.vocab; ++i) {
      if (weights_[i] >= least) sum += weights_[i];
    }
    return sum;
  }

  // The shortest prefix for which is_enough(prefix) holds, or else the longest.
  template <typename IsEnough>
  Prefix first(const IsEnough& is_enough) const {
    Prefix prefix, through;
    int32_t found = 0;
    for (int32_t bin = 0; bin < kBins; ++bin) {
      if (bins_[bin].count == 0) continue;
      found = bin;
      prefix = through;
      through = {prefix.weight + bins_[bin].weight, prefix.count + bins_[bin].count};
      if (is_enough(through)) break;
    }
    for (const int32_t token : sorted_bin(found)) {
      prefix = {prefix.weight + weights_[token], prefix.count + 1, token};
      if (is_enough(prefix)) break;
    }
    return prefix;
  }

 private:
  // Tokens more than 32 below the peak are left out. A million of them would hold 1e-8 of the probability.
  static constexpr int32_t kBins = 4096;
  static constexpr float kBinsPerUnit = 128;

  struct Bin {
    double weight;
    int64_t count;
  };

  std::vector<int32_t> sorted_bin(int32_t bin) const {
    constexpr int64_t kRun = 16 * kLanes;  // Most runs have no token of the bin, and vectors find that out.
    std::vector<int32_t> tokens;
    for (int64_t first = 0; first < row_.vocab; first += kRun) {
      const int64_t end = std::min(row_.vocab, first + kRun);
      Ints matches = {};
      for (int64_t i = first; i < end; i += kLanes) matches -= load_bits<Ints>(bin_of_ + i) == bin;
      if (max_lanes(matches) == 0) continue;
      for (int64_t i = first; i < end; ++i) {
        if (bin_of_[i] == bin) tokens.push_back(i);
      }
    }
    std::stable_sort(tokens.begin(), tokens.end(),
                     [&](int32_t a, int32_t b) { return row_.logits[a] > row_.logits[b]; });
    return tokens;
  }

  const WeightedTokens& row_;
  float* weights_;
  int32_t* bin_of_;
  std::vector<Bin> bins_;
};

inline int32_t sample_by_rank(const WeightedTokens& row, const SampleFilters& filters) {
  using Prefix = RankedTokens::Prefix;
  const RankedTokens tokens(row);
  double kept = tokens.total();
  if (filters.top_k > 0) kept = tokens.first([&](const Prefix& p) { return p.count >= filters.top_k; }).weight;
  if (filters.top_p < 1) kept = tokens.first([&](const Prefix& p) { return p.weight >= filters.top_p * kept; }).weight;
  if (filters.min_p > 0) kept = std::min(kept, tokens.total_of_weights_from(filters.min_p));
  // The target stays below the kept weight by more than the order of a sum can change it, so the token is a kept one.
  const double target = std::min<double>(filters.uniform, 1 - 1e-9) * kept;
  return tokens.first([&](const Prefix& p) { return p.weight > target; }).token;
}

// Copies a row with -infinity for each token that is not allowed.
inline const float* masked(const float* logits, const uint32_t* allowed, int64_t vocab, std::vector<float>& copy) {
  copy.resize(vocab);
  for_each_vector(vocab, [&](int64_t i, int lanes) FUSEDOPS_INLINE_LAMBDA {
    const Ints bits = (Ints{} + static_cast<int32_t>(allowed[i / 32] >> i % 32)) >> lane_numbers() & 1;
    store(copy.data() + i, bits != 0 ? load(logits + i, lanes) : splat(-kInfinity), lanes);
  });
  return copy.data();
}

inline void sample(const SampleParams& p) {
  parallel_for(p.rows, grain_for(p.vocab), [&](int64_t begin, int64_t end) {
    std::vector<float> copy;
    for (int64_t r = begin; r < end; ++r) {
      const float* logits = &p.logits.get<float>(r);
      if (p.allowed) logits = masked(logits, &p.allowed.get<uint32_t>(r), p.vocab, copy);
      const SampleFilters& filters = p.filters.get<SampleFilters>(r);
      int32_t& token = p.tokens.get<int32_t>(r) = likeliest_token(logits, p.vocab);
      if (token < 0 || filters.temperature == 0) continue;
      const WeightedTokens row = {logits, p.vocab, logits[token], filters.temperature};
      token = filters.top_k > 0 || filters.top_p < 1 ? sample_by_rank(row, filters)
                                                     : sample_in_vocabulary_order(row, filters);
    }
  });
}
