// out = x * weight^T + bias + residual, dense or grouped: chooses a kernel for the operands and the rows.
#pragma once

#include "gpu/gemm/fma.h"
#include "gpu/gemm/streaming.h"
#include "gpu/gemm/tiled.h"
#include "gpu/gemm/lean.h"

namespace fusedops::gpu {

// Copies x into aligned 16-bit rows that are padded with zeros. Without `scales`, 8-bit values widen exactly.
struct AlignInputs {
  static constexpr int kThreads = kBlockThreads;

  View x, aligned;
  int64_t m, k;
  View scales;
  int64_t group;

  FUSEDOPS_DEVICE void run(int64_t block) const {
    int64_t row = grid_thread(block);
    const int64_t column = take(row, ceil_div(k, kOctet)) * kOctet;
    if (row >= m) return;
    const float scale = scales ? scales.get<float>(row, column >> shift_for(group)) : 1;
    store(aligned.at(row) + column, load<kAnyDtype>(x.at(row) + column, k - column) * scale, kOctet);
  }
};

inline View aligned_inputs(const GemmParams& p, Dtype dtype, const Queue& queue) {
  if (p.k == 0 || (p.x.dtype == dtype && has_whole_octets(p.x, 1, p.k))) return p.x;
  const int64_t octets = ceil_div(p.k, kOctet), row_bytes = octets * sizeof(Word);
  const View aligned = {queue.workspace(p.m * row_bytes), dtype, {row_bytes, 2}};
  launch_threads(queue, AlignInputs{p.x, aligned, p.m, p.k}, p.m * octets);
  return aligned;
}

template <typename T, typename Step>
void multiply_by_steps(GemmParams p, const Queue& queue) {
  p.x = aligned_inputs(p, kIsBFloat16<T> ? Dtype::kBFloat16 : Dtype::kFloat16, queue);
  // The rows that share a weight. Groups differ in size, so their tiles have room for more than the average.
  const int64_t average = p.grouped ? p.m / larger(p.groups.count, 1) : p.m;
  const int64_t rows = p.grouped && average > kTileSize ? average * 3 / 2 : average;
  if constexpr (Step::kMaxRowTiles >= 8) {
    if (rows > 4 * kTileSize) return launch_gemm<TiledGemm<Step, 8>>(p, queue);
  }
  // Widening takes time of its own, so a quantised weight has a kernel with no spare tiles for few rows too.
  if constexpr (Step::kQuantized && !Step::kHeavy) {
    if (rows > kTileSize && rows <= 2 * kTileSize) return launch_gemm<TiledGemm<Step, 2>>(p, queue);
  }
  if constexpr (Step::kMaxRowTiles >= 4) {
    if (rows > kTileSize) return launch_gemm<TiledGemm<Step, 4>>(p, queue);
  }
  launch_gemm<StreamingGemm<Step>>(p, queue);
}

template <typename T, Weights Kind, bool GroupedX>
void multiply_on_matrix_units(const GemmParams& p, const Queue& queue) {
  multiply_by_steps<T, MatrixStep<T, Kind, GroupedX>>(p, queue);
}

template <Weights Kind>
void multiply_weights(const GemmParams& p, Dtype dtype, bool grouped_x, const Queue& queue) {
  if (!grouped_x) {
    return dtype == Dtype::kBFloat16 ? multiply_on_matrix_units<BFloat16, Kind, false>(p, queue)
                                     : multiply_on_matrix_units<Float16, Kind, false>(p, queue);
  }
  if constexpr (Kind == Weights::kStrided) {
    launch_gemm<FmaGemm>(p, queue);
  } else if (dtype == Dtype::kFloat16) {
    multiply_on_matrix_units<Float16, Kind, true>(p, queue);
    // An 8-bit x is widened to bf16 only when the weights are bf16.
  } else if constexpr (Kind == Weights::k16Bit) {
    multiply_on_matrix_units<BFloat16, Kind, true>(p, queue);
  }
}

inline void gemm(const GemmParams& p, const Queue& queue) {
  const Dtype dtype = product_dtype(p);
  const bool grouped_x = p.scales_x_along_k();
  if (dtype == Dtype::kFloat32 || (p.plane_bits && grouped_x)) return launch_gemm<FmaGemm>(p, queue);
  if (try_lean_gemm(p, queue)) return;
  if (p.plane_bits) return visit_16_bit(dtype, [&]<typename T>() { multiply_by_steps<T, PlaneStep<T>>(p, queue); });
  if (!has_words(p)) return multiply_weights<Weights::kStrided>(p, dtype, grouped_x, queue);
  visit_weights(p.format, [&](auto kind) { multiply_weights<kind.value>(p, dtype, grouped_x, queue); });
}

}  // namespace fusedops::gpu
