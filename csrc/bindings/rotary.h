// The check of RoPE's cos and sin tables.
#pragma once

#include "bindings/checker.h"

namespace fusedops {

// The tables must be [positions, W], [1, positions, W] or [batch, positions, W]. Their length is left to the
// caller.
inline Rotary check_rotary(const Checker& check, Inputs& inputs, const Tensor& q, const Tensor& cos, const Tensor& sin,
                           int64_t batch, std::optional<int64_t> rotary_dim, bool interleaved) {
  const int64_t head_dim = q.sizes().back(), dim = rotary_dim.value_or(head_dim);
  check.that(dim >= 0 && dim <= head_dim && dim % 2 == 0, "rotary_dim (by default D) must be even and at most ",
             head_dim, ", got ", dim);
  const bool shared = cos.dim() == 2 || (cos.dim() == 3 && cos.size(0) == 1);
  check.that(shared || (cos.dim() == 3 && cos.size(0) == batch), "cos must have shape [S, W] or [", batch,
             ", S, W], got ", cos);
  const int64_t width = cos.sizes().back();
  check.that(width == dim || 2 * width == dim, "cos must have width ", dim, " (a value per feature) or ", dim / 2,
             " (a value per pair), got ", width);
  const Dtype dtype = check.dtype("cos", cos, {Dtype::kFloat32, dtype_of(q)});
  check.tensor("sin", sin, shape_of(cos), "that of cos", {dtype});

  const auto table = [&](const Tensor& tensor) {
    const View view = inputs.vectors(tensor);
    return View{view.data, view.dtype, {shared ? 0 : view.byte_strides[0], view.byte_strides[tensor.dim() - 2]}};
  };
  return {table(cos), table(sin), dim, width != dim, interleaved};
}

}  // namespace fusedops
