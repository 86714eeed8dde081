// One row of logits as the sampler's block reads it, and the running totals that it searches.
#pragma once

#include "gpu/lanes.h"
#include "gpu/octet.h"

namespace fusedops::gpu {

constexpr int kSamplerThreads = 512;

// Undoes rank_of.
FUSEDOPS_DEVICE float logit_of(uint64_t rank) {
  const uint32_t bits = rank >> 32;
  return bit_cast<float>(bits >> 31 ? bits & 0x7fffffff : ~bits);
}

// Some tokens: their total weight, and how many they are. Weights are integers, so that no sum depends on its order.
struct Tally {
  int64_t weight, count;

  constexpr Tally operator+(const Tally& other) const { return {weight + other.weight, count + other.count}; }
  constexpr bool reaches(const Tally& goal) const { return weight >= goal.weight && count >= goal.count; }
};

struct LogitRow {
  static constexpr float kPeakWeight = 1ll << 40;
  static constexpr float kMaxDepth = 28;  // Further below the peak, a weight rounds to zero.

  Span logits;
  const uint8_t* allowed;
  int vocab;
  float peak = 0, temperature = 1;

  // Calls visit(first token, logits) on this thread's octets. A token that is not allowed, or is past the end, has a
  // logit of -infinity.
  template <typename Visit>
  FUSEDOPS_DEVICE void for_each_octet(int begin, int end, Visit visit) const {
#pragma unroll 2
    for (int first = begin + thread_index() * kOctet; first < end; first += kSamplerThreads * kOctet) {
      const Octet values = bit_cast<Octet>(fetch_as<uint32_t>((logits + first).data, vocab - first));
      const uint32_t bits = allowed ? allowed[first / 8] : 0xff;
      visit(first, octet_of([&](int i) { return first + i < vocab && bits >> i & 1 ? values.at[i] : -kInfinity; }));
    }
  }

  // Calls visit(token, logit).
  template <typename Visit>
  FUSEDOPS_DEVICE void for_each_token(int begin, int end, Visit visit) const {
    for_each_octet(begin, end, [&](int first, const Octet& values) {
      FUSEDOPS_UNROLL
      for (int i = 0; i < kOctet; ++i) visit(first + i, values.at[i]);
    });
  }

  FUSEDOPS_DEVICE float depth(float logit) const { return (peak - logit) / temperature; }
  FUSEDOPS_DEVICE int64_t weight(float logit) const { return exp(-depth(logit)) * kPeakWeight; }
};

// The tokens in each of a row of bins. It lives in shared memory.
struct Histogram {
  static constexpr int kBins = 2048, kBinsPerThread = kBins / kSamplerThreads;
  using Sums = BlockSums<int64_t, kSamplerThreads>;

  int64_t weights[kBins];
  int counts[kBins];

  FUSEDOPS_DEVICE void clear() {
    for (int bin = thread_index(); bin < kBins; bin += kSamplerThreads) weights[bin] = 0, counts[bin] = 0;
    sync_block();
  }

  FUSEDOPS_DEVICE void add(int bin, int64_t weight) {
    atomic_add(&weights[bin], weight);
    atomic_increment(&counts[bin]);
  }

  // Makes each bin hold the total of itself and all before it.
  FUSEDOPS_DEVICE void accumulate(Sums& sums) {
    sync_block();
    const int first = thread_index() * kBinsPerThread;
    Tally own = {};
    for (int bin = first; bin < first + kBinsPerThread; ++bin) own = own + through(bin);
    Tally total = {sums.scan(own.weight).earlier, sums.scan(own.count).earlier};
    for (int bin = first; bin < first + kBinsPerThread; ++bin) {
      total = total + through(bin);
      weights[bin] = total.weight, counts[bin] = total.count;
    }
    sync_block();
  }

  FUSEDOPS_DEVICE Tally through(int bin) const { return bin < 0 ? Tally{} : Tally{weights[bin], counts[bin]}; }
  FUSEDOPS_DEVICE Tally total() const { return through(kBins - 1); }

  FUSEDOPS_DEVICE int first_reaching(const Tally& goal) const {
    int bin = 0;
    for (int step = kBins / 2; step > 0; step /= 2) bin += through(bin + step - 1).reaches(goal) ? 0 : step;
    return bin;
  }
};

}  // namespace fusedops::gpu
