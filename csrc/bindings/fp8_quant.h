// The outputs of the ops that quantise to FP8.
#pragma once

#include "bindings/checker.h"

namespace fusedops {

struct Fp8Options {
  int64_t group_size;
  bool round_scale, column_major_scales, packed_ue8m0;
};

struct Fp8Tensors {
  Tensor codes, scales;
  Fp8Output views;
};

// Checks the options, and allocates codes of `shape` and their scales on the device of `x`.
Fp8Tensors allocate_fp8(const Checker& check, const Tensor& x, const Shape& shape, const Fp8Options& options);

}  // namespace fusedops
