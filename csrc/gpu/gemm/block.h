// What every GEMM kernel shares: which outputs and which part of K a block has, and the epilogue.
#pragma once

#include "gpu/octet.h"
#include "gpu/gemm/row_tiles.h"

namespace fusedops::gpu {

// The row of the weight that gives a column of the product. Columns past the last repeat an earlier row, so that no
// load is out of bounds.
template <typename Index>
FUSEDOPS_DEVICE Index weight_row(Index column, std::type_identity_t<Index> n, bool swiglu) {
  if (!swiglu) return smaller(column, n - 1);
  const Index half = n >> 1, gate = (column >> 4) * kOctet + (column & (kOctet - 1));
  return smaller(gate, half - 1) + (column & kOctet ? half : 0);
}

// With four spare floats a row, the stores of a tile's sums fall in different banks of shared memory.
constexpr int kSumsPadding = 4;

// A block's part of the work. K is counted in steps, whose depth is the kernel's own.
struct GemmBlock {
  RowTile<int64_t> rows;
  int64_t column, split;
  int first_step, end_step;
};

// A group's bias is not added here, but by the block that knows the group.
FUSEDOPS_DEVICE Octet with_bias(const GemmParams& p, int64_t first, int64_t count, const Octet& sums) {
  return p.bias && !p.grouped ? sums + load(p.bias.at() + first, count) : sums;
}

// The epilogue for the octet of a row's outputs from `output` on: adds the bias, applies SwiGLU or adds the residual,
// and rounds once. sums_of(0) gives the octet's sums, and with SwiGLU sums_of(1) gives those of its ups.
template <typename SumsOf>
FUSEDOPS_DEVICE void finish_outputs(const GemmParams& p, int64_t row, int64_t output, SumsOf sums_of) {
  const int64_t count = p.out_width() - output;
  Octet values = with_bias(p, output, count, sums_of(0));
  if (p.swiglu) {
    const Octet up = with_bias(p, p.out_width() + output, count, sums_of(1));
    values = octet_of([&](int i) { return fast_gated(p.gating, values.at[i], up.at[i]); });
  }
  if (p.residual) values = values + load(p.residual.at(row) + output, count);
  store(p.out.at(row) + output, values, count);
}

struct GemmPlan {
  GemmParams p;
  int height;  // The most rows that a block takes.
  int64_t row_tiles, column_tiles, splits;
  int steps, steps_per_split, threads;
  Octet* partial_sums;  // [splits, m, octets of columns], if K is split

  // Row tiles change fastest, so that the blocks which read the same weights run together.
  FUSEDOPS_DEVICE GemmBlock block(int64_t index, int width) const {
    const auto rows = find_row_tile<int64_t>(p.grouped, p.groups, p.m, take(index, row_tiles), height);
    const int64_t column = take(index, column_tiles) * width;
    const int first = index * steps_per_split;
    return {rows, column, index, first, rows.weight < 0 ? first : smaller(first + steps_per_split, steps)};
  }

  constexpr int64_t row_octets() const { return ceil_div(column_count(p), kOctet); }
  constexpr bool scales_whole_rows() const { return p.x_scale && !p.scales_x_along_k(); }
  // With SwiGLU, the thread that has an octet of gates finishes their ups too.
  constexpr bool starts_outputs(int64_t column) const { return !p.swiglu || column % (2 * kOctet) == 0; }

  // Call this after a barrier. It adds up the first `parts` partial sums in order, and stores them as the block's rows
  // from `first_row` on.
  template <int Width, int Parts, int Height, int Stride>
  FUSEDOPS_DEVICE void finish(const GemmBlock& block, const float (&sums)[Parts][Height][Stride], int parts,
                              int first_row = 0) const {
    const int rows = smaller(block.rows.count - first_row, Height);
    FUSEDOPS_NO_UNROLL
    for (int index = thread_index(); index < rows * (Width / kOctet); index += threads) {
      const int r = index / (Width / kOctet), c = index % (Width / kOctet) * kOctet;
      const int64_t row = block.rows.first + first_row + r, column = block.column + c;
      if (column >= column_count(p)) continue;
      const auto sums_of = [&](int octet) {
        Octet total = {};
        for (int part = 0; part < parts; ++part) {
          total = total + octet_of([&](int i) { return sums[part][r][c + octet * kOctet + i]; });
        }
        if (block.rows.weight < 0) return total;
        if (scales_whole_rows()) total = total * p.x_scale.get<float>(row);
        if (p.grouped && p.bias && block.split == 0)
          total = total + load(p.bias.at(block.rows.weight) + column, p.n - column);
        return total;
      };
      if (splits > 1) {
        partial_sums[(block.split * p.m + row) * row_octets() + column / kOctet] = sums_of(0);
      } else if (starts_outputs(column)) {
        finish_outputs(p, row, column >> p.swiglu, sums_of);
      }
    }
  }
};

// The split-K reduction. It is a second kernel rather than atomics, so that the order of the sum is fixed.
struct SumSplits {
  static constexpr int kThreads = 128;

  GemmPlan plan;

  FUSEDOPS_DEVICE void run(int64_t block) const {
    const int64_t index = grid_thread(block, kThreads), octets = plan.p.m * plan.row_octets();
    const int64_t column = index % plan.row_octets() * kOctet;
    if (index >= octets || !plan.starts_outputs(column)) return;
    finish_outputs(plan.p, index / plan.row_octets(), column >> plan.p.swiglu, [&](int octet) {
      Octet total = {};
      for (int64_t split = 0; split < plan.splits; ++split) {
        total = total + plan.partial_sums[split * octets + index + octet];
      }
      return total;
    });
  }
};

// A GEMM kernel has a GemmPlan, and gives its block's kHeight, kWidth and kLeastThreads, and its step's kDepth.
template <typename Kernel>
void launch_gemm(const GemmParams& p, const Queue& queue) {
  // Below this, the second kernel costs more time than the extra blocks save.
  constexpr int64_t kLeastSplitProducts = 64 << 10;
  // A dense GEMM's rows are shared out evenly, so that its blocks end together.
  const int height = p.grouped ? Kernel::kHeight : ceil_div(p.m, ceil_div(p.m, Kernel::kHeight));
  GemmPlan plan = {p, height, row_tile_bound(p, height), ceil_div(column_count(p), Kernel::kWidth)};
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
