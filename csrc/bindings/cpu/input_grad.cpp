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

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedops_runtime, m) {
  m.def("input_grad(Tensor grad, Tensor weight, Tensor? weight_scale, int format, int n, int k, int group) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(fusedops_runtime, CompositeExplicitAutograd, m) {
  m.impl("input_grad", TORCH_BOX(&input_grad));
}

}  // namespace fusedops
