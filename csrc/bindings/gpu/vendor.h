// Many rows go to the vendor's libraries, which are at the hardware's limit there. Each function here returns nothing,
// or false, if its inputs are for our own kernels. The choice depends on shapes and dtypes alone.
#pragma once

#include "bindings/tensors.h"

namespace fusedops::vendor {

// A dense GEMM into `out`. The params hold views of the same tensors.
bool multiply(const GemmParams& p, const Tensor& x, const Tensor& weight, const Tensor& out);

// The params hold no views but the group sizes.
OptionalTensor multiply_grouped(const GemmParams& p, const Tensor& x, const Tensor& weight, Dtype out_dtype);

// Variable-length attention, where the caller has bounded the lengths and wants no log-sum-exp.
OptionalTensor attend(const AttentionParams& p, const Tensor& q, const OptionalTensor& sinks,
                      const QueryBounds& bounds);

}  // namespace fusedops::vendor
