// The GEMM for up to 16 rows, where memory sets the pace. A block has only two panels, so that there are many
// blocks, and its warps take turns along K. Nothing passes through shared memory but their final sums.
#pragma once

#include "gpu/gemm/step.h"

namespace fusedops::gpu {

template <typename Step>
struct StreamingGemm {
  // Large blocks finish a small matrix soonest. Several small blocks fit on one SM, so one can load while another
  // writes its results.
  static constexpr int kThreads = 8 * kLanes, kLeastThreads = 4 * kLanes;
  // A block's panels share each load of x, which comes from L2.
  static constexpr int kPanels = 2;
  static constexpr int kHeight = kTileSize, kWidth = kPanels * kPanelWidth, kDepth = Step::kDepth;
  static constexpr int kInFlight = Step::kStepsInFlight;

  struct Shared {
    float sums[kThreads / kLanes][kHeight][kWidth + kSumsPadding];
  };

  GemmPlan plan;

  FUSEDOPS_DEVICE void run(int64_t index) const {
    const GemmParams& p = plan.p;
    const GemmBlock block = plan.block(index, kWidth);
    if (block.rows.count == 0) return;
    typename Step::Panel panels[kPanels];
    FUSEDOPS_UNROLL
    for (int i = 0; i < kPanels; ++i) panels[i].open(p, block, block.column + i * kPanelWidth);

    // Indices past the last one repeat it, so that no load is out of bounds.
    const std::byte* rows[kFragmentRows];
    FUSEDOPS_UNROLL
    for (int i = 0; i < kFragmentRows; ++i) {
      rows[i] = p.x.at(block.rows.first + smaller(block.rows.count - 1, fragment_row(i))).data;
    }
    const int octets = smaller(Step::octets(p), block.end_step * (kDepth / kOctet));
    const auto load_inputs = [&](int octet) {
      Fragment inputs;
      FUSEDOPS_UNROLL
      for (int i = 0; i < kFragmentRows; ++i) {
        inputs.rows[i] = *reinterpret_cast<const Word*>(or_zeros(rows[i] + octet * sizeof(Word), octet < octets));
      }
      return inputs;
    };

    const int warps = plan.threads / kLanes;
    Tile sums[kPanels][1] = {};
    FUSEDOPS_NO_UNROLL
    for (int first = block.first_step + warp_index(); first < block.end_step; first += kInFlight * warps) {
      typename Step::Loaded weights[kInFlight][kPanels];
      FUSEDOPS_UNROLL
      for (int i = 0; i < kInFlight * kPanels; ++i) {
        const int step = first + i / kPanels * warps;
        weights[i / kPanels][i % kPanels] = panels[i % kPanels].template load<true>(p, step, step < block.end_step);
      }
      pin_loads();
      FUSEDOPS_UNROLL
      for (int s = 0; s < kInFlight; ++s) {
        const int step = first + s * warps;
        Step::template multiply<Step::kRuns>(
            p, block, step, 0, weights[s], [&](int, int piece) { return load_inputs(Step::octet(step, piece)); }, sums);
      }
    }

    auto& shared = shared_memory<Shared>();
    FUSEDOPS_UNROLL
    for (int i = 0; i < kPanels; ++i) store_transposed(shared.sums[warp_index()], 0, i * kPanelWidth, sums[i][0]);
    sync_block();
    plan.finish<kWidth>(block, shared.sums, warps);
  }
};

}  // namespace fusedops::gpu
