// QK-norm, RoPE, the cache write, attention and the merge of its splits, in one launch.
//
// A block has one query head of one row, and one split of its keys. A team of lanes, with an octet of the head each,
// takes one key at a time. Earlier steps wrote the old keys, so their loads need not wait for the kernel before.
#pragma once

#include "gpu/typed_rows.h"

namespace fusedops::gpu {

constexpr int kLeanSplitKeys = 128;  // A shorter split would not repay its share of the merge.

// A softmax over some keys, with one feature of their weighted values.
struct PartialAttention {
  static constexpr float kLowest = -3e38f;  // Finite, so that having seen no key gives exp(0) and not exp(NaN).

  float peak = kLowest, sum = 0, weighted = 0;

  FUSEDOPS_DEVICE void merge(const PartialAttention& other) {
    const float raised = larger(peak, other.peak);
    const float shrink = fast_exp(peak - raised), weight = fast_exp(other.peak - raised);
    *this = {raised, sum * shrink + other.sum * weight, weighted * shrink + other.weighted * weight};
  }
};

template <typename T, typename Cache, int HeadDim>
struct LeanAttention {
  static constexpr int kThreads = 256, kBlocksPerSm = 2;
  static constexpr int kTeamLanes = HeadDim / kOctet, kTeams = kThreads / kTeamLanes;
  // The keys, and the values, that a team loads at a time. With the widest heads, 8 would spill on sm_120.
  static constexpr int kHeld = HeadDim == 256 ? 6 : 8;
  static constexpr int kPartFloats = HeadDim + 2;  // A split's weighted values, then its peak and its sum.

  struct Shared {
    struct {
      Octet weighted[kTeamLanes];
      float peak, sum;
    } teams[kTeams];
    int arrived;
  };

  TypedRows<float> q, k, v, q_weight, k_weight, cos, sin;
  TypedRows<Cache> keys, values;
  const int32_t *slots, *seq_lens, *block_table;
  uint32_t table_stride;
  int pages, page_size;
  int page_shift;  // From a position to its block. With one page a row, that is 31.
  int capacity, window;
  int heads, group, splits;
  float scale, eps;
  const float* sinks;
  uint16_t* out;
  float* parts;   // [rows, heads, splits, kPartFloats]
  int* arrivals;  // [rows, heads], and zero between launches.

  // What a team has of its keys so far. Each lane has an octet of the weighted values.
  struct Running {
    float peak = PartialAttention::kLowest, sum = 0;
    Octet weighted = {};
  };

  struct Loaded {
    Stored<Cache> keys[kHeld], values[kHeld];
  };

  static FUSEDOPS_DEVICE int team() { return thread_index() / kTeamLanes; }
  static FUSEDOPS_DEVICE int octet() { return thread_index() % kTeamLanes; }
  static FUSEDOPS_DEVICE float dot_heads(const Octet& a, const Octet& b) { return sum_lanes(dot(a, b), kTeamLanes); }

  FUSEDOPS_DEVICE void run(Grid block) const {
    let_next_kernel_start();
    const int split = block.x, head = block.y, row = block.z, kv_head = static_cast<uint32_t>(head) / group;
    // The grid is sized for the longest row that the cache allows, and a shorter row uses fewer of its splits.
    const int length = clamped(seq_lens[row], 0, capacity), begin = larger(length - window, 0);
    const uint32_t old_keys = larger(length - 1 - begin, 0);
    const int used_splits = clamped<int>((old_keys + 1) / kLeanSplitKeys, 1, splits);
    if (split >= used_splits) return;
    const int share = (old_keys + used_splits - 1) / used_splits;
    const int end = smaller(begin + (split + 1) * share, length - 1);
    int first = begin + split * share;
    Loaded loaded = load(row, kv_head, first, end);
    if (q_weight.data) prefetch(&q_weight.at(octet()));
    if (k_weight.data) prefetch(&k_weight.at(octet()));
    wait_for_previous_kernel();

    const Octet raw_query = q.at(octet(), row, head), raw_key = k.at(octet(), row, kv_head);
    const Stored<Cache> new_value = rounded<Cache>(v.load(octet(), row, kv_head));
    const Octet cosines = cos.at(octet() % (kTeamLanes / 2), row), sines = sin.at(octet() % (kTeamLanes / 2), row);
    // The query and the new key are rounded as they would be on their way through memory.
    const Octet query = widened<T>(rounded<T>(rotated(normalized(raw_query, q_weight), cosines, sines))) * scale;
    const Stored<Cache> new_key = rounded<Cache>(rotated(normalized(raw_key, k_weight), cosines, sines));
    const float new_score = dot_heads(query, widened<Cache>(new_key));
    Running running;
    if (split == 0 && team() == 0) {
      if (length > 0) running = {new_score, 1, widened<Cache>(new_value)};
      if (head == kv_head * group) store_new(slots[row], kv_head, new_key, new_value);
    }

    FUSEDOPS_NO_UNROLL
    while (first < end) {
      attend(query, loaded, end - first - team(), running);
      first += kHeld * kTeams;
      if (first < end) loaded = load(row, kv_head, first, end);
    }
    finish(running, row, head, split, used_splits);
  }

  FUSEDOPS_DEVICE Loaded load(int row, int kv_head, int first, int end) const {
    int page_numbers[kHeld] = {};
    FUSEDOPS_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      const int position = first + i * kTeams + team();
      if (position < end) page_numbers[i] = block_table[row * table_stride + (position >> page_shift)];
    }
    Loaded loaded = {};
    FUSEDOPS_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      const int position = first + i * kTeams + team(), page = clamped(page_numbers[i], 0, pages - 1);
      // The values have the strides of the keys.
      const Stored<Cache>* const key = &keys.at(octet(), page, kv_head, position & ((1u << page_shift) - 1));
      if (position >= end) continue;
      loaded.keys[i] = *key;
      loaded.values[i] = values.data[key - keys.data];
    }
    return loaded;
  }

  FUSEDOPS_DEVICE Octet normalized(const Octet& head, const TypedRows<float>& weight) const {
    if (!weight.data) return head;
    return head * fast_rsqrt(dot_heads(head, head) * (1.0f / HeadDim) + eps) * weight.load(octet());
  }

  // A feature's partner is in the other half of the head, and so of the team.
  static FUSEDOPS_DEVICE Octet rotated(const Octet& head, const Octet& cosines, const Octet& sines) {
    const float sign = octet() < kTeamLanes / 2 ? -1 : 1;
    return octet_of([&](int i) {
      return head.at[i] * cosines.at[i] + sign * shuffle(head.at[i], lane_index() ^ kTeamLanes / 2) * sines.at[i];
    });
  }

  FUSEDOPS_DEVICE void store_new(uint32_t slot, int kv_head, const Stored<Cache>& key,
                                 const Stored<Cache>& value) const {
    if (slot >= pages * page_size) return;  // A negative slot is among these.
    const uint32_t page = slot / page_size;
    keys.at(octet(), page, kv_head, slot - page * page_size) = key;
    values.at(octet(), page, kv_head, slot - page * page_size) = value;
  }

  // `left` counts the positions from this team's first key to the end of the split.
  static FUSEDOPS_DEVICE void attend(const Octet& query, const Loaded& loaded, int left, Running& running) {
    float scores[kHeld], peak = running.peak;
    FUSEDOPS_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      const float score = dot_heads(query, widened<Cache>(loaded.keys[i]));
      scores[i] = i * kTeams < left ? score : -kInfinity;
      peak = larger(peak, scores[i]);
    }
    const float shrink = fast_exp(running.peak - peak);
    running = {peak, running.sum * shrink, running.weighted * shrink};
    FUSEDOPS_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      const float weight = fast_exp(scores[i] - peak);
      running.sum += weight;
      running.weighted = running.weighted + widened<Cache>(loaded.values[i]) * weight;
    }
  }

  // Merges the teams, a thread to a feature. Where a row has several splits, the last block to arrive merges those too,
  // and always in the same order.
  FUSEDOPS_DEVICE void finish(const Running& running, int row, int head, int split, int used_splits) const {
    const uint32_t place = row * heads + head;
    Shared& shared = shared_memory<Shared>();
    shared.teams[team()].weighted[octet()] = running.weighted;
    if (octet() == 0) shared.teams[team()].peak = running.peak, shared.teams[team()].sum = running.sum;
    sync_block();
    const int feature = thread_index() % HeadDim;
    PartialAttention total;
    _Pragma("unroll 8") for (const auto& part : shared.teams) {
      total.merge({part.peak, part.sum, part.weighted[feature / kOctet].at[feature % kOctet]});
    }

    if (used_splits > 1) {
      float* const own_parts = parts + place * splits * kPartFloats;
      float* const part = own_parts + split * kPartFloats;
      if (thread_index() < HeadDim) part[feature] = total.weighted;
      if (thread_index() == 0) part[HeadDim] = total.peak, part[HeadDim + 1] = total.sum;
      fence_device();
      sync_block();
      if (thread_index() == 0) shared.arrived = atomic_increment(arrivals + place);
      sync_block();
      if (shared.arrived != used_splits - 1) return;
      fence_device();
      if (thread_index() == 0) arrivals[place] = 0;
      total = {};
      _Pragma("unroll 4") for (const float* other = own_parts; other < own_parts + used_splits * kPartFloats;
                               other += kPartFloats) {
        total.merge({load_from_other_block(other + HeadDim), load_from_other_block(other + HeadDim + 1),
                     load_from_other_block(other + feature)});
      }
    }
    if (sinks) total.merge({sinks[head], 1, 0});
    // The sum is 0 for a row with no keys, which gives zeros, and otherwise at least 1.
    const float result = fast_divide(total.weighted, larger(total.sum, 1));
    if (thread_index() < HeadDim) out[place * HeadDim + feature] = round_pair<T>(result, 0);
  }
};

}  // namespace fusedops::gpu
