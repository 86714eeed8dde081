// The GEMM for up to 16 rows, where memory sets the pace. A block has only two panels, so that there are many
// blocks, and its warps take turns along K. Nothing passes through shared memory but their final sums.
#pragma once

#include "gpu/gemm_step.h"

namespace fusedops::gpu {

template <typename Step>
struct StreamingGemm {
  static constexpr int kThreads = kBlockThreads, kWarps = kThreads / kLanes;
  static constexpr int kPanels = 2;  // They share each load of x, which comes from the cache.
  static constexpr int kHeight = kTileSize, kWidth = kPanels * kPanelWidth, kDepth = Step::kDepth;
  // Steps loaded before any is used: 4 to 8 KiB a warp. A multiprocessor needs some 20 KiB to cover memory's latency.
  static constexpr int kInFlight = Step::kQuantised ? 2 : 4;

  struct Shared {
    float sums[kWarps][kHeight][kWidth + kSumsPadding];
  };

  GemmPlan plan;

  FUSEDOPS_DEVICE void run(int64_t index) const {
    const GemmParams& p = plan.p;
    const GemmBlock block = plan.block(index, kHeight, kWidth);
    if (block.rows.count == 0) return;
    typename Step::Panel panels[kPanels];
    FUSEDOPS_UNROLL
    for (int i = 0; i < kPanels; ++i) panels[i].open(p, block, block.column + i * kPanelWidth);

    Tile sums[kPanels][1] = {};
    FUSEDOPS_NO_UNROLL
    for (int first = block.first_step + warp_index(); first < block.end_step; first += kInFlight * kWarps) {
      typename Step::Loaded weights[kInFlight][kPanels];
      Fragment inputs[kInFlight][Step::kPieces];
      FUSEDOPS_UNROLL
      for (int s = 0; s < kInFlight; ++s) {
        const int step = first + s * kWarps;
        FUSEDOPS_UNROLL
        for (int i = 0; i < kPanels; ++i) weights[s][i] = panels[i].template load<true>(p, step, step < block.end_step);
        FUSEDOPS_UNROLL
        for (int piece = 0; piece < Step::kPieces; ++piece) inputs[s][piece] = load_inputs(block, step, piece);
      }
      FUSEDOPS_UNROLL
      for (int s = 0; s < kInFlight; ++s) {
        Step::multiply(
            p, block, first + s * kWarps, panels, weights[s], [&](int, int piece) { return inputs[s][piece]; }, sums);
      }
    }

    auto& shared = shared_memory<Shared>();
    FUSEDOPS_UNROLL
    for (int i = 0; i < kPanels; ++i) store_transposed(shared.sums[warp_index()], 0, i * kPanelWidth, sums[i][0]);
    sync_block();
    plan.finish<kWidth>(block, shared.sums, kThreads);
  }

  FUSEDOPS_DEVICE Fragment load_inputs(const GemmBlock& block, int step, int piece) const {
    const int64_t k = Step::input(step, piece);
    Fragment inputs = {};
    FUSEDOPS_UNROLL
    for (int i = 0; i < kFragmentRows; ++i) {
      if (step < block.end_step && k < plan.p.k && fragment_row(i) < block.rows.count) {
        inputs.rows[i] = *reinterpret_cast<const Word*>(plan.p.x.at(block.rows.first + fragment_row(i)).data + 2 * k);
      }
    }
    return inputs;
  }
};

}  // namespace fusedops::gpu
