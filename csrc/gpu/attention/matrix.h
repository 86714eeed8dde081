// Attention on matrix instructions: a warp has 16 queries, which is a whole head group in most models, and takes
// 32 keys at a time. K and V are loaded straight into registers, 8 KiB at a time, without passing through shared
// memory.
#pragma once

#include "gpu/attention/task.h"

namespace fusedops::gpu {

template <typename T, bool Float8Cache>
struct MatrixAttention {
  static constexpr int kThreads = 128, kQueries = kTileSize;
  // A warp sums eight features for each row of a fragment. A wider head takes two warps, each of which computes all the
  // scores and half of the output.
  static constexpr int kFeatures = kOctet * kTileSize, kPieces = kFeatures / kFragmentDepth;

  using Stored = std::conditional_t<Float8Cache, HalfWord, Word>;

  // This is in shared memory only to spare registers. Each lane reads back what it wrote, so it needs no barrier.
  struct Shared {
    Word queries[kThreads / kLanes][kMaxHeadDim / kFragmentDepth][kFragmentRows][kLanes];
  };

  AttentionPlan plan;

  // A lane holds the scores of the same eight keys whose values it loads, so the second product needs no shuffle.
  static FUSEDOPS_DEVICE int key_of(int e) { return e / 4 * kTileSize + tile_column(e % 4); }

  FUSEDOPS_DEVICE Stored load_octet(const View& cache, int64_t offset, int feature) const {
    const bool present = offset >= 0 && feature < static_cast<int>(plan.p.cache.head_dim);
    return *reinterpret_cast<const Stored*>(
        or_zeros(cache.data + offset + feature * (sizeof(Stored) / kOctet), present));
  }

  static FUSEDOPS_DEVICE Word widened(const Stored& stored) {
    if constexpr (Float8Cache) {
      return widen_float8<T, true>(stored.at[0], stored.at[1]);
    } else {
      return stored;
    }
  }

  FUSEDOPS_DEVICE void run(int64_t block) const {
    const KvCache& cache = plan.p.cache;
    const AttentionTask task = plan.task(grid_thread(block, kThreads) / kLanes, kQueries, kFeatures);
    if (task.queries == 0) return;
    stage_queries(task);
    int seen[kFragmentRows][2];  // The keys that each query sees, counted from the task's first.
    FUSEDOPS_UNROLL
    for (int i = 0; i < kFragmentRows; ++i) {
      const KeyRange range = plan.keys_of(task, task.first_query + fragment_row(i));
      seen[i][0] = range.begin - task.keys.begin;
      seen[i][1] = range.end - task.keys.begin;
    }

    const float scale = plan.p.scale * cache.k_scale.scalar_or(1);
    Softmax softmax[kFragmentRows];  // A lane's sum covers only its own keys until the end.
    Tile sums[kOctet] = {};          // Column c of tile f is feature 8 * c + f.
    KeyPlace place = plan.locate(task, task.keys.begin + lane_index() % kKeyBlock);
    FUSEDOPS_NO_UNROLL
    for (int first = 0; first < task.keys.end - task.keys.begin; first += kKeyBlock) {
      Tile scores[2] = {};
      score(place.k, scores);
      Stored values[kFragmentRows][kOctet];
      uint32_t present = 0;
      FUSEDOPS_UNROLL
      for (int e = 0; e < kOctet; ++e) {
        const int64_t offset = shuffle(place.v, key_of(e));
        present |= (offset >= 0) << e;
        FUSEDOPS_UNROLL
        for (int i = 0; i < kFragmentRows; ++i) {
          values[i][e] = load_octet(cache.v, offset, task.first_feature + kOctet * fragment_row(i));
        }
      }
      place = plan.locate(task, task.keys.begin + first + kKeyBlock + lane_index() % kKeyBlock);

      Fragment probabilities;
      FUSEDOPS_UNROLL
      for (int i = 0; i < kFragmentRows; ++i) {
        const Octet visible = octet_of([&](int e) {
          const int key = first + key_of(e);
          return present >> e & 1 && key >= seen[i][0] && key < seen[i][1] ? scores[e / 4].at[i][e % 4] * scale
                                                                           : -kInfinity;
        });
        probabilities.rows[i] = round_to_word<T>(update_softmax(visible, softmax[i], sums, i));
      }
      add_values(probabilities, values, sums);
    }

    FUSEDOPS_UNROLL
    for (int i = 0; i < kFragmentRows; ++i) {
      softmax[i].sum = sum_lanes(softmax[i].sum, 4, kSliceStride);
      if (fragment_row(i) >= task.queries) continue;
      const int64_t result = plan.place_of(task, task.first_query + fragment_row(i));
      FUSEDOPS_UNROLL
      for (int j = 0; j < 4; ++j) {
        const Octet octet = octet_of([&](int f) { return sums[f].at[i][j]; });
        plan.finish(result, task.split, task.first_feature + kOctet * tile_column(j), softmax[i], octet);
      }
    }
  }

  FUSEDOPS_DEVICE void stage_queries(const AttentionTask& task) const {
    auto& staged = shared_memory<Shared>().queries[warp_index()];
    FUSEDOPS_UNROLL
    for (int i = 0; i < kFragmentRows; ++i) {
      const int64_t query = task.first_query + fragment_row(i);
      const std::byte* const head = plan.query_at(plan.place_of(task, query)).data;
      for (int piece = 0; piece < plan.feature_tiles * kPieces; ++piece) {
        const int feature = piece * kFragmentDepth + kOctet * fragment_slice();
        const int64_t count = fragment_row(i) < task.queries ? plan.p.cache.head_dim - feature : 0;
        staged[piece][i][lane_index()] = fetch_as<uint16_t>(head + 2 * feature, count).word();
      }
    }
  }

  // Each lane has found the cache offset of one of the 32 keys, and gives it as `offset`.
  FUSEDOPS_DEVICE void score(int64_t offset, Tile (&scores)[2]) const {
    constexpr int kRows = 2 * kFragmentRows;
    int64_t offsets[kRows];
    FUSEDOPS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      offsets[r] = shuffle(offset, r / kFragmentRows * kTileSize + fragment_row(r % kFragmentRows));
    }
    FUSEDOPS_NO_UNROLL
    for (int first = 0; first < plan.feature_tiles * kPieces; first += kPieces) {
      Stored keys[kPieces][kRows];
      FUSEDOPS_UNROLL
      for (int i = 0; i < kPieces * kRows; ++i) {
        const int piece = i % kPieces, r = i / kPieces;
        keys[piece][r] =
            load_octet(plan.p.cache.k, offsets[r], (first + piece) * kFragmentDepth + kOctet * fragment_slice());
      }
      pin_loads();
      FUSEDOPS_UNROLL
      for (int i = 0; i < kPieces * 2; ++i) {
        const int piece = i / 2, half = i % 2;
        Fragment fragment;
        FUSEDOPS_UNROLL
        for (int r = 0; r < kFragmentRows; ++r) fragment.rows[r] = widened(keys[piece][half * kFragmentRows + r]);
        multiply_add<T>(scores[half], own_fragment(shared_memory<Shared>().queries[warp_index()][first + piece]),
                        fragment);
      }
    }
  }

  // Updates the running softmax of this lane's query `i` with its new scores, and returns their unnormalised
  // probabilities.
  static FUSEDOPS_DEVICE Octet update_softmax(const Octet& scores, Softmax& softmax, Tile (&sums)[kOctet], int i) {
    float peak = -kInfinity;
    FUSEDOPS_UNROLL
    for (int e = 0; e < kOctet; ++e) peak = larger(peak, scores.at[e]);
    const float shrink = softmax.raise_to(max_lanes(peak, 4, kSliceStride));
    FUSEDOPS_UNROLL
    for (int e = 0; e < 4 * kOctet; ++e) sums[e / 4].at[i][e % 4] *= shrink;
    return octet_of([&](int e) {
      const float weight = exp(scores.at[e] - softmax.origin());
      softmax.sum += weight;
      return weight;
    });
  }

  static FUSEDOPS_DEVICE void add_values(const Fragment& probabilities, const Stored (&values)[kFragmentRows][kOctet],
                                         Tile (&sums)[kOctet]) {
    Word words[kFragmentRows][kOctet];
    FUSEDOPS_UNROLL
    for (int e = 0; e < kFragmentRows * kOctet; ++e) {
      words[e / kOctet][e % kOctet] = widened(values[e / kOctet][e % kOctet]);
    }
    FUSEDOPS_UNROLL
    for (int f = 0; f < kOctet; ++f) {
      Fragment features;
      FUSEDOPS_UNROLL
      for (int i = 0; i < kFragmentRows; ++i) features.rows[i] = column_of(words[i], f);
      multiply_add<T>(sums[f], probabilities, features);
    }
  }
};

}  // namespace fusedops::gpu
