// The four SwiGLU ops. A result that was not asked for is an empty tensor.
#include "bindings/fp8_quant.h"
#include "bindings/backend.h"
#include "bindings/gating.h"

namespace fusedops {

namespace {

// The arguments that all four end with.
struct SwigluOptions {
  const OptionalTensor& weights;
  const OptionalTensor& expert_ends;
  std::optional<double> clamp;
  double routed_scale;
  int64_t expert_alignment, activation;
};

Shape leading_shape(const Tensor& x) { return Shape(x.sizes().begin(), x.sizes().end() - 1); }

void check_expert_ends(const Checker& check, const SwigluInputs& p) {
  int64_t previous = 0;
  for (int64_t expert = 0; expert < p.experts; ++expert) {
    const int64_t end = p.expert_ends.index(expert);
    check.that(end >= previous && end <= p.rows, "expert_ends must not decrease and must be from 0 to ", p.rows,
               ", got ", end);
    previous = end;
  }
}

SwigluInputs check_swiglu_inputs(const Checker& check, Inputs& inputs, const Tensor& x, const OptionalTensor& up,
                                 const SwigluOptions& options, Dtypes x_dtypes) {
  check.that(x.dim() >= 1 && (up || x.sizes().back() % 2 == 0), "x must have shape [..., 2H], got ", x);
  const Dtype dtype = check.dtype("x", x, x_dtypes);
  check.tensor("up", up, shape_of(x), "that of x", {dtype});
  const Gating gating = check_gating(check, options.activation, options.clamp);
  check.tensor("weights", options.weights, leading_shape(x), "the rows of x", {Dtype::kFloat32});
  check.that(options.expert_alignment >= 1, "expert_alignment must be at least 1, got ", options.expert_alignment);
  if (options.expert_ends) {
    check.rank("expert_ends", *options.expert_ends, 1, "[E]");
    check.dtype("expert_ends", *options.expert_ends, {Dtype::kInt32});
  }

  SwigluInputs p = {};
  p.rows = row_count(x);
  p.width = up ? x.sizes().back() : x.sizes().back() / 2;
  p.gate = inputs.rows(x);
  p.up = up ? inputs.rows(*up) : p.gate;
  if (!up) p.up.data += p.width * size_of(dtype);
  p.gating = gating;
  if (options.weights) p.weights = inputs.flat(*options.weights);
  p.routed_scale = options.routed_scale;
  p.expert_ends = inputs.vectors(options.expert_ends);
  p.experts = options.expert_ends ? options.expert_ends->numel() : -1;
  p.expert_alignment = options.expert_alignment;
  if (kChecksIndices) check_expert_ends(check, p);
  return p;
}

// Runs the forward kernel and returns the clamp counts.
Tensor launch_swiglu(SwigluParams p, const Tensor& x, bool count_clamps) {
  const Tensor counts = allocate(x, {count_clamps ? 4 : 0}, Dtype::kInt64);
  p.clamp_counts = view_of(counts);
  launch(kernels().swiglu, p, x);
  return counts;
}

std::tuple<Tensor, Tensor> swiglu(const Tensor& x, const OptionalTensor& up, bool count_clamps,
                                  OptionalScalarType out_dtype, const OptionalTensor& weights,
                                  const OptionalTensor& expert_ends, std::optional<double> clamp, double routed_scale,
                                  int64_t expert_alignment, int64_t activation) {
  const Checker check("swiglu", "x", x);
  Inputs inputs;
  const SwigluOptions options = {weights, expert_ends, clamp, routed_scale, expert_alignment, activation};
  const SwigluInputs in = check_swiglu_inputs(check, inputs, x, up, options, kFloatDtypes);
  const Tensor y = allocate(x, with_last(shape_of(x), in.width), check.out_dtype(out_dtype, dtype_of(x)));
  return {y, launch_swiglu({in, *rows_in_place(y), {}, {}}, x, count_clamps)};
}

std::tuple<Tensor, Tensor, Tensor> swiglu_fp8_quant(const Tensor& x, const OptionalTensor& up, bool count_clamps,
                                                    int64_t group_size, bool round_scale, bool column_major_scales,
                                                    bool packed_ue8m0, const OptionalTensor& weights,
                                                    const OptionalTensor& expert_ends, std::optional<double> clamp,
                                                    double routed_scale, int64_t expert_alignment, int64_t activation) {
  const Checker check("swiglu_fp8_quant", "x", x);
  Inputs inputs;
  const SwigluOptions options = {weights, expert_ends, clamp, routed_scale, expert_alignment, activation};
  const SwigluInputs in = check_swiglu_inputs(check, inputs, x, up, options, kFloatDtypes);
  const Fp8Tensors y = allocate_fp8(check, x, with_last(shape_of(x), in.width),
                                    {group_size, round_scale, column_major_scales, packed_ue8m0});
  return {y.codes, y.scales, launch_swiglu({in, {}, y.views, {}}, x, count_clamps)};
}

// Runs the backward kernel and returns x_grad, weights_grad and y.
std::tuple<Tensor, Tensor, Tensor> launch_swiglu_backward(const Checker& check, SwigluBackwardParams p, const Tensor& x,
                                                          const Tensor& grad, Dtype dtype, bool has_weights,
                                                          bool recompute) {
  const Shape y_shape = with_last(shape_of(x), p.width);
  check.tensor("grad", grad, y_shape, "that of y", kFloatDtypes);
  const Tensor x_grad = allocate(x, with_last(y_shape, 2 * p.width), dtype);
  const Tensor weights_grad = allocate(x, has_weights ? leading_shape(x) : Shape{0}, Dtype::kFloat32);
  const Tensor y = allocate(x, recompute ? y_shape : Shape{0}, dtype);
  Inputs inputs;
  p.grad = inputs.rows(grad);
  p.x_grad = *rows_in_place(x_grad);
  p.weights_grad = inputs.flat(weights_grad);
  p.y = *rows_in_place(y);
  launch(kernels().swiglu_backward, p, x);
  return {x_grad, weights_grad, y};
}

std::tuple<Tensor, Tensor, Tensor> swiglu_backward(const Tensor& x, const OptionalTensor& up, const Tensor& grad,
                                                   bool recompute, const OptionalTensor& weights,
                                                   const OptionalTensor& expert_ends, std::optional<double> clamp,
                                                   double routed_scale, int64_t expert_alignment, int64_t activation) {
  const Checker check("swiglu_backward", "x", x);
  Inputs inputs;
  const SwigluOptions options = {weights, expert_ends, clamp, routed_scale, expert_alignment, activation};
  const SwigluBackwardParams p = {check_swiglu_inputs(check, inputs, x, up, options, kFloatDtypes)};
  return launch_swiglu_backward(check, p, x, grad, dtype_of(x), weights.has_value(), recompute);
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> swiglu_fp8_quant_backward(
    const Tensor& x, const Tensor& x_scales, const Tensor& grad, bool recompute, int64_t group_size, bool round_scale,
    bool column_major_scales, bool packed_ue8m0, const OptionalTensor& weights, const OptionalTensor& expert_ends,
    std::optional<double> clamp, double routed_scale, int64_t expert_alignment, int64_t activation) {
  const Checker check("swiglu_fp8_quant_backward", "x", x);
  Inputs inputs;
  const SwigluOptions options = {weights, expert_ends, clamp, routed_scale, expert_alignment, activation};
  SwigluBackwardParams p = {check_swiglu_inputs(check, inputs, x, std::nullopt, options, {Dtype::kFloat8})};
  const Fp8Tensors quantized =
      allocate_fp8(check, x, shape_of(x), {group_size, round_scale, column_major_scales, packed_ue8m0});
  check.that(p.width % group_size == 0, "x must have H a multiple of group_size ", group_size, ", got ", p.width);
  check.tensor("x_scales", x_scales, with_last(shape_of(x), 2 * p.width / group_size), "one for each group of x",
               {Dtype::kFloat32});
  p.x_scales = inputs.rows(x_scales);
  p.quantized = quantized.views;
  const auto [x_grad, weights_grad, y] =
      launch_swiglu_backward(check, p, x, grad, Dtype::kBFloat16, weights.has_value(), recompute);
  return {x_grad, quantized.codes, quantized.scales, weights_grad, y};
}

}  // namespace

FUSEDOPS_KERNELS(m) {
  m.impl("swiglu", TORCH_BOX(&swiglu));
  m.impl("swiglu_fp8_quant", TORCH_BOX(&swiglu_fp8_quant));
  m.impl("swiglu_backward", TORCH_BOX(&swiglu_backward));
  m.impl("swiglu_fp8_quant_backward", TORCH_BOX(&swiglu_fp8_quant_backward));
}

}  // namespace fusedops
