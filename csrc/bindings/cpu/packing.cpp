// Fills some panels of a packed weight, and their scales. fusedops/weights/filling.py has what other devices do.
#include "cpu/packing/packing.h"

#include "bindings/checker.h"

namespace fusedops {

namespace {

// Checks what the three ops share, given that `rows` has two dimensions and stands for `k` inputs.
cpu::packing::Params packing_params(const Checker& check, Inputs& inputs, const Tensor& rows, const Tensor& panels,
                                    WeightFormat format, int64_t k) {
  const FormatTraits traits = traits_of(format);
  check.that(rows.is_cpu() && traits.bits > 0, "needs CPU tensors and a packed format");
  const int64_t n = rows.size(0), words = round_up(k, kDepthAlignment) * traits.bits / 8 / traits.cpu_word_bytes;
  check.tensor("panels", panels, {ceil_div(n, kPanelWidth), words, kPanelWidth * traits.cpu_word_bytes},
               "the layout of rows", {Dtype::kInt8});
  check.that(n > 0 && k > 0 && panels.is_contiguous(), "needs rows with inputs, and contiguous panels");
  return {.format = format, .n = n, .k = k, .rows = inputs.rows(rows), .panels = view_of(panels)};
}

View scale_lines_view(const Checker& check, const cpu::packing::Params& p, const Tensor& scales, int64_t lines,
                      Dtype dtype) {
  check.tensor("scales", scales, {ceil_div(p.n, kPanelWidth), lines, kPanelWidth}, "the layout of rows", {dtype});
  check.that(scales.is_contiguous(), "needs contiguous scales");
  return view_of(scales);
}

// `rows` holds the bits of the values, as integers of their size.
void pack_values(const Tensor& rows, const Tensor& panels, int64_t format) {
  const Checker check("pack_values", "rows", rows);
  const auto weight_format = static_cast<WeightFormat>(format);
  const int bits = traits_of(weight_format).bits;
  check.rank("rows", rows, 2, "[N, K]");
  check.dtype("rows", rows, {bits == 32 ? Dtype::kInt32 : bits == 16 ? Dtype::kInt16 : Dtype::kInt8});
  Inputs inputs;
  cpu::packing::pack_values(packing_params(check, inputs, rows, panels, weight_format, rows.size(1)));
}

bool pack_quantized(const Tensor& rows, const Tensor& panels, const Tensor& scales, int64_t format, int64_t group) {
  const Checker check("pack_quantized", "rows", rows);
  const auto weight_format = static_cast<WeightFormat>(format);
  const FormatTraits traits = traits_of(weight_format);
  check.rank("rows", rows, 2, "[N, K]");
  check.dtype("rows", rows, kFloatDtypes);
  check.that(!traits.lines.fp16 && traits.allows_group(group) && (group == 0) == (traits.bits == 8),
             "has no quantiser for this format and group");
  Inputs inputs;
  auto p = packing_params(check, inputs, rows, panels, weight_format, rows.size(1));
  p.group = group;
  p.scales = scale_lines_view(check, p, scales, group ? ceil_div(p.k, group) : 1,
                              traits.bf16_scales ? Dtype::kInt16 : Dtype::kInt32);
  return cpu::packing::quantize(p);
}

bool pack_blocks(const Tensor& rows, const Tensor& panels, const Tensor& scales, int64_t format) {
  const Checker check("pack_blocks", "rows", rows);
  const auto weight_format = static_cast<WeightFormat>(format);
  const ScaleLines lines = traits_of(weight_format).lines;
  check.rank("rows", rows, 2, "[N, bytes]");
  check.dtype("rows", rows, {Dtype::kInt8});
  const int64_t bytes = cpu::packing::block_bytes(weight_format), blocks = rows.size(1) / bytes;
  check.that(lines.fp16 && rows.size(1) % bytes == 0, "needs whole blocks of one of GGUF's formats");
  const int group = lines.multipliers ? 256 : 32;
  Inputs inputs;
  auto p = packing_params(check, inputs, rows, panels, weight_format, blocks * group);
  p.group = group;
  p.scales = scale_lines_view(check, p, scales, blocks * lines.per_group(group), Dtype::kInt16);
  return cpu::packing::pack_blocks(p);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedops_runtime, m) {
  m.def("pack_values(Tensor rows, Tensor(a!) panels, int format) -> ()");
  m.def("pack_quantized(Tensor rows, Tensor(a!) panels, Tensor(b!) scales, int format, int group) -> bool");
  m.def("pack_blocks(Tensor rows, Tensor(a!) panels, Tensor(b!) scales, int format) -> bool");
}

STABLE_TORCH_LIBRARY_IMPL(fusedops_runtime, CompositeExplicitAutograd, m) {
  m.impl("pack_values", TORCH_BOX(&pack_values));
  m.impl("pack_quantized", TORCH_BOX(&pack_quantized));
  m.impl("pack_blocks", TORCH_BOX(&pack_blocks));
}

}  // namespace fusedops
