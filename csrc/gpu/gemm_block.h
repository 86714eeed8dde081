// What every GEMM kernel shares: which outputs and which part of K a block has, and how its sums get out.
#pragma once

#include "gpu/lanes.h"
#include "gpu/octet.h"

namespace fusedops::gpu {

// Up to a tile's height of rows that share a weight. Where none serves them, `weight` is -1.
struct RowTile {
  int64_t first, weight;
  int count;
};

FUSEDOPS_DEVICE int64_t group_size(const View& sizes, int64_t group, int64_t rows) {
  return clamped(sizes.index(group), 0, rows);
}

// The most tiles that the groups can need, whatever their sizes. The rows after the last count as one more group.
inline int64_t row_tile_bound(const GemmParams& p, int height) {
  return p.grouped ? smaller(p.m / height + p.groups.count + 1, p.m) : ceil_div(p.m, height);
}

// For the whole warp: each lane takes a run of the groups. A slot past the last tile has no rows.
FUSEDOPS_DEVICE RowTile find_row_tile(const GemmParams& p, int64_t slot, int height) {
  const auto rows_in_tile = [&](int64_t left) -> int { return smaller(left, height); };
  if (!p.grouped) return {slot * height, 0, rows_in_tile(p.m - slot * height)};
  const RowGroups& groups = p.groups;
  const int64_t per_lane = ceil_div(groups.count + 1, kLanes);
  // Calls visit(group, first row, rows) on this lane's groups, and returns the row after them.
  const auto walk = [&](int64_t row, auto visit) {
    FUSEDOPS_NO_UNROLL
    for (int64_t group = lane_index() * per_lane; group < smaller((lane_index() + 1) * per_lane, groups.count + 1);
         ++group) {
      const int64_t rows = group < groups.count ? group_size(groups.sizes, group, p.m - row) : p.m - row;
      visit(group, row, rows);
      row += rows;
    }
    return row;
  };
  const int64_t first_row = smaller(sum_earlier_lanes(walk(0, [](int64_t, int64_t, int64_t) {})), p.m);
  int64_t tiles = 0;
  walk(first_row, [&](int64_t, int64_t, int64_t rows) { tiles += ceil_div(rows, height); });
  slot -= sum_earlier_lanes(tiles);

  RowTile found = {};
  walk(first_row, [&](int64_t group, int64_t row, int64_t rows) {
    const int64_t weight = group - groups.first;
    if (slot >= 0 && slot * height < rows) {
      found = {row + slot * height, weight >= 0 && weight < groups.weights ? weight : -1,
               rows_in_tile(rows - slot * height)};
    }
    slot -= ceil_div(rows, height);
  });
  const int finder = max_lanes(found.count > 0 ? lane_index() : 0);
  return {shuffle(found.first, finder), shuffle(found.weight, finder), shuffle(found.count, finder)};
}

// A block's part of the work. K is counted in steps, whose depth is the kernel's own.
struct GemmBlock {
  RowTile rows;
  int64_t column, split;
  int first_step, end_step;
};

// Adds bias and residual, and rounds once.
FUSEDOPS_DEVICE void finish_outputs(const GemmParams& p, int64_t row, int64_t column, Octet sums) {
  if (p.bias) sums = sums + load(p.bias.at() + column, p.n - column);
  if (p.residual) sums = sums + load(p.residual.at(row) + column, p.n - column);
  store(p.out.at(row) + column, sums, p.n - column);
}

struct GemmPlan {
  GemmParams p;
  int64_t row_tiles, column_tiles, splits;
  int steps, steps_per_split, threads;
  Octet* partial_sums;  // [splits, m, octets of n], if K is split

  // Row tiles change fastest, so that the blocks which read the same weights run together.
  FUSEDOPS_DEVICE GemmBlock block(int64_t index, int height, int width) const {
    const RowTile rows = find_row_tile(p, take(index, row_tiles), height);
    const int64_t column = take(index, column_tiles) * width;
    const int first = index * steps_per_split;
    return {rows, column, index, first, rows.weight < 0 ? first : smaller(first + steps_per_split, steps)};
  }

  constexpr int64_t row_octets() const { return ceil_div(p.n, kOctet); }
  constexpr bool scales_whole_rows() const { return p.x_scale.data && p.x_group >= p.k; }

  // After a barrier: adds up the first `parts` in order, and stores them as the block's rows from `first_row`.
  template <int Width, int Parts, int Height, int Stride>
  FUSEDOPS_DEVICE void finish(const GemmBlock& block, const float (&sums)[Parts][Height][Stride], int parts,
                              int first_row = 0) const {
    const int rows = smaller(block.rows.count - first_row, Height);
    FUSEDOPS_NO_UNROLL
    for (int index = thread_index(); index < rows * (Width / kOctet); index += threads) {
      const int r = index / (Width / kOctet), c = index % (Width / kOctet) * kOctet;
      const int64_t row = block.rows.first + first_row + r, column = block.column + c;
      if (column >= p.n) continue;
      Octet total = {};
      for (int part = 0; part < parts; ++part) total = total + octet_of([&](int i) { return sums[part][r][c + i]; });
      if (scales_whole_rows() && block.rows.weight >= 0) total = total * p.x_scale.get<float>(row);
      if (splits == 1) {
        finish_outputs(p, row, column, total);
      } else {
        partial_sums[(block.split * p.m + row) * row_octets() + column / kOctet] = total;
      }
    }
  }
};

// A second kernel rather than atomics, so that the order of the sum is fixed.
struct SumSplits {
  static constexpr int kThreads = 128;

  GemmPlan plan;

  FUSEDOPS_DEVICE void run(int64_t block) const {
    const int64_t index = grid_thread(block, kThreads), octets = plan.p.m * plan.row_octets();
    if (index >= octets) return;
    Octet total = {};
    for (int64_t split = 0; split < plan.splits; ++split) total = total + plan.partial_sums[split * octets + index];
    finish_outputs(plan.p, index / plan.row_octets(), index % plan.row_octets() * kOctet, total);
  }
};

// A GEMM kernel has a GemmPlan, and gives its block's kHeight, kWidth and kLeastThreads, and its step's kDepth.
template <typename Kernel>
void launch_gemm(const GemmParams& p, const Queue& queue) {
  // Below this, the second kernel costs more time than the extra blocks save.
  constexpr int64_t kLeastSplitProducts = 64 << 10;
  GemmPlan plan = {p, row_tile_bound(p, Kernel::kHeight), ceil_div(p.n, Kernel::kWidth)};
  const int64_t tiles = plan.row_tiles * plan.column_tiles;
  const int64_t wanted = smaller(2 * multiprocessors(queue) / tiles, p.k * Kernel::kWidth / kLeastSplitProducts);
  plan.steps = ceil_div(p.k, Kernel::kDepth);
  plan.steps_per_split = larger(ceil_div(plan.steps, clamped(wanted, 1, 32)), 1);
  plan.splits = larger(ceil_div(plan.steps, plan.steps_per_split), 1);
  const int64_t octets = p.m * plan.row_octets();
  if (plan.splits > 1) {
    plan.partial_sums = reinterpret_cast<Octet*>(queue.workspace(plan.splits * octets * sizeof(Octet)));
  }
  plan.threads = tiles * plan.splits > multiprocessors(queue) ? Kernel::kLeastThreads : Kernel::kThreads;
  launch(queue, Kernel{plan}, tiles * plan.splits, plan.threads);
  if (plan.splits > 1) launch_threads(queue, SumSplits{plan}, octets);
}

}  // namespace fusedops::gpu
