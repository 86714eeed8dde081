// The arguments that choose how SwiGLU combines a gate and up, alone or in a GEMM.
#pragma once

#include <cmath>

#include "bindings/checker.h"

namespace fusedops {

inline Gating check_gating(const Checker& check, int64_t activation, std::optional<double> clamp) {
  check.that(activation >= 0 && activation < std::ssize(kActivations), "activation must be a known one, got ",
             activation);
  check.that(clamp.value_or(1) > 0, "clamp must be above 0, got ", clamp.value_or(1));
  return {kActivations[activation], static_cast<float>(clamp.value_or(INFINITY))};
}

}  // namespace fusedops
