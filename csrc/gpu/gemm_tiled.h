// The GEMM for many rows. Each warp has one or two panels of its own and all the block's rows, so only x is
// shared. It is double-buffered in shared memory, and the next stage's x and weights load while this one's multiply.
#pragma once

#include "gpu/gemm_step.h"

namespace fusedops::gpu {

template <typename Step, int Tiles>
struct TiledGemm {
  static constexpr int kPanels = Step::kMaxPanels;
  static constexpr int kWarps = 8 / kPanels, kThreads = kWarps * kLanes, kLeastThreads = kThreads;
  static constexpr int kStageSteps = Step::kQuantised || Tiles > 4 ? 1 : 2, kPieces = kStageSteps * Step::kPieces;
  static constexpr int kHeight = Tiles * kTileSize, kWidth = kWarps * kPanels * kPanelWidth;
  static constexpr int kDepth = kStageSteps * Step::kDepth;  // The plan's steps are this kernel's stages.
  // The epilogue takes as many row tiles at a time as fit in shared memory.
  static constexpr int kFinishTiles = 4;
  static constexpr int kCopies = Tiles * kPieces / kWarps * kFragmentRows;

  // Fragments are stored in the order of the lanes that hold them, which avoids bank conflicts.
  using Stage = Word[Tiles][kPieces][kFragmentRows][kLanes];
  union Shared {
    Stage stages[2];
    float sums[1][kFinishTiles * kTileSize][kWidth + kSumsPadding];
  };

  GemmPlan plan;

  FUSEDOPS_DEVICE void run(int64_t index) const {
    const GemmParams& p = plan.p;
    const GemmBlock block = plan.block(index, kHeight, kWidth);
    if (block.rows.count == 0) return;
    auto& shared = shared_memory<Shared>();
    const int column = warp_index() * kPanels * kPanelWidth;
    typename Step::Panel panels[kPanels];
    FUSEDOPS_UNROLL
    for (int i = 0; i < kPanels; ++i) panels[i].open(p, block, block.column + column + i * kPanelWidth);

    StagedWord copies[kCopies];
    typename Step::Loaded upcoming[kStageSteps][kPanels], current[kStageSteps][kPanels];
    const auto start = [&](int stage) {
      for_each_copy(shared.stages[stage & 1], [&](int copy, Word* target, int row, int piece) {
        const int octet = Step::octet(stage * kStageSteps + piece / Step::kPieces, piece % Step::kPieces);
        // Rows past the last are filled with zeros without a load. If they all loaded one dummy address, they would
        // queue at its line in L2.
        const bool present = row < block.rows.count && octet < Step::octets(p);
        const std::byte* source = p.x.at(block.rows.first + row).data + octet * sizeof(Word);
        copies[copy].start(target, source, present);
      });
      FUSEDOPS_UNROLL
      for (int i = 0; i < kStageSteps * kPanels; ++i) {
        upcoming[i / kPanels][i % kPanels] =
            panels[i % kPanels].template load<false>(p, stage * kStageSteps + i / kPanels, true);
      }
    };

    Tile sums[kPanels][Tiles] = {};
    if (block.first_step < block.end_step) start(block.first_step);
    FUSEDOPS_NO_UNROLL
    for (int stage = block.first_step; stage < block.end_step; ++stage) {
      Stage& x = shared.stages[stage & 1];
      for_each_copy(x, [&](int copy, Word* target, int, int) { copies[copy].finish(target); });
      sync_block();  // This stage is whole, and no warp still reads the one before.
      FUSEDOPS_UNROLL
      for (int i = 0; i < kStageSteps * kPanels; ++i) {
        current[i / kPanels][i % kPanels] = upcoming[i / kPanels][i % kPanels];
      }
      if (stage + 1 < block.end_step) start(stage + 1);
      pin_loads();
      FUSEDOPS_UNROLL
      for (int s = 0; s < kStageSteps; ++s) {
        const auto inputs_of = [&](int tile, int piece) { return own_fragment(x[tile][s * Step::kPieces + piece]); };
        Step::multiply(p, block, stage * kStageSteps + s, current[s], inputs_of, sums);
      }
    }

    FUSEDOPS_UNROLL
    for (int first = 0; first < Tiles; first += kFinishTiles) {
      sync_block();
      FUSEDOPS_UNROLL
      for (int i = 0; i < kFinishTiles * kPanels; ++i) {
        const int tile = i / kPanels, panel = i % kPanels;
        store_transposed(shared.sums[0], tile * kTileSize, column + panel * kPanelWidth, sums[panel][first + tile]);
      }
      sync_block();
      plan.finish<kWidth>(block, shared.sums, 1, first * kTileSize);
    }
  }

  // Calls visit(copy, target, row, piece) on the words of a stage that this lane fills.
  template <typename Visit>
  static FUSEDOPS_DEVICE void for_each_copy(Stage& stage, Visit visit) {
    FUSEDOPS_UNROLL
    for (int copy = 0; copy < kCopies; ++copy) {
      const int fragment = (warp_index() * kCopies + copy) / kFragmentRows, i = copy % kFragmentRows;
      const int tile = fragment / kPieces, piece = fragment % kPieces;
      visit(copy, &stage[tile][piece][i][lane_index()], tile * kTileSize + fragment_row(i), piece);
    }
  }
};

}  // namespace fusedops::gpu
