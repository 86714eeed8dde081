// rms_norm
#include "bindings/checker.h"
#include "bindings/backend.h"

namespace fusedops {

namespace {

Tensor rms_norm(const Tensor& x, const OptionalTensor& weight, const OptionalTensor& residual, double eps,
                OptionalScalarType out_dtype) {
  const Checker check("rms_norm", "x", x);
  check.that(x.dim() >= 1, "x must have shape [..., H], got []");
  const Dtype dtype = check.dtype("x", x, kFloatDtypes);
  const int64_t width = x.sizes().back();
  check.tensor("weight", weight, {width}, "the features of x", kFloatDtypes);
  check.tensor("residual", residual, shape_of(x), "that of x", kFloatDtypes);
  check.that(eps >= 0, "eps must be at least 0, got ", eps);

  const Tensor out = allocate(x, shape_of(x), check.out_dtype(out_dtype, residual ? dtype_of(*residual) : dtype));
  if (x.numel() == 0) return out;
  Inputs inputs;
  const RmsNormParams p = {.rows = row_count(x),
                           .width = width,
                           .x = inputs.rows(x),
                           .weight = inputs.vectors(weight),
                           .out = *rows_in_place(out),
                           .residual = inputs.rows(residual),
                           .eps = static_cast<float>(eps)};
  launch(kernels().rms_norm, p, x);
  return out;
}

}  // namespace

FUSEDOPS_KERNELS(m) { m.impl("rms_norm", TORCH_BOX(&rms_norm)); }

}  // namespace fusedops
