// The gradient of a GEMM's input through a packed weight. fusedops/ops/input_grad.py has what other devices do.
#include "bindings/backend.h"
#include "bindings/gemm_operands.h"

namespace fusedops {

namespace {

Tensor input_grad(const Tensor& grad, const Tensor& weight, const OptionalTensor& weight_scale, int64_t format,
                  int64_t n, int64_t k, int64_t group) {
  const Checker check("input_grad", "grad", grad);
  const OptionalTensor absent;
  const GemmOperands in = {grad, absent, absent, weight, weight_scale, format, n, k, group, true};
  check_packed_weight(check, in);
  check.that(grad.is_cpu() && weight.dim() == 3, "needs one matrix, on the CPU");
  check.rank("grad", grad, 2, "[M, N]");
  check.tensor("grad", grad, {grad.size(0), n}, "N is the outputs of weight", kFloatDtypes);
  const Tensor out = allocate(grad, {grad.size(0), k}, Dtype::kFloat32);
  Inputs inputs;
  GemmParams p = {.m = grad.size(0), .n = n, .k = k, .x = inputs.rows(grad)};
  p.format = static_cast<WeightFormat>(format), p.weight_group = group, p.out = view_of(out);
  view_weight(p, in);
  if (p.out) launch(kernels().input_grad, p, grad);
  return out;
}

// Returns the real values of the inputs [begin, end), as [end - begin, n]. `begin` is a multiple of kDepthAlignment.
Tensor expand_weight(const Tensor& weight, const OptionalTensor& weight_scale, int64_t format, int64_t n, int64_t k,
                     int64_t group, int64_t begin, int64_t end, OptionalScalarType dtype) {
  const Checker check("expand_weight", "weight", weight);
  const OptionalTensor absent;
  const GemmOperands in = {weight, absent, absent, weight, weight_scale, format, n, k, group, true};
  check_packed_weight(check, in);
  check.that(weight.is_cpu() && weight.dim() == 3, "needs one matrix, on the CPU");
  check.that(begin >= 0 && begin % kDepthAlignment == 0 && begin <= end && end <= k, "needs a range of the inputs");
  const int64_t padded_end = round_up(end, kDepthAlignment),
                stride = (ceil_div(n, 2 * kPanelWidth) | 1) * 2 * kPanelWidth;
  Tensor out = allocate(weight, {padded_end - begin, stride}, check.out_dtype(dtype, Dtype::kFloat32));
  GemmParams p = {
      .n = n, .k = k, .format = static_cast<WeightFormat>(format), .weight_group = group, .out = view_of(out)};
  view_weight(p, in);
  if (p.out) launch(kernels().expand_weight, {p, begin, padded_end}, weight);
  out = torch::stable::narrow(out, 0, 0, end - begin);
  return torch::stable::narrow(out, 1, 0, n);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedops_runtime, m) {
  m.def("input_grad(Tensor grad, Tensor weight, Tensor? weight_scale, int format, int n, int k, int group) -> Tensor");
  m.def(
      "expand_weight(Tensor weight, Tensor? weight_scale, int format, int n, int k, int group, int begin, int end, "
      "ScalarType? dtype) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(fusedops_runtime, CompositeExplicitAutograd, m) {
  m.impl("input_grad", TORCH_BOX(&input_grad));
  m.impl("expand_weight", TORCH_BOX(&expand_weight));
}

}  // namespace fusedops
