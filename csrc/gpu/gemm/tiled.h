// The GEMM for more than 16 rows. Each warp has one or two panels of its own and all the block's rows, so it widens a
// weight once, in registers, for up to 128 rows. Only x passes through shared memory.
//
// Weights are loaded one round of steps ahead. x is double-buffered in stages, of which a round has one, or two if one
// would not fit in shared memory.
#pragma once

#include "gpu/gemm/step.h"

namespace fusedops::gpu {

template <typename Step, int Tiles>
struct TiledGemm {
  // With one panel, reading x from shared memory takes a little longer than multiplying it. But the sums of two panels
  // by eight tiles take half of a thread's registers, and a quantised weight needs more than the rest.
  static constexpr int kPanels = Step::kHeavy || (Step::kQuantized && Tiles > 4) ? 1 : 2;
  static constexpr int kWarps = 8 / kPanels, kThreads = kWarps * kLanes, kLeastThreads = kThreads;
  static constexpr int kHeight = Tiles * kTileSize, kWidth = kWarps * kPanels * kPanelWidth;
  // With few rows a step is soon multiplied, so two must be on their way to hide memory's latency.
  static constexpr int kRoundSteps = Tiles <= 4 && Tiles * Step::kPieces <= (Step::kHeavy ? 4 : 8) ? 2 : 1;
  static constexpr int kDepth = kRoundSteps * Step::kDepth;  // The plan's steps are this kernel's rounds.
  // A stage has up to 16 fragments, which take 16 KiB.
  static constexpr int kStagePieces = smaller(kRoundSteps * Step::kPieces, 16 / Tiles);
  static constexpr int kStages = kRoundSteps * Step::kPieces / kStagePieces, kStageRuns = Step::kRuns / kStages;
  static constexpr int kCopies = Tiles * kStagePieces / kWarps * kFragmentRows;
  // The epilogue takes as many row tiles at a time as fit in shared memory.
  static constexpr int kFinishTiles = smaller(Tiles, 4);

  // Fragments are stored in the order of the lanes that hold them, which avoids bank conflicts.
  using Stage = Word[Tiles][kStagePieces][kFragmentRows][kLanes];
  union Shared {
    Stage stages[2];
    float sums[1][kFinishTiles * kTileSize][kWidth + kSumsPadding];
  };

  GemmPlan plan;

  FUSEDOPS_DEVICE void run(int64_t index) const {
    const GemmParams& p = plan.p;
    const GemmBlock block = plan.block(index, kWidth);
    if (block.rows.count == 0) return;
    auto& shared = shared_memory<Shared>();
    const int column = warp_index() * kPanels * kPanelWidth;
    typename Step::Panel panels[kPanels];
    FUSEDOPS_UNROLL
    for (int i = 0; i < kPanels; ++i) panels[i].open(p, block, block.column + column + i * kPanelWidth);

    StagedWord copies[kCopies];
    const std::byte* const first_row = p.x.at(block.rows.first).data;
    const auto start_inputs = [&](int stage) {
      for_each_copy(shared.stages[stage & 1], [&](int copy, Word* target, int row, int piece) {
        const uint32_t along_k = stage * kStagePieces + piece;
        const int octet = Step::octet(along_k / Step::kPieces, along_k % Step::kPieces);
        // Rows past the last are filled with zeros without a load. If they all loaded one dummy address, they would
        // queue at its line in L2.
        const bool present = row < block.rows.count && octet < Step::octets(p);
        copies[copy].start(target, first_row + row * p.x.byte_strides[0] + octet * sizeof(Word), present);
      });
    };
    typename Step::Loaded upcoming[kRoundSteps][kPanels], current[kRoundSteps][kPanels];
    const auto start_weights = [&](int round) {
      FUSEDOPS_UNROLL
      for (int i = 0; i < kRoundSteps * kPanels; ++i) {
        const int step = round * kRoundSteps + i / kPanels;
        upcoming[i / kPanels][i % kPanels] = panels[i % kPanels].template load<false>(p, step, Step::exists(p, step));
      }
    };

    Tile sums[kPanels][Tiles] = {};
    if (block.first_step < block.end_step) start_inputs(block.first_step * kStages), start_weights(block.first_step);
    FUSEDOPS_NO_UNROLL
    for (int round = block.first_step; round < block.end_step; ++round) {
      FUSEDOPS_UNROLL
      for (int part = 0; part < kStages; ++part) {
        const int stage = round * kStages + part;
        Stage& x = shared.stages[stage & 1];
        for_each_copy(x, [&](int copy, Word* target, int, int) { copies[copy].finish(target); });
        sync_block();  // This stage is whole, and no warp still reads the one before.
        FUSEDOPS_UNROLL
        for (int i = 0; i < kRoundSteps * kPanels * (part == 0); ++i) {
          current[i / kPanels][i % kPanels] = upcoming[i / kPanels][i % kPanels];
        }
        if (stage + 1 < block.end_step * kStages) start_inputs(stage + 1);
        if (part == kStages - 1 && round + 1 < block.end_step) start_weights(round + 1);
        pin_loads();
        FUSEDOPS_UNROLL
        for (int s = 0; s < kRoundSteps; ++s) {
          const auto inputs_of = [&](int tile, int piece) {
            return own_fragment(x[tile][(s * Step::kPieces + piece) % kStagePieces]);
          };
          Step::template multiply<kStageRuns>(p, block, round * kRoundSteps + s, part * kStageRuns, current[s],
                                              inputs_of, sums);
        }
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
    for (uint32_t copy = 0; copy < kCopies; ++copy) {
      const uint32_t fragment = warp_index() * (kCopies / kFragmentRows) + copy / kFragmentRows,
                     i = copy % kFragmentRows;
      const int tile = fragment / kStagePieces, piece = fragment % kStagePieces;
      visit(copy, &stage[tile][piece][i][lane_index()], tile * kTileSize + fragment_row(i), piece);
    }
  }
};

}  // namespace fusedops::gpu
