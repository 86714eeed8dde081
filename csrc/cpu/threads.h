// How kernels share work among threads.
#pragma once

#include <algorithm>
#include <cstdint>

#include "views.h"

namespace fusedops::cpu {

// Numbered pieces of work, which threads take in order as they become free.
struct Job {
  int64_t pieces;
  void (*run)(const void* context, int64_t piece);
  const void* context;
};

// The bindings implement these two on torch's thread pool.
int64_t thread_count();
void run_job(const Job& job, int64_t threads);

// Cuts [0, count) into ranges that start at multiples of `grain`. Each round gives every thread one range, and covers
// half of what is left. Long ranges keep the prefetchers busy, and the short ones at the end let a fast core make up
// for a slow one.
struct ShrinkingRanges {
  int64_t count, grain, threads;

  int64_t length_from(int64_t begin) const { return round_up(ceil_div(count - begin, 2 * threads), grain); }

  int64_t size() const {
    int64_t ranges = 0;
    for (int64_t begin = 0; begin < count; begin += threads * length_from(begin)) {
      ranges += std::min(threads, ceil_div(count - begin, length_from(begin)));
    }
    return ranges;
  }

  template <typename Body>
  void visit(int64_t index, const Body& body) const {
    int64_t begin = 0;
    for (; index >= threads; index -= threads) begin += threads * length_from(begin);
    const int64_t length = length_from(begin);
    body(begin + index * length, std::min(count, begin + (index + 1) * length));
  }
};

// Calls body(begin, end) on ranges that cover [0, count) and start at multiples of `grain`. Calls must not nest.
template <typename Body>
void parallel_for(int64_t count, int64_t grain, const Body& body) {
  if (count <= 0) return;
  const int64_t threads = count <= grain ? 1 : std::min(thread_count(), ceil_div(count, grain));
  if (threads == 1) return body(int64_t{0}, count);

  const ShrinkingRanges ranges = {count, grain, threads};
  const auto visit = [&](int64_t index) { ranges.visit(index, body); };
  const auto run = [](const void* context, int64_t index) { (*static_cast<decltype(visit)*>(context))(index); };
  run_job({ranges.size(), run, &visit}, threads);
}

// The fewest items worth waking a thread for, when each holds `elements` values.
constexpr int64_t grain_for(int64_t elements) { return ceil_div(16384, std::max<int64_t>(elements, 1)); }

}  // namespace fusedops::cpu
