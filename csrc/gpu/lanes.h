// Sums and other exchanges between the lanes of a warp, of 32 or 64. All its lanes must call them together.
#pragma once

#include "gpu/launch.h"

namespace fusedops::gpu {

FUSEDOPS_DEVICE int lane_index() { return thread_index() & (kLanes - 1); }
FUSEDOPS_DEVICE int warp_index() { return thread_index() / kLanes; }

template <typename T>
FUSEDOPS_DEVICE T shuffle(T value, int lane) {
  if constexpr (sizeof(T) == 4) {
    return bit_cast<T>(shuffle_bits(bit_cast<uint32_t>(value), lane));
  } else {
    const auto halves = bit_cast<HalfWord>(value);
    return bit_cast<T>(HalfWord{{shuffle_bits(halves.at[0], lane), shuffle_bits(halves.at[1], lane)}});
  }
}

// Combines `count` lanes that lie `stride` apart, both powers of two. Each of them gets the same result.
template <typename T, typename Combine>
FUSEDOPS_DEVICE T reduce_lanes(T value, int count, int stride, Combine combine) {
  for (int distance = stride; distance < count * stride; distance *= 2) {
    value = combine(value, shuffle(value, lane_index() ^ distance));
  }
  return value;
}

template <typename T>
FUSEDOPS_DEVICE T sum_lanes(T value, int count = kLanes, int stride = 1) {
  return reduce_lanes(value, count, stride, [](T a, T b) { return a + b; });
}

template <typename T>
FUSEDOPS_DEVICE T max_lanes(T value, int count = kLanes, int stride = 1) {
  return reduce_lanes(value, count, stride, [](T a, T b) { return larger(a, b); });
}

template <typename T>
FUSEDOPS_DEVICE T sum_earlier_lanes(T value) {
  T sum = value;
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const T earlier = shuffle(sum, larger(lane_index() - distance, 0));
    if (lane_index() >= distance) sum += earlier;
  }
  return sum - value;
}

// This lane's part of a fragment that lies in shared memory.
FUSEDOPS_DEVICE Fragment own_fragment(const Word (&words)[kFragmentRows][kLanes]) {
  Fragment fragment;
  FUSEDOPS_UNROLL
  for (int i = 0; i < kFragmentRows; ++i) fragment.rows[i] = words[i][lane_index()];
  return fragment;
}

// Sums and maxima of integers over a block, in its shared memory. All its threads must call these together.
template <typename T, int Threads>
struct BlockSums {
  struct Scan {
    T earlier, total;  // Over the threads before this one, and over all.
  };

  T of_warps[Threads / kLanes];

  FUSEDOPS_DEVICE Scan scan(T value) {
    Scan sums = {sum_earlier_lanes(value), 0};
    share(sums.earlier + value);
    for (int warp = 0; warp < Threads / kLanes; ++warp) {
      if (warp < warp_index()) sums.earlier += of_warps[warp];
      sums.total += of_warps[warp];
    }
    return sums;
  }

  FUSEDOPS_DEVICE T max(T value) {
    share(max_lanes(value));
    for (const T of_warp : of_warps) value = larger(value, of_warp);
    return value;
  }

 private:
  FUSEDOPS_DEVICE void share(T last_lanes_value) {
    sync_block();  // An earlier call may still be reading.
    if (lane_index() == kLanes - 1) of_warps[warp_index()] = last_lanes_value;
    sync_block();
  }
};

// The threads that share a row: a warp if it is short, and otherwise the block.
struct RowTeam {
  struct Shared {
    float warp_sums[kBlockThreads / kLanes];
  };

  int threads;

  explicit RowTeam(int64_t width) : threads(width <= 1024 ? kLanes : kBlockThreads) {}

  FUSEDOPS_DEVICE int64_t row(int64_t block) const {
    return block * (kBlockThreads / threads) + thread_index() / threads;
  }
  FUSEDOPS_DEVICE int member() const { return thread_index() % threads; }

  // A kernel may call this only once, since no barrier protects the shared memory afterwards.
  FUSEDOPS_DEVICE float sum(float value) const {
    value = sum_lanes(value);
    if (threads == kLanes) return value;
    auto& sums = shared_memory<Shared>().warp_sums;
    if (lane_index() == 0) sums[warp_index()] = value;
    sync_block();
    value = 0;
    for (const float warp_sum : sums) value += warp_sum;
    return value;
  }
};

}  // namespace fusedops::gpu
