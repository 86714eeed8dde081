// The weight gradient of a grouped GEMM: out[g] = grad[rows]^T * x[rows]. A block owns its outputs for the whole
// of a group, so the order of the sum is fixed.
#pragma once

#include "gpu/gemm/block.h"

namespace fusedops::gpu {

// A block's corner of out[group], and the rows that it sums over.
struct WgradBlock {
  int64_t group, output, input, begin, end;

  // The whole warp must call this.
  FUSEDOPS_DEVICE WgradBlock(const WgradParams& p, int64_t index, int outputs, int inputs) {
    input = take(index, ceil_div(p.k, inputs)) * inputs;
    output = take(index, ceil_div(p.n, outputs)) * outputs;
    group = index;
    int64_t earlier = 0;
    for (int64_t i = lane_index(); i < group; i += kLanes) earlier += group_size(p.sizes, i, p.m);
    begin = smaller(sum_lanes(earlier), p.m);
    end = begin + group_size(p.sizes, group, p.m - begin);
  }
};

// The sum runs across rows in memory, so lanes transpose what they load: an octet from each of eight rows makes
// eight fragments, and row r of fragment f is feature 8 * r + f. Each warp does so for one operand and one step.
template <typename T>
struct MatrixWgrad {
  static constexpr int kWarps = 4, kThreads = kWarps * kLanes, kSteps = kWarps / 2;
  static constexpr int kOutputs = kOctet * kTileSize, kInputs = kOutputs;
  static constexpr int kOwn = kOctet / kWarps;  // Fragments of grad that a warp multiplies by all of x's.

  struct Shared {
    Word fragments[2][kSteps][kOctet][kFragmentRows][kLanes];  // Of grad, then of x.
  };

  WgradParams p;

  FUSEDOPS_DEVICE void run(int64_t index) const {
    const WgradBlock block(p, index, kOutputs, kInputs);
    auto& [grad, x] = shared_memory<Shared>().fragments;
    Tile sums[kOwn][kOctet] = {};
    FUSEDOPS_NO_UNROLL
    for (int64_t first = block.begin; first < block.end; first += kSteps * kFragmentDepth) {
      stage(block, first);
      sync_block();
      FUSEDOPS_UNROLL
      for (int i = 0; i < kSteps * kOwn * kOctet; ++i) {
        const int step = i / (kOwn * kOctet), f = i / kOwn % kOctet, own = i % kOwn;
        multiply_add<T>(sums[own][f], own_fragment(grad[step][warp_index() * kOwn + own]), own_fragment(x[step][f]));
      }
      sync_block();
    }

    FUSEDOPS_UNROLL
    for (int e = 0; e < kOwn * kFragmentRows * 4; ++e) {
      const int own = e / (kFragmentRows * 4), i = e / 4 % kFragmentRows, j = e % 4;
      const int64_t output = block.output + kOctet * fragment_row(i) + warp_index() * kOwn + own;
      const int64_t input = block.input + kOctet * tile_column(j);
      const Octet values = octet_of([&](int f) { return sums[own][f].at[i][j]; });
      if (output < p.n) store(p.out.at(block.group, output) + input, values, p.k - input);
    }
  }

  FUSEDOPS_DEVICE void stage(const WgradBlock& block, int64_t first) const {
    const int is_x = warp_index() / kSteps, step = warp_index() % kSteps;
    const View source = is_x ? View{p.x} : View{p.grad};
    first += step * kFragmentDepth + fragment_slice() * kOctet;
    FUSEDOPS_UNROLL
    for (int i = 0; i < kFragmentRows; ++i) {
      const int64_t column = (is_x ? block.input : block.output) + kOctet * fragment_row(i);
      Word words[kOctet];
      FUSEDOPS_UNROLL
      for (int r = 0; r < kOctet; ++r) {
        const int64_t count = first + r < block.end ? (is_x ? p.k : p.n) - column : 0;
        words[r] = fetch_as<uint16_t>(source.at(first + r).data + 2 * column, count).word();
      }
      FUSEDOPS_UNROLL
      for (int f = 0; f < kOctet; ++f) {
        shared_memory<Shared>().fragments[is_x][step][f][i][lane_index()] = column_of(words, f);
      }
    }
  }
};

// The kernel for fp32. Each thread sums an 8 x 8 tile of the gradient.
struct FmaWgrad {
  static constexpr int kSide = 8, kThreads = kSide * kSide, kOutputs = kSide * kOctet, kInputs = kOutputs;

  WgradParams p;

  FUSEDOPS_DEVICE void run(int64_t index) const {
    const WgradBlock block(p, index, kOutputs, kInputs);
    const int64_t output = block.output + thread_index() / kSide * kOctet,
                  input = block.input + thread_index() % kSide * kOctet;
    Octet sums[kOctet] = {};
    for (int64_t row = block.begin; row < block.end; ++row) {
      const auto grad = bit_cast<Octet>(fetch_as<uint32_t>(p.grad.at(row).data + 4 * output, p.n - output));
      const auto x = bit_cast<Octet>(fetch_as<uint32_t>(p.x.at(row).data + 4 * input, p.k - input));
      FUSEDOPS_UNROLL
      for (int i = 0; i < kOctet; ++i) sums[i] = sums[i] + x * grad.at[i];
    }
    FUSEDOPS_UNROLL
    for (int i = 0; i < kOctet; ++i) {
      if (output + i < p.n) store(p.out.at(block.group, output + i) + input, sums[i], p.k - input);
    }
  }
};

template <typename Kernel>
void launch_wgrad(const WgradParams& p, const Queue& queue) {
  launch(queue, Kernel{p}, p.groups * ceil_div(p.n, Kernel::kOutputs) * ceil_div(p.k, Kernel::kInputs));
}

inline void wgrad(const WgradParams& p, const Queue& queue) {
  switch (p.x.dtype) {
    case Dtype::kBFloat16: return launch_wgrad<MatrixWgrad<BFloat16>>(p, queue);
    case Dtype::kFloat16: return launch_wgrad<MatrixWgrad<Float16>>(p, queue);
    default: return launch_wgrad<FmaWgrad>(p, queue);
  }
}

}  // namespace fusedops::gpu
