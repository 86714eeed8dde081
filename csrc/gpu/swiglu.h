// The gated activation and its gradient, with optional FP8 quantisation. Each makes one pass over memory.
#pragma once

#include "gpu/fp8_quant.h"
#include "gpu/swiglu_lean.h"

namespace fusedops::gpu {

FUSEDOPS_DEVICE bool is_padding(const SwigluInputs& p, int64_t row) {
  if (p.experts < 0) return false;
  const auto* ends = reinterpret_cast<const int32_t*>(p.expert_ends.data);
  int64_t expert = 0;
  for (int64_t high = p.experts; expert < high;) {
    const int64_t middle = (expert + high) / 2;
    ends[middle] > row ? high = middle : expert = middle + 1;
  }
  return expert == p.experts || (expert > 0 && row < round_up(ends[expert - 1], p.expert_alignment));
}

FUSEDOPS_DEVICE float row_weight(const SwigluInputs& p, int64_t row) {
  return p.weights ? p.weights.get<float>(row) * p.routed_scale : p.routed_scale;
}

struct ClearClampCounts {
  static constexpr int kThreads = 4;

  View counts;

  FUSEDOPS_DEVICE void run(int64_t) const { counts.get<int64_t>(thread_index()) = 0; }
};

struct Swiglu {
  static constexpr int kThreads = kBlockThreads;

  SwigluParams p;

  FUSEDOPS_DEVICE void run(int64_t block) const {
    const OctetPlace at = place_of(grid_thread(block), p.rows, p.width);
    const bool padding = at.count <= 0 || is_padding(p, at.row);
    const int64_t count = padding ? 0 : at.count;
    const RawOctet raw_gate = fetch(p.gate.at(at.row) + at.column, count),
                   raw_up = fetch(p.up.at(at.row) + at.column, count);
    const float weight = padding ? 0 : row_weight(p, at.row);
    const Octet gate = widen(raw_gate, p.gate.dtype), up = widen(raw_up, p.gate.dtype);
    const Octet y = octet_of([&](int i) {
      const float g = smaller(gate.at[i], p.gating.clamp);
      const float u = clamped(up.at[i], -p.gating.clamp, p.gating.clamp) + p.gating.activation.up_offset;
      return g / (1 + exp(-p.gating.activation.logit(g))) * u * weight;
    });
    p.out ? store(p.out.at(at.row) + at.column, y, at.count) : quantize(p.quantized, p.width, at, y, padding);
    if (p.clamp_counts) count_clamped(gate, up, clamped(count, 0, kOctet));
  }

  FUSEDOPS_DEVICE void count_clamped(const Octet& gate, const Octet& up, int outputs) const {
    // Each count takes 16 bits, which a warp's 512 elements cannot overflow.
    uint64_t counts = uint64_t(outputs) << 48;
    FUSEDOPS_UNROLL
    for (int i = 0; i < kOctet; ++i) {
      counts += uint64_t{gate.at[i] > p.gating.clamp} | uint64_t{up.at[i] > p.gating.clamp} << 16 |
                uint64_t{up.at[i] < -p.gating.clamp} << 32;
    }
    counts = sum_lanes(counts);
    const int kind = lane_index(), count = kind < 4 ? counts >> 16 * kind & 0xffff : 0;
    if (count) atomic_add(&p.clamp_counts.get<int64_t>(kind), count);
  }
};

inline void swiglu(const SwigluParams& p, const Queue& queue) {
  if (try_lean_swiglu(p, queue)) return;
  if (p.clamp_counts) launch(queue, ClearClampCounts{p.clamp_counts}, 1);
  launch_threads(queue, Swiglu{p}, p.rows * threads_per_row(p.width));
}

// A team takes a whole row, so that its weight's gradient is summed in a fixed order.
struct SwigluBackward {
  static constexpr int kThreads = kBlockThreads;
  using Shared = RowTeam::Shared;

  SwigluBackwardParams p;
  RowTeam team;

  FUSEDOPS_DEVICE void run(int64_t block) const {
    const int64_t row = team.row(block);
    if (row >= p.rows) return;
    const bool padding = is_padding(p, row);
    const float weight = padding ? 0 : row_weight(p, row);
    float weight_grad = 0;
    for (int64_t first = 0; first < p.width; first += team.threads * kOctet) {
      const int64_t column = first + team.member() * kOctet;
      weight_grad += run_octet({row, column, p.width - column}, padding, weight);
    }
    if (!p.weights_grad) return;
    weight_grad = team.sum(weight_grad);
    if (team.member() == 0) p.weights_grad.get<float>(row) = p.routed_scale * weight_grad;
  }

  // Returns grad times the unweighted y, summed.
  FUSEDOPS_DEVICE float run_octet(const OctetPlace& at, bool padding, float weight) const {
    const int64_t count = padding ? 0 : at.count;
    const RawOctet raw_gate = fetch<kAnyDtype>(p.gate.at(at.row) + at.column, count);
    const RawOctet raw_up = fetch<kAnyDtype>(p.up.at(at.row) + at.column, count);
    const Octet grad = load(p.grad.at(at.row) + at.column, count);
    const auto real = [&](const RawOctet& raw, int64_t column) {
      const bool scaled = p.x_scales && count > 0;
      return widen<kAnyDtype>(raw, p.gate.dtype) *
             (scaled ? p.x_scales.get<float>(at.row, column >> shift_for(p.quantized.group)) : 1);
    };
    const Octet gate = real(raw_gate, at.column), up = real(raw_up, p.width + at.column);

    const Activation& a = p.gating.activation;
    Octet gate_grad, up_grad, activated;
    FUSEDOPS_UNROLL
    for (int i = 0; i < kOctet; ++i) {
      const float g = smaller(gate.at[i], p.gating.clamp),
                  u = clamped(up.at[i], -p.gating.clamp, p.gating.clamp) + a.up_offset;
      const float denominator = 1 + exp(-a.logit(g)), s = 1 / denominator, t = grad.at[i] * weight * s;
      gate_grad.at[i] = gate.at[i] > p.gating.clamp ? 0 : t * u * (1 + g * (1 - s) * a.logit_slope(g));
      up_grad.at[i] = up.at[i] > p.gating.clamp || up.at[i] < -p.gating.clamp ? 0 : t * g;
      activated.at[i] = g / denominator * u;
    }
    const auto finish = [&](const Octet& values, int64_t column) {
      store(p.x_grad.at(at.row) + column, values, at.count);
      if (p.quantized.codes) quantize(p.quantized, 2 * p.width, {at.row, column, at.count}, values, padding);
    };
    finish(gate_grad, at.column);
    finish(up_grad, p.width + at.column);
    if (p.y) store(p.y.at(at.row) + at.column, activated * weight, at.count);
    return dot(grad, activated);
  }
};

inline void swiglu_backward(const SwigluBackwardParams& p, const Queue& queue) {
  const RowTeam team(p.width);
  launch_threads(queue, SwigluBackward{p, team}, p.rows * team.threads);
}

}  // namespace fusedops::gpu
