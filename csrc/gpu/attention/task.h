// How attention's work is divided among warps, and how their results are merged.
//
// A warp takes some queries that share a KV head, and one split of their keys. The number of splits follows from
// the shapes alone, and each row divides its own range among them, so a graph can be replayed with new lengths.
#pragma once

#include <bit>

#include "gpu/lanes.h"
#include "gpu/octet.h"

namespace fusedops::gpu {

constexpr int kKeyBlock = kFragmentDepth;

// A running softmax: the largest score, and the sum of exp(score - peak).
struct Softmax {
  float peak = -kInfinity, sum = 0;

  // The value subtracted from the scores before exp. It is finite even before the first score.
  FUSEDOPS_DEVICE float origin() const { return peak == -kInfinity ? 0 : peak; }

  // Returns the factor by which everything summed so far must shrink.
  FUSEDOPS_DEVICE float raise_to(float score) {
    const float previous = peak;
    peak = larger(peak, score);
    const float factor = exp(previous - origin());
    sum *= factor;
    return factor;
  }
};

// A task's queries are numbered by token, and within a token by head of the GQA group.
struct AttentionTask {
  int64_t row, kv_head, first_query;
  QuerySpan tokens;
  int first_feature, split;
  // The number of queries in this task, which is 0 if the warp has nothing to do.
  int queries;
  KeyRange keys;
};

// Byte offsets into the two caches, or -1 for a key that must not be read.
struct KeyPlace {
  int64_t k, v;
};

struct AttentionPlan {
  AttentionParams p;
  // In decode, the count of query tiles is for one row. Otherwise it is for the whole batch, and is an upper bound that
  // holds for any q_starts.
  int64_t query_tiles, feature_tiles, splits, group;
  Softmax* partial_softmax;  // [tokens * heads, splits], if there are several
  // The splits' partial outputs, in the same order, with a head's features in octets.
  Octet* partial_sums;

  constexpr int64_t head_octets() const { return ceil_div(p.cache.head_dim, kOctet); }

  FUSEDOPS_DEVICE KeyRange keys_of(const AttentionTask& task, int64_t query) const {
    return p.keys_of(task.row, larger(task.tokens.count - 1 - query / group, 0));
  }

  // Warps that read the same keys are neighbours, so that only the first of them reaches memory. The whole warp must
  // call this.
  FUSEDOPS_DEVICE AttentionTask task(int64_t index, int queries_per_tile, int features_per_tile) const {
    AttentionTask task = {};
    task.first_feature = take(index, feature_tiles) * features_per_tile;
    int64_t tile = take(index, query_tiles);
    task.split = take(index, splits);
    task.kv_head = take(index, p.cache.kv_heads);
    task.row = index;
    if (task.row >= (p.q_starts ? 1 : p.batch)) return task;
    if (p.q_starts) {
      // Each row gets one spare tile, since its last may be partly filled. A row's first tile thus follows from its
      // q_start and its index, and a tile's row is found by counting the rows that start at or before it.
      const auto first_tile = [&](int64_t row) { return p.queries_of(row).first * group / queries_per_tile + row; };
      int earlier = 0;
      FUSEDOPS_NO_UNROLL
      for (int64_t row = 1 + lane_index(); row <= p.batch; row += kLanes) earlier += first_tile(row) <= tile;
      task.row = sum_lanes(earlier);
      tile -= first_tile(task.row);
    }
    task.tokens = p.queries_of(task.row);
    task.first_query = tile * queries_per_tile;
    task.queries = tile < 0 ? 0 : clamped(task.tokens.count * group - task.first_query, 0, queries_per_tile);
    const int64_t begin = keys_of(task, task.first_query).begin,
                  end = keys_of(task, task.first_query + task.queries - 1).end;
    const int64_t length = round_up(ceil_div(end - begin, splits), kKeyBlock);
    task.keys = {begin + task.split * length, smaller(begin + (task.split + 1) * length, end)};
    return task;
  }

  // The query's flat index, which is token * heads + head.
  FUSEDOPS_DEVICE int64_t place_of(const AttentionTask& task, int64_t query) const {
    return (task.tokens.first + query / group) * p.heads + task.kv_head * group + query % group;
  }

  FUSEDOPS_DEVICE Span query_at(int64_t place) const { return p.q.at(place / p.heads, place % p.heads); }

  FUSEDOPS_DEVICE KeyPlace locate(const AttentionTask& task, int64_t key) const {
    if (key >= task.keys.end || !p.attends(task.row, key)) return {-1, -1};
    const auto [page, offset] = p.slot_of(task.row, key);
    return {p.cache.k.offset(page, task.kv_head, offset), p.cache.v.offset(page, task.kv_head, offset)};
  }

  // `out` and `lse` are contiguous.
  FUSEDOPS_DEVICE void store_result(int64_t place, int64_t feature, Softmax softmax, const Octet& sums) const {
    const bool saw_keys = softmax.sum != 0;
    float factor = p.cache.v_scale.scalar_or(1);
    if (p.sinks) {
      const float sink = p.sinks.get<float>(place % p.heads);
      factor *= softmax.raise_to(sink);
      softmax.sum += exp(sink - softmax.origin());
    }
    const Octet values = saw_keys ? sums / softmax.sum * factor : Octet{};
    store(p.out.at() + place * p.cache.head_dim + feature, values, p.cache.head_dim - feature);
    if (p.lse && feature == 0) reinterpret_cast<float*>(p.lse.data)[place] = softmax.peak + log(softmax.sum);
  }

  // `sums` is an octet of the values, weighted by exp(score - peak).
  FUSEDOPS_DEVICE void finish(int64_t place, int64_t split, int64_t feature, const Softmax& softmax,
                              const Octet& sums) const {
    if (feature >= p.cache.head_dim) return;
    if (splits == 1) return store_result(place, feature, softmax, sums);
    const int64_t part = place * splits + split;
    if (feature == 0) partial_softmax[part] = softmax;
    if (softmax.sum != 0) partial_sums[part * head_octets() + feature / kOctet] = sums;
  }
};

// Merges the softmax and sums of `count` lanes that lie `stride` apart.
FUSEDOPS_DEVICE void merge_lanes(Softmax& softmax, Octet& sums, int count, int stride) {
  const float factor = softmax.raise_to(max_lanes(softmax.peak, count, stride));
  softmax.sum = sum_lanes(softmax.sum, count, stride);
  sums = octet_of([&](int i) { return sum_lanes(sums.at[i] * factor, count, stride); });
}

// A team of lanes shares the splits of each octet, so that few loads wait for one another.
struct MergeSplits {
  static constexpr int kThreads = 128;

  AttentionPlan plan;
  int64_t places;
  int team;

  FUSEDOPS_DEVICE void run(int64_t block) const {
    int64_t place = grid_thread(block, kThreads);
    const int64_t member = take(place, team), octet = take(place, plan.head_octets());
    Softmax softmax;
    Octet sums = {};
    for (int64_t split = member; place < places && split < plan.splits; split += team) {
      const int64_t part = place * plan.splits + split;
      const Softmax other = plan.partial_softmax[part];
      const Octet other_sums = plan.partial_sums[part * plan.head_octets() + octet];
      if (other.sum == 0) continue;  // An empty split wrote no sums.
      const float shrink = softmax.raise_to(other.peak), weight = exp(other.peak - softmax.origin());
      softmax.sum += other.sum * weight;
      sums = sums * shrink + other_sums * weight;
    }
    merge_lanes(softmax, sums, team, 1);
    if (place < places && member == 0) plan.store_result(place, octet * kOctet, softmax, sums);
  }
};

// An attention kernel has an AttentionPlan, and gives the kQueries and kFeatures of a warp's result.
template <typename Kernel>
void launch_attention(AttentionPlan plan, const Queue& queue) {
  constexpr int kResidentWarps = 8, kMaxSplits = 128;
  const AttentionParams& p = plan.p;
  plan.group = p.heads / p.cache.kv_heads;
  plan.query_tiles =
      p.q_starts ? p.tokens * plan.group / Kernel::kQueries + p.batch + 1 : ceil_div(plan.group, Kernel::kQueries);
  plan.feature_tiles = ceil_div(p.cache.head_dim, Kernel::kFeatures);
  const int64_t tasks = (p.q_starts ? 1 : p.batch) * p.cache.kv_heads * plan.query_tiles * plan.feature_tiles;
  plan.splits =
      clamped(smaller(kResidentWarps * multiprocessors(queue) / tasks, p.most_keys() / (2 * kKeyBlock)), 1, kMaxSplits);
  const int64_t places = p.tokens * p.heads, octets = places * plan.head_octets();
  if (plan.splits > 1) {
    plan.partial_softmax = reinterpret_cast<Softmax*>(queue.workspace(places * plan.splits * sizeof(Softmax)));
    plan.partial_sums = reinterpret_cast<Octet*>(queue.workspace(octets * plan.splits * sizeof(Octet)));
  }
  launch_threads(queue, Kernel{plan}, tasks * plan.splits * kLanes);
  const int team = smaller(std::bit_ceil<uint32_t>(plan.splits), kLanes);
  if (plan.splits > 1) launch_threads(queue, MergeSplits{plan, places, team}, octets * team);
}

}  // namespace fusedops::gpu
