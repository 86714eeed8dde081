// What the dense and the grouped GEMM share.
#pragma once

#include "bindings/checker.h"

namespace fusedops {

struct GemmOperands {
  const Tensor& x;
  const OptionalTensor& x_scale;
  const OptionalTensor& bias;
  const Tensor& weight;
  const OptionalTensor& weight_scale;
  int64_t format, n, k, group;  // These describe a packed weight, and are 0 for a plain one.
  bool frozen;

  bool has_fp8_rows() const {
    return format == static_cast<int64_t>(WeightFormat::kFloat8) && weight.dim() == 2 &&
           dtype_of(weight) == Dtype::kFloat8;
  }
  Dtype default_out_dtype() const { return size_of(dtype_of(x)) == 1 ? Dtype::kBFloat16 : dtype_of(x); }
};

// Returns the dtype of the values that were packed.
Dtype check_packed_weight(const Checker& check, const GemmOperands& in);

// Fills in the views of the weight and its scales.
void view_weight(GemmParams& p, const GemmOperands& in);

// The params that this returns hold no views yet.
GemmParams check_operands(const Checker& check, const GemmOperands& in, bool grouped = false);

// For these two, `out` must pass rows_in_place. The views that the first fills in last as long as `inputs`.
GemmParams with_views(GemmParams p, Inputs& inputs, const GemmOperands& in, const OptionalTensor& residual,
                      const Tensor& out);
void launch_gemm(const GemmParams& p, const GemmOperands& in, const OptionalTensor& residual, const Tensor& out);

}  // namespace fusedops
