// Sends tokens to a mixture's experts, and combines their results. It uses no atomics, so the order is the same in
// every run.
#pragma once

#include "gpu/lanes.h"
#include "gpu/octet.h"

namespace fusedops::gpu {

// A warp for each token.
struct ChooseExperts {
  static constexpr int kThreads = kBlockThreads;

  RouteParams p;
  Route* routes;

  FUSEDOPS_DEVICE void run(int64_t block) const {
    const int64_t token = grid_thread(block) / kLanes;
    if (token >= p.tokens) return;
    const auto logit = [&](int expert) { return p.logits.get<float>(token, expert); };
    const auto best_up_to = [&](uint64_t limit) {
      uint64_t best = 0;
      for (int expert = lane_index(); expert < p.experts; expert += kLanes) {
        const uint64_t rank = rank_of(logit(expert), expert);
        if (rank <= limit) best = larger(best, rank);
      }
      return max_lanes(best);
    };

    Route* const own = routes + token * p.top_k;
    uint64_t rank = best_up_to(UINT64_MAX);
    const float peak = logit(index_of(rank));
    for (int i = 0; i < p.top_k; ++i) {
      if (i > 0) rank = best_up_to(rank - 1);
      if (i % kLanes == lane_index()) own[i].expert = index_of(rank);
    }
    float total = 0;
    for (int expert = lane_index(); expert < p.experts; expert += kLanes) {
      if (!p.normalize || rank_of(logit(expert), expert) >= rank) total += exp(logit(expert) - peak);
    }
    total = sum_lanes(total);
    for (int i = lane_index(); i < p.top_k; i += kLanes) own[i].weight = exp(logit(own[i].expert) - peak) / total;
  }
};

// A route is one token's choice of one expert. Its place among the sorted rows is the number of routes that sort before
// it. For a few routes, counting those anew for each is quicker than one more launch.
constexpr int64_t kMostRoutesToCount = 128;

// For more routes, a block finds the places of one expert's. Each of its threads walks a stretch of them, twice.
struct SortRoutes {
  static constexpr int kThreads = kBlockThreads;
  using Shared = BlockSums<int, kThreads>;

  RouteParams p;
  const Route* routes;

  FUSEDOPS_DEVICE void run(int64_t expert) const {
    const int count = p.tokens * p.top_k, stretch = ceil_div(count, kThreads);
    const int first = thread_index() * stretch, end = smaller(first + stretch, count);
    int lower = 0, own = 0;
    for (int i = first; i < end; ++i) lower += routes[i].expert < expert, own += routes[i].expert == expert;
    auto& sums = shared_memory<Shared>();
    const int start = sums.scan(lower).total;
    const auto [earlier, total] = sums.scan(own);
    if (thread_index() == 0) p.sizes.get<int32_t>(expert) = total;
    for (int i = first, place = start + earlier; own > 0; ++i) {
      if (routes[i].expert == expert) p.places.get<int32_t>(i) = place++, --own;
    }
  }
};

// A team of threads copies each route's row to its place. Unless the routes `are_sorted`, the team first counts that
// place, and further teams count the routes of each expert.
struct PlaceRoutes {
  static constexpr int kThreads = kBlockThreads;
  using Shared = RowTeam::Shared;

  RouteParams p;
  const Route* routes;
  RowTeam team;
  bool are_sorted;

  constexpr int64_t teams() const { return p.tokens * p.top_k + (are_sorted ? 0 : p.experts); }

  FUSEDOPS_DEVICE void run(int64_t block) const {
    const int count = p.tokens * p.top_k, index = team.row(block);
    if (index >= teams()) return;
    const int row = are_sorted ? p.places.get<int32_t>(index) : count_earlier(index, count);
    if (index >= count) return;
    if (team.member() == 0) p.weights.get<float>(row) = routes[index].weight;
    for (int64_t column = team.member() * kOctet; column < p.width; column += team.threads * kOctet) {
      put(p.rows.at(row) + column, fetch(p.x.at(index / p.top_k) + column, p.width - column), p.width - column);
    }
  }

  FUSEDOPS_DEVICE int count_earlier(int index, int count) const {
    const int expert = index < count ? routes[index].expert : index - count;
    float found = 0;
    for (int i = team.member(); i < count; i += team.threads) {
      const int other = routes[i].expert;
      found += other == expert ? i < index : other < expert && index < count;
    }
    const int total = team.sum(found);
    if (team.member() == 0) (index < count ? p.places.get<int32_t>(index) : p.sizes.get<int32_t>(expert)) = total;
    return total;
  }
};

inline void route(const RouteParams& p, const Queue& queue) {
  const int64_t count = p.tokens * p.top_k;
  auto* const routes = reinterpret_cast<Route*>(queue.workspace(count * sizeof(Route)));
  const PlaceRoutes place = {p, routes, RowTeam(p.width), count > kMostRoutesToCount};
  launch_threads(queue, ChooseExperts{p, routes}, p.tokens * kLanes);
  if (place.are_sorted) launch(queue, SortRoutes{p, routes}, p.experts);
  launch_threads(queue, place, place.teams() * place.team.threads);
}

struct Combine {
  // Small blocks spread one token over several SMs.
  static constexpr int kThreads = 64, kInFlight = 8;

  CombineParams p;

  FUSEDOPS_DEVICE void run(int64_t block) const {
    int64_t token = grid_thread(block, kThreads);
    const int64_t column = take(token, ceil_div(p.width, kOctet)) * kOctet, count = p.width - column;
    if (token >= p.tokens) return;
    Octet sums = load(p.residual.at(token) + column, count);
    for (int first = 0; first < p.top_k; first += kInFlight) {
      int64_t places[kInFlight];
      RawOctet rows[kInFlight];
      float weights[kInFlight];
      FUSEDOPS_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        places[i] = p.places.get<int32_t>(token, smaller<int>(first + i, p.top_k - 1));
      }
      FUSEDOPS_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int64_t place = clamped(places[i], 0, p.tokens * p.top_k - 1);
        rows[i] = fetch(p.rows.at(place) + column, first + i < p.top_k ? count : 0);
        weights[i] = p.weights && first + i < p.top_k ? p.weights.get<float>(place) : 1;
      }
      FUSEDOPS_UNROLL
      for (int i = 0; i < kInFlight; ++i) sums = sums + widen(rows[i], p.rows.dtype) * weights[i];
    }
    store(p.out.at(token) + column, sums, count);
  }
};

inline void combine(const CombineParams& p, const Queue& queue) {
  launch_threads(queue, Combine{p}, p.tokens * ceil_div(p.width, kOctet));
}

}  // namespace fusedops::gpu
