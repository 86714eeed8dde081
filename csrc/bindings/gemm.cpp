// preshuffle_gemm, out_proj_residual and down_proj_writeback: one kernel with three epilogues.
#include "bindings/checker.h"
#include "bindings/overlap.h"
#include "bindings/recording.h"
#include "cpu/runtime.h"

namespace fusedops {

namespace {

// The arguments that all three ops end with. The last five describe a packed weight.
struct GemmOperands {
  const Tensor& x;
  const OptionalTensor& x_scale;
  const OptionalTensor& bias;
  const Tensor& weight;
  const OptionalTensor& weight_scale;
  int64_t format, n, k, group;
};

constexpr const char* kOutputShape = "the rows of x, the outputs of weight";

bool is_8_bit(Dtype dtype) { return size_of(dtype) == 1; }

// Returns the dtype of the weights that were packed.
Dtype check_packed_weight(const Checker& check, const GemmOperands& in) {
  constexpr struct {
    Dtype dtype;
    int64_t bits;
  } kFormats[] = {{Dtype::kBFloat16, 16}, {Dtype::kFloat16, 16}, {Dtype::kFloat32, 32},
                  {Dtype::kFloat8, 8},    {Dtype::kInt8, 8},     {Dtype::kInt8, 4}};
  const char* const malformed = "weight must be a tensor or a PackedWeight, got malformed packed data";
  check.that(in.format >= 1 && in.format <= std::ssize(kFormats) && in.n >= 0 && in.k >= 0, malformed);
  const auto [dtype, bits] = kFormats[in.format - 1];
  const int64_t panels = ceil_div(in.n, kPanelWidth), depth = round_up(in.k, kDepthAlignment);
  check.that(dtype_of(in.weight) == Dtype::kInt8 && in.weight.is_contiguous() &&
                 shape_of(in.weight) == Shape{panels, depth * kPanelWidth * bits / 8},
             malformed);
  check.that(in.weight_scale.has_value() == (bits <= 8), malformed);
  const bool group_valid =
      in.group == 0 ? bits != 4 : bits <= 8 && (in.group == 32 || in.group == 64 || in.group == 128);
  check.that(group_valid, malformed);
  if (in.weight_scale) {
    const Dtype bits_dtype = dtype_of(*in.weight_scale);
    check.that((bits_dtype == Dtype::kInt32 || (bits_dtype == Dtype::kInt16 && bits == 4)) &&
                   in.weight_scale->is_contiguous() &&
                   shape_of(*in.weight_scale) == Shape{panels, in.group ? ceil_div(in.k, in.group) : 1, kPanelWidth},
               malformed);
  }
  return dtype;
}

// Returns the inputs that share a scale.
int64_t check_x_scale(const Checker& check, const GemmOperands& in, int64_t k) {
  const Dtype x_dtype = dtype_of(in.x);
  if (!is_8_bit(x_dtype)) {
    check.that(!in.x_scale, "x_scale must be None unless x is 8-bit, got x of ", name_of(x_dtype));
    return 0;
  }
  check.that(in.x_scale.has_value(), "x_scale must be given for x of ", name_of(x_dtype), ", got None");
  check.dtype("x_scale", *in.x_scale, {Dtype::kFloat32});
  const Shape given = shape_of(*in.x_scale), per_row = with_last(shape_of(in.x), 1);
  if (given == per_row) return k;
  for (const int64_t group : {128, 32}) {
    if (given == with_last(per_row, ceil_div(k, group))) return group;
  }
  check.that(false, "x_scale must have shape ", per_row, ", or one scale for each 32 or 128 of the ", k,
             " inputs, got ", given);
  return 0;
}

// Checks the operands. The params it returns hold no views yet.
GemmParams check_operands(const Checker& check, const GemmOperands& in) {
  GemmParams p = {};
  check.that(in.x.dim() >= 1, "x must have shape [..., K], got []");
  const Dtype x_dtype =
      check.dtype("x", in.x, {Dtype::kBFloat16, Dtype::kFloat16, Dtype::kFloat32, Dtype::kFloat8, Dtype::kInt8});
  p.format = static_cast<WeightFormat>(in.format);
  const bool plain = p.format == WeightFormat::kPlain;
  if (plain) check.rank("weight", in.weight, 2, "[N, K]");
  const Dtype weight_dtype = plain ? check.dtype("weight", in.weight, kFloatDtypes) : check_packed_weight(check, in);
  p.m = row_count(in.x);
  p.n = plain ? in.weight.size(0) : in.n;
  p.k = plain ? in.weight.size(1) : in.k;
  p.weight_group = in.group;
  check.shape("x", in.x, with_last(shape_of(in.x), p.k), "K is the inputs of weight");
  if (!is_8_bit(x_dtype) && !is_8_bit(weight_dtype) && x_dtype != weight_dtype) {
    check.that(false, "weight must be ", name_of(x_dtype), ", got ", name_of(weight_dtype));
  }
  p.x_group = check_x_scale(check, in, p.k);
  check.tensor("bias", in.bias, {p.n}, "the outputs of weight", kFloatDtypes);
  return p;
}

// `out` must pass rows_in_place.
void launch_gemm(GemmParams p, const GemmOperands& in, const OptionalTensor& residual, const Tensor& out) {
  if (p.m == 0 || p.n == 0) return;
  Inputs inputs;
  p.x = inputs.rows(in.x);
  p.x_scale = inputs.rows(in.x_scale);
  p.weight = view_of(in.weight);
  if (p.format != WeightFormat::kPlain && in.weight_scale) {
    p.weight_scale = view_of(*in.weight_scale);
    p.weight_scale.dtype = p.weight_scale.dtype == Dtype::kInt16 ? Dtype::kBFloat16 : Dtype::kFloat32;
  }
  p.bias = inputs.vectors(in.bias);
  p.residual = inputs.rows(residual);
  p.out = *rows_in_place(out);
  launch(cpu::kernels().gemm, p);
}

Tensor preshuffle_gemm(OptionalScalarType out_dtype, const Tensor& x, const OptionalTensor& x_scale,
                       const OptionalTensor& bias, const Tensor& weight, const OptionalTensor& weight_scale,
                       int64_t format, int64_t n, int64_t k, int64_t group) {
  const Checker check("preshuffle_gemm");
  const GemmOperands in = {x, x_scale, bias, weight, weight_scale, format, n, k, group};
  const GemmParams p = check_operands(check, in);
  const Dtype dtype = check.out_dtype(out_dtype, is_8_bit(dtype_of(x)) ? Dtype::kBFloat16 : dtype_of(x));
  const Tensor out = allocate(x, with_last(shape_of(x), p.n), dtype);
  launch_gemm(p, in, std::nullopt, out);
  return out;
}

Tensor out_proj_residual(const Tensor& residual, OptionalScalarType out_dtype, const Tensor& x,
                         const OptionalTensor& x_scale, const OptionalTensor& bias, const Tensor& weight,
                         const OptionalTensor& weight_scale, int64_t format, int64_t n, int64_t k, int64_t group) {
  const Checker check("out_proj_residual");
  const GemmOperands in = {x, x_scale, bias, weight, weight_scale, format, n, k, group};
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
                         int64_t format, int64_t n, int64_t k, int64_t group) {
  const Checker check("down_proj_writeback");
  const GemmOperands in = {x, x_scale, bias, weight, weight_scale, format, n, k, group};
  const GemmParams p = check_operands(check, in);
  const Shape shape = with_last(shape_of(x), p.n);
  const char* const out_name = residual ? "out" : "residual";
  check.tensor("residual", residual, shape, kOutputShape, kFloatDtypes);
  check.tensor(out_name, out, shape, kOutputShape, kFloatDtypes);
  check.writable(out_name, out);
  check.apart(out_name, out, "x", x);
  check.apart(out_name, out, "weight", weight);

  // The epilogue may overwrite the very residual element that it has just read, but no other input.
  const auto clobbers = [&](const OptionalTensor& input) { return input && overlaps(out, *input); };
  if (rows_in_place(out) && !clobbers(residual) && !clobbers(bias) && !clobbers(x_scale)) {
    return launch_gemm(p, in, residual.value_or(out), out);
  }
  const Tensor result = allocate(x, shape, dtype_of(out));
  launch_gemm(p, in, residual.value_or(out), result);
  note_unrecorded_work();
  torch::stable::copy_(out, result);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fusedops, CPU, m) {
  m.impl("preshuffle_gemm", TORCH_BOX(&preshuffle_gemm));
  m.impl("out_proj_residual", TORCH_BOX(&out_proj_residual));
  m.impl("down_proj_writeback", TORCH_BOX(&down_proj_writeback));
}

}  // namespace fusedops
