#include "bindings/gemm_operands.h"

#include "bindings/backend.h"

namespace fusedops {

namespace {

#ifdef FUSEDOPS_GPU
constexpr bool kTakesFp8Rows = true;
#else
constexpr bool kTakesFp8Rows = false;
#endif

bool is_8_bit(Dtype dtype) { return size_of(dtype) == 1; }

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

// Takes the leading dimension off the view of a grouped weight, and returns its stride.
int64_t drop_groups(View& view) {
  const auto [groups, rows, columns] = view.byte_strides;
  view = {view.data, view.dtype, {rows, columns}};
  return groups;
}

}  // namespace

Dtype check_packed_weight(const Checker& check, const GemmOperands& in) {
  const char* const malformed = "weight must be a tensor or a PackedWeight, got malformed packed data";
  check.device("weight", in.weight);
  check.storage("weight", in.weight);
  const auto format = static_cast<WeightFormat>(clamped(in.format, -1, INT32_MAX));
  const FormatTraits traits = traits_of(format);
  check.that(traits.bits > 0 && in.n >= 0 && in.k >= 0 && (in.weight.dim() >= 3 || in.has_fp8_rows()), malformed);
  const Shape groups(in.weight.sizes().begin(), in.weight.sizes().end() - (in.has_fp8_rows() ? 2 : 3));
  const auto holds_panels = [&](const Tensor& tensor, int64_t rows, int64_t width) {
    Shape shape = groups;
    shape.insert(shape.end(), {ceil_div(in.n, kPanelWidth), rows, width});
    return tensor.is_contiguous() && shape_of(tensor) == shape;
  };
  const bool aligned = reinterpret_cast<uintptr_t>(in.weight.data_ptr()) % word_bytes(format) == 0;
  const int64_t words = words_in_row(format, in.k);
  if (in.has_fp8_rows()) {
    // Rows have no padding, so they must end where a packed row would.
    check.that(kTakesFp8Rows && aligned && in.weight.is_contiguous() && shape_of(in.weight) == Shape{in.n, in.k} &&
                   words * word_bytes(format) == in.k,
               malformed);
  } else {
    check.that(dtype_of(in.weight) == Dtype::kInt8 && aligned &&
                   holds_panels(in.weight, words, kPanelWidth * word_bytes(format)),
               malformed);
  }
  check.that(in.weight_scale ? traits.allows_group(in.group) : traits.groups == 0 && in.group == 0, malformed);
  if (in.weight_scale) {
    check.device("weight_scale", *in.weight_scale);
    check.storage("weight_scale", *in.weight_scale);
    const Dtype bits = dtype_of(*in.weight_scale);
    const int64_t lines = in.group ? ceil_div(in.k, in.group) * traits.lines.per_group(in.group) : 1;
    check.that(
        bits == Dtype::kInt32 ? traits.fp32_scales : bits == Dtype::kInt16 && (traits.bf16_scales || traits.lines.fp16),
        malformed);
    check.that(holds_panels(*in.weight_scale, lines, kPanelWidth), malformed);
  }
  return traits.dtype;
}

GemmParams check_operands(const Checker& check, const GemmOperands& in, bool grouped) {
  GemmParams p = {.grouped = grouped, .frozen = in.frozen, .fp8_rows = in.has_fp8_rows()};
  check.that(in.x.dim() >= 1, "x must have shape [..., K], got []");
  const Dtype x_dtype =
      check.dtype("x", in.x, {Dtype::kBFloat16, Dtype::kFloat16, Dtype::kFloat32, Dtype::kFloat8, Dtype::kInt8});
  p.format = static_cast<WeightFormat>(in.format);
  const bool plain = in.format == static_cast<int64_t>(WeightFormat::kPlain);
  Dtype weight_dtype = plain ? Dtype::kOther : check_packed_weight(check, in);
  Shape shape = shape_of(in.weight);
  if (!p.has_rows()) {
    shape.resize(shape.size() - 3);
    shape.insert(shape.end(), {in.n, in.k});
  }
  check.that(std::ssize(shape) == 2 + grouped, "weight must have shape ", grouped ? "[G, N, K]" : "[N, K]", ", got ",
             shape);
  if (plain) weight_dtype = check.dtype("weight", in.weight, kFloatDtypes);
  p.m = row_count(in.x);
  p.n = shape[grouped];
  p.k = shape.back();
  p.weight_group = in.group;
  check.shape("x", in.x, with_last(shape_of(in.x), p.k), "K is the inputs of weight");
  if (!is_8_bit(x_dtype) && !is_8_bit(weight_dtype) && x_dtype != weight_dtype) {
    check.that(false, "weight must be ", name_of(x_dtype), ", got ", name_of(weight_dtype));
  }
  p.x_group = check_x_scale(check, in, p.k);
  check.tensor("bias", in.bias, Shape(shape.begin(), shape.end() - 1), "the outputs of weight", kFloatDtypes);
  return p;
}

void view_weight(GemmParams& p, const GemmOperands& in) {
  const FormatTraits traits = traits_of(p.format);
  p.weight = view_of(in.weight);
  p.scale_lines = traits.lines, p.plane_bits = traits.has_planes() ? traits.gpu_bits() : 0;
  if (p.format != WeightFormat::kPlain && in.weight_scale) {
    p.weight_scale = view_of(*in.weight_scale);
    const Dtype narrow = traits.lines.fp16 ? Dtype::kFloat16 : Dtype::kBFloat16;
    p.weight_scale.dtype = p.weight_scale.dtype == Dtype::kInt16 ? narrow : Dtype::kFloat32;
  }
  if (p.grouped) {
    p.groups.weight_bytes = drop_groups(p.weight);
    p.groups.weight_scale_bytes = drop_groups(p.weight_scale);
  }
}

GemmParams with_views(GemmParams p, Inputs& inputs, const GemmOperands& in, const OptionalTensor& residual,
                      const Tensor& out) {
  p.x = inputs.rows(in.x);
  p.x_scale = inputs.rows(in.x_scale);
  view_weight(p, in);
  p.bias = inputs.vectors(in.bias);
  p.residual = inputs.rows(residual);
  p.out = *rows_in_place(out);
  return p;
}

void launch_gemm(const GemmParams& p, const GemmOperands& in, const OptionalTensor& residual, const Tensor& out) {
  if (p.m == 0 || p.n == 0) return;
  Inputs inputs;
  launch(kernels().gemm, with_views(p, inputs, in, residual, out), out);
}

}  // namespace fusedops
