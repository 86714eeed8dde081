// Attention on plain fp32 arithmetic, for fp32 queries and for caches that are not aligned. Each lane holds eight
// features of a head, so a warp splits into teams of lanes, and each team takes one key at a time.
#pragma once

#include "gpu/attention/task.h"

namespace fusedops::gpu {

struct FmaAttention {
  static constexpr int kThreads = 128, kQueries = 4, kFeatures = kMaxHeadDim;

  AttentionPlan plan;

  FUSEDOPS_DEVICE void run(int64_t block) const {
    const KvCache& cache = plan.p.cache;
    const AttentionTask task = plan.task(grid_thread(block, kThreads) / kLanes, kQueries, kFeatures);
    if (task.queries == 0) return;
    int team_lanes = 1;
    while (team_lanes < plan.head_octets()) team_lanes *= 2;
    const int team = lane_index() / team_lanes, teams = kLanes / team_lanes,
              feature = lane_index() % team_lanes * kOctet;
    const int count = cache.head_dim - feature, queries = task.queries;

    Octet q[kQueries] = {}, sums[kQueries] = {};
    Softmax softmax[kQueries];
    KeyRange seen[kQueries];
    FUSEDOPS_UNROLL
    for (int i = 0; i < kQueries; ++i) {
      seen[i] = plan.keys_of(task, task.first_query + i);
      if (i < queries) q[i] = load(plan.query_at(plan.place_of(task, task.first_query + i)) + feature, count);
    }

    const float scale = plan.p.scale * cache.k_scale.scalar_or(1);
    for (int64_t first = task.keys.begin; first < task.keys.end; first += teams) {
      const int64_t key = first + team;
      const KeyPlace place = plan.locate(task, key);
      const auto fetch_from = [&](const View& side, int64_t offset) {
        return offset < 0 ? RawOctet{} : fetch<kAnyDtype>(Span{side.data + offset, side.dtype} + feature, count);
      };
      const RawOctet raw_k = fetch_from(cache.k, place.k), raw_v = fetch_from(cache.v, place.v);
      const Octet k = widen<kAnyDtype>(raw_k, cache.k.dtype), v = widen<kAnyDtype>(raw_v, cache.k.dtype);
      FUSEDOPS_UNROLL
      for (int i = 0; i < kQueries; ++i) {
        if (i >= queries) continue;
        const float score = sum_lanes(dot(q[i], k), team_lanes) * scale;
        if (place.k < 0 || key < seen[i].begin || key >= seen[i].end) continue;
        const float shrink = softmax[i].raise_to(score), weight = exp(score - softmax[i].origin());
        softmax[i].sum += weight;
        sums[i] = sums[i] * shrink + v * weight;
      }
    }

    FUSEDOPS_UNROLL
    for (int i = 0; i < kQueries; ++i) {
      if (i >= queries) continue;
      merge_lanes(softmax[i], sums[i], teams, team_lanes);
      if (team == 0) plan.finish(plan.place_of(task, task.first_query + i), task.split, feature, softmax[i], sums[i]);
    }
  }
};

}  // namespace fusedops::gpu
