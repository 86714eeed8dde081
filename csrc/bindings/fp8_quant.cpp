// fp8_quant
#include "bindings/fp8_quant.h"

#include "bindings/backend.h"

namespace fusedops {

Fp8Tensors allocate_fp8(const Checker& check, const Tensor& x, const Shape& shape, const Fp8Options& options) {
  const auto [group_size, round_scale, column_major, packed] = options;
  check.that(group_size == 32 || group_size == 128, "group_size must be 32 or 128, got ", group_size);
  check.that(!packed || round_scale, "round_scale must be True with packed_ue8m0, got False");
  check.that(!column_major || x.dim() == 2, "x must be 2-D with column_major_scales, got ", x);

  const int64_t groups = ceil_div(shape.back(), group_size);
  const Tensor codes = allocate(x, shape, Dtype::kFloat8);
  const Tensor scales =
      allocate(x, with_last(shape, packed ? ceil_div(groups, 4) : groups), packed ? Dtype::kInt32 : Dtype::kFloat32,
               column_major ? Shape{1, round_up(shape[0], 4)} : Shape{});
  const View scale_rows = column_major ? view_of(scales) : *rows_in_place(scales);
  return {codes, scales, {*rows_in_place(codes), scale_rows, group_size, round_scale}};
}

namespace {

std::tuple<Tensor, Tensor> fp8_quant(const Tensor& x, int64_t group_size, bool round_scale, bool column_major_scales,
                                     bool packed_ue8m0) {
  const Checker check("fp8_quant", "x", x);
  check.that(x.dim() >= 1, "x must have shape [..., H], got []");
  check.dtype("x", x, kFloatDtypes);
  const Fp8Tensors out =
      allocate_fp8(check, x, shape_of(x), {group_size, round_scale, column_major_scales, packed_ue8m0});
  Inputs inputs;
  if (x.numel() > 0) launch(kernels().fp8_quant, {row_count(x), x.sizes().back(), inputs.rows(x), out.views}, x);
  return {out.codes, out.scales};
}

}  // namespace

FUSEDOPS_KERNELS(m) { m.impl("fp8_quant", TORCH_BOX(&fp8_quant)); }

}  // namespace fusedops
