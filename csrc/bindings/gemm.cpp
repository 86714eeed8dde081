// preshuffle_gemm, swiglu_gemm, out_proj_residual and down_proj_writeback: one kernel with four epilogues.
#include "bindings/gemm_operands.h"
#include "bindings/gating.h"
#include "bindings/overlap.h"
#include "bindings/backend.h"

namespace fusedops {

namespace {

constexpr const char* kOutputShape = "the rows of x, the outputs of weight";

Tensor preshuffle_gemm(OptionalScalarType out_dtype, const Tensor& x, const OptionalTensor& x_scale,
                       const OptionalTensor& bias, const Tensor& weight, const OptionalTensor& weight_scale,
                       int64_t format, int64_t n, int64_t k, int64_t group, bool frozen) {
  const Checker check("preshuffle_gemm", "x", x);
  const GemmOperands in = {x, x_scale, bias, weight, weight_scale, format, n, k, group, frozen};
  const GemmParams p = check_operands(check, in);
  const Tensor out = allocate(x, with_last(shape_of(x), p.n), check.out_dtype(out_dtype, in.default_out_dtype()));
  launch_gemm(p, in, std::nullopt, out);
  return out;
}

Tensor swiglu_gemm(int64_t activation, std::optional<double> clamp, OptionalScalarType out_dtype, const Tensor& x,
                   const OptionalTensor& x_scale, const OptionalTensor& bias, const Tensor& weight,
                   const OptionalTensor& weight_scale, int64_t format, int64_t n, int64_t k, int64_t group,
                   bool frozen) {
  const Checker check("swiglu_gemm", "x", x);
  const GemmOperands in = {x, x_scale, bias, weight, weight_scale, format, n, k, group, frozen};
  GemmParams p = check_operands(check, in);
  check.that(p.n % 2 == 0, "weight must have an even N (the gate's rows, then up's), got ", p.n);
  p.swiglu = true;
  p.gating = check_gating(check, activation, clamp);
  const Tensor out =
      allocate(x, with_last(shape_of(x), p.out_width()), check.out_dtype(out_dtype, in.default_out_dtype()));
  launch_gemm(p, in, std::nullopt, out);
  return out;
}

Tensor out_proj_residual(const Tensor& residual, OptionalScalarType out_dtype, const Tensor& x,
                         const OptionalTensor& x_scale, const OptionalTensor& bias, const Tensor& weight,
                         const OptionalTensor& weight_scale, int64_t format, int64_t n, int64_t k, int64_t group,
                         bool frozen) {
  const Checker check("out_proj_residual", "residual", residual);
  const GemmOperands in = {x, x_scale, bias, weight, weight_scale, format, n, k, group, frozen};
  const GemmParams p = check_operands(check, in);
  const Shape shape = with_last(shape_of(x), p.n);
  check.tensor("residual", residual, shape, kOutputShape, kFloatDtypes);
  const Tensor out = allocate(x, shape, check.out_dtype(out_dtype, dtype_of(residual)));
  launch_gemm(p, in, residual, out);
  return out;
}

// Without `residual`, `out` is the residual, and errors call it that.
void down_proj_writeback(Tensor out, const OptionalTensor& residual, const Tensor& x, const OptionalTensor& x_scale,
                         const OptionalTensor& bias, const Tensor& weight, const OptionalTensor& weight_scale,
                         int64_t format, int64_t n, int64_t k, int64_t group, bool frozen) {
  const char* const out_name = residual ? "out" : "residual";
  const Checker check("down_proj_writeback", out_name, out);
  const GemmOperands in = {x, x_scale, bias, weight, weight_scale, format, n, k, group, frozen};
  const GemmParams p = check_operands(check, in);
  const Shape shape = with_last(shape_of(x), p.n);
  check.tensor("residual", residual, shape, kOutputShape, kFloatDtypes);
  check.tensor(out_name, out, shape, kOutputShape, kFloatDtypes);
  check.writable(out_name, out);
  check.apart(out_name, out, {{"x", x}, {"weight", weight}, {"weight", weight_scale}});

  // The epilogue may overwrite the very residual element that it has just read, but no other input.
  const auto clobbers = [&](const OptionalTensor& input) { return input && overlaps(out, *input); };
  if (rows_in_place(out) && !clobbers(residual) && !clobbers(bias) && !clobbers(x_scale)) {
    return launch_gemm(p, in, residual.value_or(out), out);
  }
  const Tensor result = allocate(x, shape, dtype_of(out));
  launch_gemm(p, in, residual.value_or(out), result);
  note_copied();
  torch::stable::copy_(out, result);
}

}  // namespace

FUSEDOPS_TABLE_KERNELS(m) {
  m.impl("preshuffle_gemm", TORCH_BOX(&preshuffle_gemm));
  m.impl("swiglu_gemm", TORCH_BOX(&swiglu_gemm));
  m.impl("out_proj_residual", TORCH_BOX(&out_proj_residual));
  m.impl("down_proj_writeback", TORCH_BOX(&down_proj_writeback));
}

}  // namespace fusedops
