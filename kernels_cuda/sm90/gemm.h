// Launches the Hopper GEMM. fusedops/gpu/hopper.py says which operands it takes, and chooses its launch shape.
#pragma once

#include "kernels_cuda/sm90/gemm_kernel.h"

namespace fusedops::gpu {

// Adds the parts of K in order, and applies the epilogue. A thread has an octet of outputs.
struct FinishHopperSplits {
  static constexpr int kThreads = 128, kBlocksPerSm = 4;

  GemmParams p;
  const Octet* partial_sums;
  int splits;

  FUSEDOPS_DEVICE void run(Grid block) const {
    let_next_kernel_start();
    const int64_t row = block.x, output = (block.y * kThreads + thread_index()) * kOctet;
    wait_for_previous_kernel();
    if (output >= p.out_width()) return;
    finish_outputs(p, row, output, [&](int is_up) {
      Octet total = {};
      for (int split = 0; split < splits; ++split) {
        const Octet part = partial_sums[((split * p.m + row) * p.n + is_up * p.out_width() + output) >> 3];
        total = total + part;
      }
      return total;
    });
  }
};

template <typename T, Weights Kind, int Height>
void launch_hopper_gemm(const HopperGemmParams& plan, const Queue& queue) {
  using Kernel = HopperGemm<T, Kind, Height>;
  using Stage = StageInputs<Kernel::kBits>;
  const GemmParams& p = plan.gemm;
  // Only the full block of the tallest tile has the registers that its warps trade.
  if (plan.warpgroups > Kernel::kMaxWarpgroups || plan.warpgroups < (Height == 256 ? Kernel::kMaxWarpgroups : 1) ||
      (p.grouped && plan.splits > 1)) {
    throw std::invalid_argument("fusedops: the Hopper GEMM has no such launch shape");
  }
  const int steps = ceil_div(p.k, Kernel::kDepth), row_tiles = row_tile_bound(p, Height);
  const Stage stage = {
      .x = p.x,
      .staged = reinterpret_cast<Word*>(queue.workspace(int64_t{row_tiles} * steps * Kernel::kInputBytes)),
      .row_tiles =
          reinterpret_cast<RowTile<int>*>(p.grouped ? queue.workspace(row_tiles * sizeof(RowTile<int>)) : nullptr),
      .groups = p.groups,
      .m = static_cast<int>(p.m),
      .octets = static_cast<int>(p.k / kOctet),
      .padded_octets = steps * Kernel::kDepth / kOctet,
      .height = Height,
  };
  Kernel kernel = {{
      .weights = p.weight.data,
      .scales = p.weight_scale.data,
      .staged = reinterpret_cast<std::byte*>(stage.staged),
      .weight_bytes = p.groups.weight_bytes,
      .weight_scale_bytes = p.groups.weight_scale_bytes,
      .row_tiles = stage.row_tiles,
      .partial_sums = reinterpret_cast<float*>(
          plan.splits > 1 ? queue.workspace(plan.splits * p.m * p.n * sizeof(float)) : nullptr),
      .bias = EpilogueRows::of(p.bias),
      .residual = EpilogueRows::of(p.residual),
      .out = EpilogueRows::of(p.out),
      .gating = p.gating,
      .swiglu = p.swiglu,
      .frozen = p.frozen,
      .m = stage.m,
      .n = static_cast<int>(p.n),
      .steps = steps,
      .row_tile_count = row_tiles,
      .panels = kWarpgroupWarps * plan.warpgroups,
      .splits = plan.splits,
      .step_groups = static_cast<int>(p.weight_group ? Kernel::kDepth / p.weight_group : 0),
      .row_groups = static_cast<int>(p.weight_group ? ceil_div(p.k, p.weight_group) : 0),
      .fp32_scales = p.weight_scale.dtype == Dtype::kFloat32,
      .zero_points = p.format == WeightFormat::kUint4,
  }};
  kernel.stages = clamped((plan.shared_bytes - kBarrierBytes) / kernel.stage_bytes(), 2, kMaxStages);
  kernel.blocks = smaller(kernel.items(), plan.blocks);
  const int shared_bytes = kBarrierBytes + kernel.stages * kernel.stage_bytes();

  launch_lean(queue, stage, row_tiles, ceil_div(stage.padded_octets, Stage::kChunks * Stage::kChunkOctets),
              Height / Stage::kRows);
  check(cudaFuncSetAttribute(enter_lean<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize, 227 << 10));
  launch_lean_grid(queue, kernel, {static_cast<uint32_t>(kernel.blocks)},
                   (kernel.panels + Kernel::kCopyingWarps) * kLanes, shared_bytes);
  if (plan.splits == 1) return;
  const FinishHopperSplits finish = {p, reinterpret_cast<const Octet*>(kernel.partial_sums), plan.splits};
  launch_lean(queue, finish, p.m, ceil_div(p.out_width(), finish.kThreads * kOctet));
}

template <typename T, Weights Kind>
void hopper_gemm_on(const HopperGemmParams& plan, const Queue& queue) {
  if (plan.height == 32) return launch_hopper_gemm<T, Kind, 32>(plan, queue);
  if (plan.height == 64) return launch_hopper_gemm<T, Kind, 64>(plan, queue);
  if (plan.height == 128) return launch_hopper_gemm<T, Kind, 128>(plan, queue);
  launch_hopper_gemm<T, Kind, 256>(plan, queue);
}

template <typename T>
void hopper_gemm(const HopperGemmParams& plan, const Queue& queue) {
  visit_weights(plan.gemm.format, [&](auto kind) {
    hopper_gemm_on<T, kind.value == Weights::kInt4 ? Weights::kUint4 : kind.value>(plan, queue);
  });
}

}  // namespace fusedops::gpu
