// grouped_gemm and grouped_gemm_wgrad
#include "bindings/backend.h"
#include "bindings/gemm_operands.h"

namespace fusedops {

namespace {

View check_group_sizes(const Checker& check, const Tensor& group_sizes, int64_t rows) {
  check.rank("group_sizes", group_sizes, 1, "[groups]");
  check.dtype("group_sizes", group_sizes, kIndexDtypes);
  const View sizes = view_of(group_sizes);
  if (!kChecksIndices) return sizes;
  int64_t total = 0;
  for (int64_t group = 0, groups = group_sizes.size(0); group < groups; ++group) {
    const int64_t size = sizes.index(group);
    check.that(size >= 0 && size <= rows, "group_sizes must be from 0 to ", rows, ", got ", size);
    total += size;
  }
  check.that(total <= rows, "group_sizes must sum to at most ", rows, ", got ", total);
  return sizes;
}

Tensor grouped_gemm(const Tensor& group_sizes, int64_t group_offset, OptionalScalarType out_dtype, const Tensor& x,
                    const OptionalTensor& x_scale, const OptionalTensor& bias, const Tensor& weight,
                    const OptionalTensor& weight_scale, int64_t format, int64_t n, int64_t k, int64_t group,
                    bool frozen) {
  const Checker check("grouped_gemm", "group_sizes", group_sizes);
  const GemmOperands in = {x, x_scale, bias, weight, weight_scale, format, n, k, group, frozen};
  check.rank("x", x, 2, "[M, K]");
  GemmParams p = check_operands(check, in, true);
  p.groups = {check_group_sizes(check, group_sizes, p.m), group_sizes.numel(), group_offset, weight.size(0)};
  check.that(group_offset >= 0, "group_offset must be at least 0, got ", group_offset);
  const uint64_t needed = static_cast<uint64_t>(group_offset) + p.groups.weights;
  check.that(std::cmp_greater_equal(p.groups.count, needed), "group_sizes must have at least ", needed,
             " groups (group_offset + G), got ", p.groups.count);
  const Dtype dtype = check.out_dtype(out_dtype, in.default_out_dtype());
  const Tensor out = allocate(x, {p.m, p.n}, dtype);
  launch_gemm(p, in, std::nullopt, out);
  return out;
}

Tensor grouped_gemm_wgrad(const Tensor& x, const Tensor& grad, const Tensor& group_sizes,
                          OptionalScalarType out_dtype) {
  const Checker check("grouped_gemm_wgrad", "x", x);
  check.rank("x", x, 2, "[M, K]");
  const Dtype dtype = check.dtype("x", x, kFloatDtypes);
  check.rank("grad", grad, 2, "[M, N]");
  WgradParams p = {.m = x.size(0), .n = grad.size(1), .k = x.size(1)};
  check.tensor("grad", grad, {p.m, p.n}, "the rows of x", {dtype});
  p.sizes = check_group_sizes(check, group_sizes, p.m);
  p.groups = group_sizes.numel();

  const Tensor out = allocate(x, {p.groups, p.n, p.k}, check.out_dtype(out_dtype, dtype));
  if (out.numel() == 0) return out;
  Inputs inputs;
  p.x = inputs.vectors(x);
  p.grad = inputs.vectors(grad);
  p.out = view_of(out);
  launch(kernels().wgrad, p, x);
  return out;
}

}  // namespace

FUSEDOPS_TABLE_KERNELS(m) { m.impl("grouped_gemm", TORCH_BOX(&grouped_gemm)); }
FUSEDOPS_KERNELS(m) { m.impl("grouped_gemm_wgrad", TORCH_BOX(&grouped_gemm_wgrad)); }

}  // namespace fusedops
