// The gated activations. fusedops/ops/activations.py has the same table, in the same order.
#pragma once

namespace fusedops {

// Each is g * sigmoid(logit(g)) * (u + up_offset), for a gate g and up u. The three share one formula, so that no
// kernel is compiled again for each.
struct Activation {
  float linear, cubic, up_offset;

  // Without a cubic term, an infinite gate must not meet its factor of zero.
  constexpr float logit(float gate) const { return cubic == 0 ? gate * linear : gate * (linear + cubic * gate * gate); }

  constexpr float logit_slope(float gate) const { return cubic == 0 ? linear : linear + 3 * cubic * gate * gate; }
};

// SiLU, GELU with its tanh written as a sigmoid, and gpt-oss's.
constexpr Activation kActivations[] = {{1, 0, 0}, {1.5957691216f, 0.0713548163f, 0}, {1.702f, 0, 1}};

// How a gate and up become one value.
struct Gating {
  Activation activation;
  float clamp;  // It limits the gate from above and up from both sides, and is infinity if there is none.
};

}  // namespace fusedops
