// What the bindings hand to the kernels of the gated delta rule, and of the layer around it.
#pragma once

#include "views.h"

namespace fusedops {

constexpr int64_t kMaxDeltaDim = 256;
constexpr float kL2NormEps = 1e-6f;

// Sequences whose tokens lie end to end, and the slots that hold their recurrent states. Whatever is read from a tensor
// is clamped, since an accelerator does not check it.
struct RecurrentRows {
  int64_t count, tokens;
  View starts;  // [count + 1]. Without it, each row has `length` tokens.
  int64_t length;
  int64_t slots;
  // Without these two, row i starts from slot i and ends in it. A negative slot reads as zeros, and is not written.
  View reads;   // [count]
  View writes;  // [tokens]: where the state after each token goes. Only a row's last may write the slot that it read.

  // Row `count` stands for the tokens that no row owns, which give zeros.
  FUSEDOPS_HOST_DEVICE QuerySpan tokens_of(int64_t row) const {
    if (!starts) return {row * length, row < count ? length : 0};
    const int64_t first = row == 0 ? 0 : clamped(starts.index(row), 0, tokens);
    return {first, (row == count ? tokens : clamped(starts.index(row + 1), first, tokens)) - first};
  }
  FUSEDOPS_HOST_DEVICE int64_t read_slot(int64_t row) const { return reads ? valid(reads.index(row)) : row; }
  FUSEDOPS_HOST_DEVICE int64_t write_slot(int64_t token) const { return writes ? valid(writes.index(token)) : -1; }
  constexpr int64_t valid(int64_t slot) const { return slot < slots ? slot : -1; }
};

// S = decay * S;  u = beta * (v - S^T k);  S += k u^T;  out = scale * S^T q
struct DeltaRuleParams {
  RecurrentRows rows;
  int64_t key_heads, heads, key_dim, value_dim;
  View q, k;            // [tokens, key_heads, key_dim]
  View v, out;          // [tokens, heads, value_dim]
  View g, beta;         // [tokens, heads]: the logarithm of the decay, and beta
  View a_log, dt_bias;  // fp32 [heads]. With these, g and beta are the layer's projections, before their activations.
  View initial, final;  // fp32 [slots, heads, key_dim, value_dim], or absent
  float scale;
  bool normalizes;  // q and k are divided by their lengths first.

  constexpr int64_t group() const { return heads / key_heads; }
};

// The gradients have the shapes of what they belong to, and `rule` has no `out` or `final`.
struct DeltaRuleBackwardParams {
  DeltaRuleParams rule;
  View out_grad, final_grad;  // The second may be absent,
  View q_grad, k_grad, v_grad, g_grad, beta_grad;
  View initial_grad;  // and so may this.
};

// x * sigmoid(gate), or with a weight rms_norm(x) * weight * silu(gate).
struct GateParams {
  int64_t tokens, heads, width;
  View x, out;  // [tokens, heads, width]
  View gate;    // fp32, the same or with one value for a whole head
  bool one_gate_a_head;
  View weight;  // fp32 [width]
  float eps;
};

// The delta rule, and the gated norm of its result.
struct DeltaNetParams {
  DeltaRuleParams rule;
  GateParams norm;
};

// silu of a depthwise convolution over each row's last `taps` tokens. All is fp32.
struct CausalConvParams {
  RecurrentRows rows;
  int64_t channels, taps;
  View x, out;  // [tokens, channels]
  View weight;  // [taps, channels]
  View state;   // [slots, taps - 1, channels]: the inputs before a row's first, oldest first
};

}  // namespace fusedops
