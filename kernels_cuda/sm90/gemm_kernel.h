// A GEMM on packed panels with wgmma, for any number of rows.
//
// The weight is operand A, dequantised in registers, and a warp's 16 rows of it are one panel. x is operand B, in
// shared memory. One warp issues bulk copies into a ring of stages, each with a barrier for when it is full and one for
// when it is empty. Several warpgroups take turns on the tensor cores, which hides the dequantising with no pipelining
// inside a warp.
#pragma once

#include "kernels_cuda/sm90/operands.h"

namespace fusedops::gpu {

constexpr int kMaxStages = 16;
constexpr int kBarrierBytes = 2 * kMaxStages * sizeof(uint64_t);
constexpr int kWarpgroupWarps = 4;

struct HopperGemmArguments {
  const std::byte *weights, *scales, *staged;
  int64_t weight_bytes, weight_scale_bytes;  // From one expert's to the next.
  const RowTile<int>* row_tiles;             // Null unless it is grouped.
  float* partial_sums;                       // [splits, m, n], if K is split.
  EpilogueRows bias, residual, out;
  Gating gating;
  bool swiglu, frozen;
  int m, n, steps;
  int row_tile_count, panels, splits, stages, blocks;  // A block multiplies `panels` at a time.
  // The rest are for 4-bit weights.
  int step_groups, row_groups;  // The scales that a step has, and that a row has.
  bool fp32_scales, zero_points;
};

// With kUint4 it takes int4 too, whose zero point is always the same.
template <typename T, Weights Kind, int Height>
struct HopperGemm : HopperGemmArguments {
  // Registers are dealt to four quarters of an SM, so a 17th warp leaves each thread 96, a 13th 128 and a 9th 168. The
  // tallest tile needs more, and takes them from a whole warpgroup of copiers, of which one warp works.
  static constexpr int kCopyingWarps = Height == 256 ? kWarpgroupWarps : 1;
  static constexpr int kMaxWarpgroups = Height == 256 ? 2 : Height == 128 ? 3 : 4;
  static constexpr int kThreads = (kMaxWarpgroups * kWarpgroupWarps + kCopyingWarps) * kLanes, kBlocksPerSm = 1;

  // A stage holds a tile of x, and then a slot for each panel, with its codes and any scales.
  static constexpr int kBits = traits_of(Kind).bits, kDepth = stage_depth(kBits);
  static constexpr int kInputBytes = 2 * kDepth * Height, kPanelBytes = 2 * kDepth * kBits;
  static constexpr int kSlotBytes = kPanelBytes + (kBits == 4 ? 4 * kPanelWidth * sizeof(float) : 0);

  using Sums = float[Height / 2];

  // A tile of the result, and a part of K.
  struct Work {
    RowTile<int> rows;
    int row_tile, split, first_slot, first_step, end_step;
  };

  // A warp's place in the ring of stages.
  struct Ring {
    uint32_t start;
    int stage_bytes, stage = 0, parity = 0;

    FUSEDOPS_DEVICE uint32_t full(int which) const { return start + 8 * which; }
    FUSEDOPS_DEVICE uint32_t empty(int which) const { return start + kBarrierBytes / 2 + 8 * which; }
    FUSEDOPS_DEVICE uint32_t buffer(int which) const { return start + kBarrierBytes + which * stage_bytes; }
    FUSEDOPS_DEVICE void advance(int stages) {
      if (++stage == stages) stage = 0, parity ^= 1;
    }
  };

  constexpr int stage_bytes() const { return kInputBytes + panels * kSlotBytes; }
  constexpr int all_panels() const { return n / int{kPanelWidth}; }
  constexpr int column_tiles() const { return (all_panels() + panels - 1) / panels; }
  constexpr int items() const { return column_tiles() * splits * row_tile_count; }

  // With SwiGLU, the even slots hold the gate's panels and the odd ones up's. A warp then takes 8 rows from each of a
  // pair, so that a lane has a gate and its up.
  FUSEDOPS_DEVICE int panel_of(int slot) const { return swiglu ? slot / 2 + slot % 2 * (all_panels() / 2) : slot; }
  FUSEDOPS_DEVICE int slot_of(int warp, int half) const { return swiglu ? warp / 2 * 2 + half : warp; }
  FUSEDOPS_DEVICE int first_row_of(int warp, int half) const { return 8 * (swiglu ? warp % 2 : half); }

  FUSEDOPS_DEVICE int groups_in(int step) const { return smaller(step_groups, row_groups - step * step_groups); }

  // Row tiles change fastest, so that the blocks which read the same weights run together.
  FUSEDOPS_DEVICE Work work_of(int item) const {
    const int row_tile = item % row_tile_count, split = item / row_tile_count % splits, top = row_tile * Height;
    const RowTile<int> rows = row_tiles ? row_tiles[row_tile] : RowTile<int>{top, 0, smaller(m - top, Height)};
    // The shuffle tells the compiler that a warp's lanes loop alike.
    const int own_steps = shuffle(rows.count > 0 && rows.weight >= 0 ? steps : 0, 0);
    return {rows,
            row_tile,
            split,
            item / row_tile_count / splits * panels,
            own_steps * split / splits,
            own_steps * (split + 1) / splits};
  }

  FUSEDOPS_DEVICE void run(Grid block) const {
    const int warp = shuffle(warp_index(), 0);
    Ring ring = {ptx::shared_address(fusedops_shared_words), stage_bytes()};
    if (thread_index() < stages) {
      ptx::barrier_init(ring.full(thread_index()), 1);
      ptx::barrier_init(ring.empty(thread_index()), panels);
    }
    ptx::fence_bulk_copies();
    sync_block();
    let_next_kernel_start();
    if (!frozen || row_tiles) wait_for_previous_kernel();

    if (warp >= panels) {
      if constexpr (Height == 256) ptx::release_registers<56>();
      for (int item = block.x; item < items() && warp == panels; item += blocks)
        copy(work_of(item), item == block.x, ring);
      return;
    }
    if constexpr (Height == 256) ptx::claim_registers<224>();
    for (int item = block.x; item < items(); item += blocks) {
      const Work work = work_of(item);
      Sums sums = {};
      for (int step = work.first_step; step < work.end_step; ++step, ring.advance(stages)) {
        multiply_stage(ring, warp, step, sums);
      }
      wait_for_previous_kernel();
      if (work.first_slot + warp < all_panels()) finish(work, warp, sums);
    }
  }

  // The first 16 lanes copy a panel's codes each, and the others its scales.
  FUSEDOPS_DEVICE void copy(const Work& work, bool is_first, Ring& ring) const {
    const int lane = lane_index(), line_bytes = kPanelWidth * (fp32_scales ? 4 : 2);
    const size_t panel = panel_of(smaller(work.first_slot + lane % 16, all_panels() - 1));
    const std::byte* const source =
        lane < 16 ? weights + larger(work.rows.weight, 0) * weight_bytes + panel * steps * kPanelBytes
                  : scales + larger(work.rows.weight, 0) * weight_scale_bytes + panel * row_groups * line_bytes;
    const auto copy_weights = [&](int step, int stage) {
      const uint32_t slot = ring.buffer(stage) + kInputBytes + lane % 16 * kSlotBytes;
      const int scale_bytes = kBits == 4 ? groups_in(step) * line_bytes : 0;
      if (lane == 0) ptx::arrive_expecting(ring.full(stage), kInputBytes + panels * (kPanelBytes + scale_bytes));
      __syncwarp();
      if (lane % 16 >= panels) return;
      if (lane < 16) {
        ptx::bulk_copy(slot, source + step * kPanelBytes, kPanelBytes, ring.full(stage));
      } else if (kBits == 4) {
        ptx::bulk_copy(slot + kPanelBytes, source + step * step_groups * line_bytes, scale_bytes, ring.full(stage));
      }
    };
    // The first stages' weights, if they are frozen, load while earlier kernels still run.
    int early = work.first_step;
    if (is_first) {
      for (; early < smaller(work.end_step, work.first_step + stages); ++early)
        copy_weights(early, early - work.first_step);
      wait_for_previous_kernel();
    }
    for (int step = work.first_step; step < work.end_step; ++step, ring.advance(stages)) {
      if (step >= early) {
        ptx::await(ring.empty(ring.stage), ring.parity ^ 1);
        copy_weights(step, ring.stage);
      }
      const std::byte* const inputs = staged + (static_cast<size_t>(work.row_tile) * steps + step) * kInputBytes;
      if (lane == 0) ptx::bulk_copy(ring.buffer(ring.stage), inputs, kInputBytes, ring.full(ring.stage));
    }
  }

  // Lane t of a row has the step's 32 inputs number t. Those past the end of K take the last scale, and x is zeros
  // there.
  FUSEDOPS_DEVICE PairScale scale_of(const std::byte* lines, int row, int step) const {
    const int at = smaller(lane_index() % 4 * step_groups / 4, groups_in(step) - 1) * kPanelWidth + row;
    const uint32_t bits = Kind == Weights::kUint4 && fp32_scales
                              ? reinterpret_cast<const uint32_t*>(lines)[at]
                              : uint32_t{reinterpret_cast<const uint16_t*>(lines)[at]} << 16;
    const float factor = bit_cast<float>(zero_points ? bits & ~kZeroPointMask : bits);
    return {round_pair<T>(factor, factor),
            kMantissaCounts<T> + (zero_points ? bits & kZeroPointMask : kInt4Offset) * 0x10001};
  }

  FUSEDOPS_DEVICE void multiply_stage(const Ring& ring, int warp, int step, Sums& sums) const {
    constexpr int kPairs = 16 / kBits;  // In 32 bits of codes.
    const int lane = lane_index();
    ptx::await(ring.full(ring.stage), ring.parity);
    uint32_t a[kDepth / 16][4];
    FUSEDOPS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint32_t slot = ring.buffer(ring.stage) + kInputBytes + slot_of(warp, half) * kSlotBytes;
      const std::byte* const lines =
          reinterpret_cast<std::byte*>(fusedops_shared_words) + (slot - ring.start) + kPanelBytes;
      const int first_row = first_row_of(warp, half);
      const PairScale scale = kBits == 4 ? scale_of(lines, first_row + lane / 4, step) : PairScale{};
      FUSEDOPS_UNROLL
      for (int word = 0; word < kPanelBytes / 256; word += 4) {
        // A lane gets one quarter of each of four words of its row. Plain 16-byte loads would conflict in banks.
        const Word codes = ptx::load_matrices(slot + (word + lane / 8) * 256 + (first_row + lane % 8) * 16);
        FUSEDOPS_UNROLL
        for (int i = 0; i < 4 * kPairs; ++i) {
          const int pair = word * kPairs + i;
          a[pair / 2][pair % 2 * 2 + half] = dequantized_pair<T, Kind>(codes.at[i / kPairs], i % kPairs, scale);
        }
      }
    }
    // There is no swizzle. In units of 16 bytes, octets along K lie Height apart, and groups of 8 rows lie 8 apart.
    const uint64_t inputs = (ring.buffer(ring.stage) >> 4 & 0x3fff) | uint64_t{Height} << 16 | uint64_t{8} << 32;
    FUSEDOPS_UNROLL
    for (int i = 0; i < kDepth / 4; ++i) ptx::pin(a[i / 4][i % 4]);
    ptx::wgmma_fence();
    FUSEDOPS_UNROLL
    for (int i = 0; i < kDepth / 16; ++i) ptx::wgmma<T, Height>(sums, a[i], inputs + 2 * i * Height);
    ptx::wgmma_commit_and_wait();
    FUSEDOPS_UNROLL
    for (float& sum : sums) ptx::pin(sum);
    if (lane == 0) ptx::arrive(ring.empty(ring.stage));
  }

  // In lane 4 g + t, sums[4 j + 2 half + e] is of row 8 j + 2 t + e of the tile, and of the half's column g.
  FUSEDOPS_DEVICE void finish(const Work& work, int warp, Sums& sums) const {
    const RowTile<int>& rows = work.rows;
    const int g = lane_index() / 4, t = lane_index() % 4;
    int columns[2];
    FUSEDOPS_UNROLL
    for (int half = 0; half < 2; ++half) {
      columns[half] = panel_of(work.first_slot + slot_of(warp, half)) * kPanelWidth + first_row_of(warp, half) + g;
      const bool is_served = rows.count > 0 && rows.weight >= 0;
      const std::byte* const own_scales = scales + larger(rows.weight, 0) * weight_scale_bytes;
      const float scale = kBits == 8 && is_served ? reinterpret_cast<const float*>(own_scales)[columns[half]] : 1;
      const float own_bias = bias.data && is_served && splits == 1 ? bias.load<T>(rows.weight, columns[half]) : 0;
      FUSEDOPS_UNROLL
      for (int i = 0; i < Height / 4; ++i) {
        float& sum = sums[i / 2 * 4 + 2 * half + i % 2];
        sum = sum * scale + own_bias;
      }
    }
    const bool is_gated = swiglu && splits == 1;
    if (is_gated) {
      FUSEDOPS_UNROLL
      for (int i = 0; i < Height / 4; ++i) {
        float* const gate = sums + i / 2 * 4 + i % 2;
        *gate = fast_gated(gating, gate[0], gate[2]);
      }
    }
    // Calls visit(sum, its index in a matrix whose rows lie `stride` apart) for each of this lane's outputs.
    const auto for_each_output = [&](uint32_t stride, auto visit) {
      const uint32_t first = (rows.first + 2 * t) * stride;
      FUSEDOPS_UNROLL
      for (int i = 0; i < Height / 2; ++i) {
        const int row = i / 4 * 8 + i % 2, half = i / 2 % 2;
        if (row < rows.count - 2 * t && !(is_gated && half)) visit(sums[i], first + row * stride + columns[half]);
      }
    };
    // All loads come before any store, since `out` may be the residual.
    if (residual.data && splits == 1 && residual.is_fp32) {
      for_each_output(residual.stride,
                      [&](float& sum, uint32_t at) { sum += reinterpret_cast<const float*>(residual.data)[at]; });
    } else if (residual.data && splits == 1) {
      for_each_output(residual.stride, [&](float& sum, uint32_t at) {
        sum += widen_word<T>({{reinterpret_cast<const uint16_t*>(residual.data)[at]}}).at[0];
      });
    }
    if (splits > 1 || out.is_fp32) {
      float* const target =
          splits > 1 ? partial_sums + static_cast<size_t>(work.split) * m * n : reinterpret_cast<float*>(out.data);
      return for_each_output(splits > 1 ? n : out.stride, [&](float sum, uint32_t at) { target[at] = sum; });
    }
    // Transposed, a lane has two adjacent columns of one row.
    FUSEDOPS_UNROLL
    for (int i = 0; i < Height / 2; i += 2) {
      const int row = i / 4 * 8 + g, half = i / 2 % 2;
      const uint32_t pair = ptx::transpose_pairs(round_pair<T>(sums[i], sums[i + 1]));
      const uint32_t at = ((rows.first + row) * out.stride + columns[half] - g) / 2 + t;
      if (row < rows.count && !(is_gated && half)) reinterpret_cast<uint32_t*>(out.data)[at] = pair;
    }
  }
};

}  // namespace fusedops::gpu
