// RMS normalisation of rows that stay in registers, two octets to a thread at most.
#pragma once

#include <bit>

#include "gpu/typed_rows.h"

namespace fusedops::gpu {

constexpr int kNormThreads = 1024, kNormOctets = 2;

template <typename In, typename Weight, typename Out>
struct LeanRmsNorm {
  static constexpr int kThreads = kNormThreads, kBlocksPerSm = 1;

  struct Shared {
    float warp_sums[kThreads / kLanes];
  };

  TypedRows<In> x;
  TypedRows<Weight> weight;
  TypedRows<Out> out, residual;
  int rows, octets;
  int team;        // The threads that share a row: a whole block, or a power of two within a warp.
  int team_shift;  // The logarithm of that, rounded up.
  int rows_per_block;
  float inverse_width, eps;

  FUSEDOPS_DEVICE void run(Grid block) const {
    let_next_kernel_start();
    const int row = block.x * rows_per_block + (thread_index() >> team_shift);
    const int member = thread_index() & ((1 << team_shift) - 1);
    const int end = row < rows ? octets : 0;
    // The weight may be the caller's own tensor, so it cannot be loaded yet.
    if (weight.data && member < end) prefetch(&weight.at(member));
    wait_for_previous_kernel();

    Stored<In> inputs[kNormOctets] = {};
    Stored<Weight> weights[kNormOctets] = {};
    FUSEDOPS_UNROLL
    for (int i = 0; i < kNormOctets; ++i) {
      const int octet = member + i * team;
      if (octet < end) inputs[i] = x.at(octet, row);
      if (octet < end && weight.data) weights[i] = weight.at(octet);
    }
    float squares = 0;
    FUSEDOPS_UNROLL
    for (int i = 0; i < kNormOctets; ++i) squares += dot(widened<In>(inputs[i]), widened<In>(inputs[i]));
    const float factor = fast_rsqrt(sum_team(squares) * inverse_width + eps);

    FUSEDOPS_UNROLL
    for (int i = 0; i < kNormOctets; ++i) {
      if (member + i * team >= end) continue;
      Octet y = widened<In>(inputs[i]) * factor;
      if (weight.data) y = y * widened<Weight>(weights[i]);
      if (residual.data) y = y + residual.load(member + i * team, row);
      out.at(member + i * team, row) = rounded<Out>(y);
    }
  }

  FUSEDOPS_DEVICE float sum_team(float value) const {
    if (team <= kLanes) return sum_lanes(value, team);
    auto& warp_sums = shared_memory<Shared>().warp_sums;
    value = sum_lanes(value);
    if (lane_index() == 0) warp_sums[warp_index()] = value;
    sync_block();
    return sum_lanes(lane_index() * kLanes < team ? warp_sums[lane_index()] : 0);
  }
};

inline bool try_lean_rms_norm(const RmsNormParams& p, const Queue& queue) {
  if (!queue.lean.any) return false;
  const Dtype dtype = sole_16_bit_dtype({p.x, p.weight, p.out});
  const int octets = smaller(p.width / kOctet, INT_MAX), sms = multiprocessors(queue);
  if (dtype == Dtype::kOther || octets > kNormThreads * kNormOctets || p.rows > kMaxBlocks ||
      !has_lean_rows(p.x, {p.rows}, p.width) || !has_lean_rows(p.weight, {}, p.width) ||
      !has_lean_rows(p.out, {p.rows}, p.width) || !has_lean_rows(p.residual, {p.rows}, p.width) ||
      (p.residual && p.residual.dtype != p.out.dtype)) {
    return false;
  }
  // A few rows finish soonest with a thread for each octet. Many rows need two loads in flight for each thread.
  const int wanted = ceil_div(octets, p.rows <= sms && octets <= kNormThreads ? 1 : kNormOctets);
  const int team = wanted <= kLanes ? std::bit_ceil<uint32_t>(wanted) : round_up(wanted, kLanes);
  const int team_shift = std::bit_width<uint32_t>(team - 1);
  const int rows_per_block = team <= kLanes ? kBlockThreads / team : 1;
  visit_16_bit(dtype, [&]<typename T>() {
    visit_fp32_or<T>(p.x.dtype, [&]<typename In>() {
      visit_fp32_or<T>(p.weight.dtype, [&]<typename Weight>() {
        visit_fp32_or<T>(p.out.dtype, [&]<typename Out>() {
          const LeanRmsNorm<In, Weight, Out> kernel = {
              p.x,        p.weight,       p.out,          p.residual, static_cast<int>(p.rows), octets, team,
              team_shift, rows_per_block, 1.0f / p.width, p.eps};
          launch_lean(queue, kernel, ceil_div(p.rows, rows_per_block), 1, 1, rows_per_block * team);
        });
      });
    });
  });
  return true;
}

}  // namespace fusedops::gpu
