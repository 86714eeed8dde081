// rms_norm, add_rms_norm, and the gradients of both.
#include "bindings/checker.h"
#include "bindings/backend.h"

namespace fusedops {

namespace {

// The params that this returns have no result yet.
RmsNormParams check_norm(const Checker& check, Inputs& inputs, const Tensor& x, const OptionalTensor& weight,
                         const OptionalTensor& residual, double eps) {
  check.that(x.dim() >= 1, "x must have shape [..., H], got []");
  check.dtype("x", x, kFloatDtypes);
  const int64_t width = x.sizes().back();
  check.tensor("weight", weight, {width}, "the features of x", kFloatDtypes);
  check.tensor("residual", residual, shape_of(x), "that of x", kFloatDtypes);
  check.that(eps >= 0, "eps must be at least 0, got ", eps);
  return {.rows = row_count(x),
          .width = width,
          .x = inputs.rows(x),
          .weight = inputs.vectors(weight),
          .residual = inputs.rows(residual),
          .eps = static_cast<float>(eps)};
}

Tensor rms_norm(const Tensor& x, const OptionalTensor& weight, const OptionalTensor& residual, double eps,
                OptionalScalarType out_dtype) {
  const Checker check("rms_norm", "x", x);
  Inputs inputs;
  RmsNormParams p = check_norm(check, inputs, x, weight, residual, eps);
  const Tensor out = allocate(x, shape_of(x), check.out_dtype(out_dtype, dtype_of(residual ? *residual : x)));
  p.out = *rows_in_place(out);
  if (p.out) launch(kernels().rms_norm, p, x);
  return out;
}

std::tuple<Tensor, Tensor> add_rms_norm(const Tensor& x, const OptionalTensor& weight, const Tensor& residual,
                                        double eps, OptionalScalarType out_dtype) {
  const Checker check("add_rms_norm", "x", x);
  Inputs inputs;
  AddRmsNormParams p = {check_norm(check, inputs, x, weight, residual, eps)};
  const Tensor out = allocate(x, shape_of(x), check.out_dtype(out_dtype, dtype_of(x)));
  const Tensor sum = allocate(x, shape_of(x), dtype_of(residual));
  p.out = *rows_in_place(out), p.sum = *rows_in_place(sum);
  if (p.out) launch(kernels().add_rms_norm, p, x);
  return {out, sum};
}

std::tuple<Tensor, Tensor> rms_norm_backward(const Tensor& x, const OptionalTensor& weight, const Tensor& grad,
                                             const OptionalTensor& added_grad, double eps, bool wants_weight_grad) {
  const Checker check("rms_norm_backward", "x", x);
  Inputs inputs;
  const RmsNormParams in = check_norm(check, inputs, x, weight, added_grad, eps);
  check.tensor("grad", grad, shape_of(x), "that of x", kFloatDtypes);
  const Tensor x_grad = allocate(x, shape_of(x), dtype_of(x));
  const int64_t parts = wants_weight_grad ? ceil_div(in.rows, kNormGradRows) : 0;
  const Tensor weight_grads = allocate(x, {parts, in.width}, Dtype::kFloat32);
  const RmsNormBackwardParams p = {in.rows,
                                   in.width,
                                   in.x,
                                   in.weight,
                                   inputs.rows(grad),
                                   in.residual,
                                   in.eps,
                                   *rows_in_place(x_grad),
                                   view_of(weight_grads)};
  if (p.x_grad) launch(kernels().rms_norm_backward, p, x);
  return {x_grad, weight_grads};
}

}  // namespace

FUSEDOPS_KERNELS(m) {
  m.impl("rms_norm", TORCH_BOX(&rms_norm));
  m.impl("add_rms_norm", TORCH_BOX(&add_rms_norm));
  m.impl("rms_norm_backward", TORCH_BOX(&rms_norm_backward));
}

}  // namespace fusedops
