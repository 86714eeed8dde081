// The rest of a gated delta net: its causal convolution, and its gated norm, which also serves as a plain sigmoid gate.
#pragma once

#include "gpu/delta_rule.h"
#include "gpu/delta_net_lean.h"
#include "gpu/rms_norm.h"

namespace fusedops::gpu {

// A thread has an octet of one token's channels. A row's state may be overwritten in place. So the thread of the row's
// first token computes every output that needs the old state, and only then writes the final one.
struct CausalConv {
  static constexpr int kThreads = kBlockThreads;

  CausalConvParams p;

  FUSEDOPS_DEVICE int64_t row_of(int64_t token) const {
    int64_t low = 0;
    for (int64_t high = p.rows.count; low < high;) {
      const int64_t middle = (low + high + 1) / 2;
      if (p.rows.tokens_of(middle).first <= token)
        low = middle;
      else
        high = middle - 1;
    }
    return low;
  }

  FUSEDOPS_DEVICE void run(int64_t block) const {
    int64_t token = grid_thread(block);
    const int64_t channel = take(token, ceil_div(p.channels, kOctet)) * kOctet, left = p.channels - channel;
    if (token >= p.rows.tokens) return;
    const int64_t row = row_of(token), history = p.taps - 1;
    if (row == p.rows.count) return store(p.out.at(token) + channel, {}, left);
    const QuerySpan tokens = p.rows.tokens_of(row);
    const int64_t own = token - tokens.first, slot = p.rows.read_slot(row), last = tokens.count - 1;
    if (own > 0 && own < history) return;

    const auto input = [&](int64_t i) {
      const Span source = i >= 0 ? p.x.at(tokens.first + i) : p.state.at(slot, history + i);
      return bit_cast<Octet>(fetch_as<uint32_t>(source.data + channel * sizeof(float), i >= 0 || slot >= 0 ? left : 0));
    };
    const auto save_state_after = [&](int64_t i) {
      const int64_t target = p.rows.write_slot(tokens.first + i);
      for (int64_t j = 0; target >= 0 && j < history; ++j)
        store(p.state.at(target, j) + channel, input(i + 1 - history + j), left);
    };
    for (int64_t i = own; i <= smaller(larger(own, history - 1), last); ++i) {
      Octet sum = {};
      for (int64_t tap = 0; tap < p.taps; ++tap)
        sum = sum + input(i - history + tap) * load(p.weight.at(tap) + channel, left);
      store(p.out.at(tokens.first + i) + channel, octet_of([&](int c) { return fast_silu(sum.at[c]); }), left);
      if (i < last) save_state_after(i);
    }
    if (own == 0 && last >= 0) save_state_after(last);
  }
};

inline void causal_conv(const CausalConvParams& p, const Queue& queue) {
  if (!try_lean_conv_step(p, queue)) launch_threads(queue, CausalConv{p}, p.rows.tokens * ceil_div(p.channels, kOctet));
}

// A warp has one head of one token.
struct Gate {
  static constexpr int kThreads = kBlockThreads;

  GateParams p;

  FUSEDOPS_DEVICE void run(int64_t block) const {
    int64_t token = grid_thread(block) / kLanes;
    const int64_t head = take(token, p.heads), first = lane_index() * kOctet, step = kLanes * kOctet;
    if (token >= p.tokens) return;
    const auto x_at = [&](int64_t column) { return load(p.x.at(token, head) + column, p.width - column); };
    float squares = 0;
    for (int64_t column = first; p.weight && column < p.width; column += step)
      squares += dot(x_at(column), x_at(column));
    const float factor = inverse_rms(sum_lanes(squares), p.width, p.eps);
    for (int64_t column = first; column < p.width; column += step) {
      const int64_t left = p.width - column;
      const Octet g = p.one_gate_a_head ? octet_of([&](int) { return p.gate.get<float>(token, head); })
                                        : load(p.gate.at(token, head) + column, left);
      const Octet x = p.weight ? x_at(column) * factor * load(p.weight.at() + column, left) * g : x_at(column);
      store(p.out.at(token, head) + column, octet_of([&](int i) { return fast_divide(x.at[i], 1 + exp(-g.at[i])); }),
            left);
    }
  }
};

inline void gate(const GateParams& p, const Queue& queue) {
  if (!try_lean_sigmoid_gate(p, queue)) launch_threads(queue, Gate{p}, p.tokens * p.heads * kLanes);
}

inline void delta_net(const DeltaNetParams& p, const Queue& queue) {
  if (try_lean_delta_step(p, queue)) return;
  delta_rule(p.rule, queue);
  gate(p.norm, queue);
}

}  // namespace fusedops::gpu
