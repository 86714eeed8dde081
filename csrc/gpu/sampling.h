// Chooses each row's next token from its logits, with a block for each row. fusedops/ops/sampling.py has the rules.
//
// Nothing sorts the vocabulary. One pass finds the peak, and a second fills a histogram by depth below it. Top-k, top-p
// and the draw each then look for the token at which a running total is reached. The histogram gives its bin, and a
// further pass gathers that bin's few tokens. So a row is read at most five times, and three if few tokens are kept.
#pragma once

#include "gpu/sampling_row.h"

namespace fusedops::gpu {

struct SamplerMemory {
  static constexpr int kMostGathered = 1024;

  Histogram histogram;
  Histogram::Sums sums;
  BlockSums<uint64_t, kSamplerThreads> ranks;
  uint64_t gathered_ranks[kMostGathered];
  int64_t gathered_weights[kMostGathered];
  int gathered;
  Tally found_tally;
  int found_token;
};

// The tokens from likeliest to least likely.
class RankedTokens {
 public:
  struct Prefix {
    Tally tally;
    int token;  // Its last.
  };

  FUSEDOPS_DEVICE RankedTokens(const LogitRow& row, float lowest_logit, float min_p, SamplerMemory& shared)
      : row_(row), shared_(shared), lowest_logit_(lowest_logit) {
    bins_per_unit_ = Histogram::kBins / clamped(row.depth(lowest_logit), 1e-20f, LogitRow::kMaxDepth);
    const int64_t least_weight = min_p * LogitRow::kPeakWeight;
    int64_t weight_from_min_p = 0;
    shared.histogram.clear();
    row.for_each_token(0, row.vocab, [&](int, float logit) {
      const int64_t weight = row.weight(logit);
      if (weight > 0) shared.histogram.add(bin_of(logit), weight);
      if (weight >= least_weight) weight_from_min_p += weight;
    });
    shared.histogram.accumulate(shared.sums);
    weight_from_min_p_ = shared.sums.scan(weight_from_min_p).total;
  }

  FUSEDOPS_DEVICE Tally total() const { return shared_.histogram.total(); }
  FUSEDOPS_DEVICE int64_t weight_from_min_p() const { return weight_from_min_p_; }

  // The shortest prefix that reaches the goal, which must be at least one token and at most the total.
  FUSEDOPS_DEVICE Prefix first_reaching(const Tally& goal) {
    const int bin = shared_.histogram.first_reaching(goal);
    if (bin >= gathered_bins_) gather_around(bin, goal);
    // Each token adds up those that rank above it, and the one at which the goal is reached reports.
    for (int i = thread_index(); i < shared_.gathered; i += kSamplerThreads) {
      const uint64_t rank = shared_.gathered_ranks[i];
      Tally above = before_gathered_;
      for (int other = 0; other < shared_.gathered; ++other) {
        if (shared_.gathered_ranks[other] > rank) above = above + Tally{shared_.gathered_weights[other], 1};
      }
      const Tally through = above + Tally{shared_.gathered_weights[i], 1};
      if (through.reaches(goal) && !above.reaches(goal))
        shared_.found_tally = through, shared_.found_token = index_of(rank);
    }
    sync_block();
    const Prefix found = {shared_.found_tally, shared_.found_token};
    sync_block();
    return found;
  }

 private:
  FUSEDOPS_DEVICE int bin_of(float logit) const {
    return smaller(row_.depth(logit) * bins_per_unit_, Histogram::kBins - 1);
  }

  // Calls visit(rank, weight) on this thread's tokens of those bins that have any weight.
  template <typename Visit>
  FUSEDOPS_DEVICE void for_each_in(int first_bin, int last_bin, Visit visit) const {
    row_.for_each_token(0, row_.vocab, [&](int token, float logit) {
      if (const int bin = bin_of(logit); bin < first_bin || bin > last_bin) return;
      if (const int64_t weight = row_.weight(logit); weight > 0) visit(rank_of(logit, token), weight);
    });
  }

  // If all the bins up to this one fit, it gathers them too, and a later search among them needs no pass.
  FUSEDOPS_DEVICE void gather_around(int bin, const Tally& goal) {
    const Histogram& histogram = shared_.histogram;
    const int first_bin = histogram.through(bin).count <= SamplerMemory::kMostGathered ? 0 : bin;
    before_gathered_ = histogram.through(first_bin - 1);
    gathered_bins_ = histogram.through(bin).count <= SamplerMemory::kMostGathered ? bin + 1 : 0;

    // Only a crowd of nearly equal logits overfills a bin. Its range of ranks is then halved, a pass at a time.
    uint64_t lowest = rank_of(lowest_logit_, row_.vocab - 1), highest = rank_of(row_.peak, 0);
    for (int64_t count = histogram.through(bin).count - before_gathered_.count; count > SamplerMemory::kMostGathered;) {
      const uint64_t middle = highest - (highest - lowest) / 2;
      Tally upper = {};
      for_each_in(bin, bin, [&](uint64_t rank, int64_t weight) {
        if (rank >= middle && rank <= highest) upper = upper + Tally{weight, 1};
      });
      upper = {shared_.sums.scan(upper.weight).total, shared_.sums.scan(upper.count).total};
      if ((before_gathered_ + upper).reaches(goal)) {
        lowest = middle, count = upper.count;
      } else {
        highest = middle - 1, count -= upper.count, before_gathered_ = before_gathered_ + upper;
      }
    }

    if (thread_index() == 0) shared_.gathered = 0;
    sync_block();
    for_each_in(first_bin, bin, [&](uint64_t rank, int64_t weight) {
      if (rank < lowest || rank > highest) return;
      const int place = smaller(atomic_increment(&shared_.gathered), SamplerMemory::kMostGathered - 1);
      shared_.gathered_ranks[place] = rank, shared_.gathered_weights[place] = weight;
    });
    sync_block();
  }

  const LogitRow& row_;
  SamplerMemory& shared_;
  float lowest_logit_, bins_per_unit_;
  int64_t weight_from_min_p_;
  int gathered_bins_ = 0;  // The leading bins whose tokens are all gathered.
  Tally before_gathered_ = {};
};

struct SampleTokens {
  static constexpr int kThreads = kSamplerThreads;
  using Shared = SamplerMemory;

  SampleParams p;

  FUSEDOPS_DEVICE void run(int64_t r) const {
    auto& shared = shared_memory<Shared>();
    const SampleFilters filters = p.filters.get<SampleFilters>(r);
    LogitRow row = {p.logits.at(r), p.allowed ? &p.allowed.get<uint8_t>(r) : nullptr, static_cast<int>(p.vocab)};
    uint64_t highest = 0;
    float lowest = kInfinity;
    row.for_each_token(0, row.vocab, [&](int token, float logit) {
      highest = larger(highest, rank_of(logit == logit ? logit : kInfinity, token));
      if (logit > -kInfinity) lowest = smaller(logit, lowest);
    });
    highest = shared.ranks.max(highest);
    row.peak = logit_of(highest), row.temperature = filters.temperature;
    int token = row.peak > -kInfinity && row.peak < kInfinity ? index_of(highest) : -1;
    if (token >= 0 && filters.temperature > 0) {
      token = filters.top_k > 0 || filters.top_p < 1
                  ? by_rank(row, -logit_of(shared.ranks.max(rank_of(-lowest, 0))), filters, shared)
                  : in_vocabulary_order(row, filters, shared);
    }
    if (thread_index() == 0) p.tokens.get<int32_t>(r) = token;
  }

  // The running total that the drawn token is the first to reach.
  static FUSEDOPS_DEVICE Tally drawn_from(int64_t total, float uniform) {
    return {clamped(static_cast<int64_t>(static_cast<double>(uniform) * total) + 1, 1, total), 0};
  }

  static FUSEDOPS_DEVICE int by_rank(const LogitRow& row, float lowest_logit, const SampleFilters& filters,
                                     Shared& shared) {
    RankedTokens tokens(row, lowest_logit, filters.min_p, shared);
    RankedTokens::Prefix kept = {tokens.total(), -1};
    // The three searches share a loop, so that the kernel holds their code once.
    FUSEDOPS_NO_UNROLL
    for (int search = 0; search < 3; ++search) {
      const int64_t weight = kept.tally.weight;
      Tally goal = drawn_from(clamped(tokens.weight_from_min_p(), 1, weight), filters.uniform);
      if (search == 0) {
        if (!(filters.top_k >= 1 && filters.top_k < kept.tally.count)) continue;
        goal = {0, static_cast<int64_t>(filters.top_k)};
      } else if (search == 1) {
        if (!(filters.top_p < 1)) continue;
        goal = {clamped(static_cast<int64_t>(static_cast<double>(filters.top_p) * weight), 1, weight), 0};
      }
      kept = tokens.first_reaching(goal);
    }
    return kept.token;
  }

  // Here a bin is a stretch of the vocabulary, so only the one that holds the drawn token is read again.
  static FUSEDOPS_DEVICE int in_vocabulary_order(const LogitRow& row, const SampleFilters& filters, Shared& shared) {
    const int stretch = kOctet * ceil_div(row.vocab, kOctet * Histogram::kBins);
    const int64_t least_weight = smaller(filters.min_p, 1) * LogitRow::kPeakWeight;
    const auto kept_weight = [&](float logit) {
      const int64_t weight = row.weight(logit);
      return weight >= least_weight ? weight : 0;
    };
    const auto octet_weight = [&](const Octet& logits) {
      int64_t weight = 0;
      FUSEDOPS_UNROLL
      for (const float logit : logits.at) weight += kept_weight(logit);
      return weight;
    };
    Histogram& histogram = shared.histogram;
    histogram.clear();
    row.for_each_octet(0, row.vocab, [&](int first, const Octet& logits) {
      if (const int64_t weight = octet_weight(logits); weight > 0) histogram.add(first / stretch, weight);
    });
    histogram.accumulate(shared.sums);
    const Tally goal = drawn_from(histogram.total().weight, filters.uniform);
    const int bin = histogram.first_reaching(goal), begin = bin * stretch;

    // A stretch has at most one octet for each thread.
    Octet own = octet_of([](int) { return -kInfinity; });
    row.for_each_octet(begin, smaller(begin + stretch, row.vocab), [&](int, const Octet& logits) { own = logits; });
    int64_t total = histogram.through(bin - 1).weight + shared.sums.scan(octet_weight(own)).earlier, short_of_goal = 0;
    FUSEDOPS_UNROLL
    for (const float logit : own.at) short_of_goal += (total += kept_weight(logit)) < goal.weight;
    return smaller<int64_t>(begin + shared.sums.scan(short_of_goal).total, row.vocab - 1);
  }
};

inline void sample(const SampleParams& p, const Queue& queue) { launch(queue, SampleTokens{p}, p.rows); }

}  // namespace fusedops::gpu
