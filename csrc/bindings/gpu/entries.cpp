// The kernels that the tables in fusedops/gpu/ launch, alone or around a call of the vendor's library. Their schemas
// are in fusedops/gpu/kernels.py. The op that a table serves has checked the arguments.
#include "bindings/attention.h"
#include "bindings/backend.h"
#include "bindings/gating.h"
#include "bindings/gemm_operands.h"
#include "bindings/kv_cache.h"

namespace fusedops {

namespace {

// Makes a kernel of `Launch(params, like, further...)`. Its arguments are the fields of a Gemm, and then the further
// ones.
template <auto Launch, typename... Further>
void on_gemm(const Tensor& out, const OptionalTensor& residual, std::optional<int64_t> activation,
             std::optional<double> clamp, const OptionalTensor& group_sizes, int64_t group_offset, const Tensor& x,
             const OptionalTensor& x_scale, const OptionalTensor& bias, const Tensor& weight,
             const OptionalTensor& weight_scale, int64_t format, int64_t n, int64_t k, int64_t group, bool frozen,
             Further... further) {
  const Checker check("gemm", "x", x);
  const GemmOperands in = {x, x_scale, bias, weight, weight_scale, format, n, k, group, frozen};
  GemmParams p = check_operands(check, in, group_sizes.has_value());
  if (group_sizes) p.groups = {view_of(*group_sizes), group_sizes->numel(), group_offset, weight.size(0)};
  if (activation) p.swiglu = true, p.gating = check_gating(check, *activation, clamp);
  if (p.m == 0 || p.n == 0) return;
  Inputs inputs;
  Launch(with_views(p, inputs, in, residual, out), x, further...);
}

void general_gemm(const GemmParams& p, const Tensor& like) { launch(kernels().gemm, p, like); }

// The launcher lies in a library of its own, which only Hopper loads.
void hopper_gemm(const GemmParams& p, const Tensor& like, int64_t launcher, int height, int warpgroups, int splits,
                 int shared_bytes, int blocks) {
  launch(reinterpret_cast<void (*)(const gpu::HopperGemmParams&, const gpu::Queue&)>(launcher),
         {p, height, warpgroups, splits, shared_bytes, blocks}, like);
}

void expand_inputs(const GemmParams& p, const Tensor& like, const Tensor& inputs) {
  launch(kernels().expand_inputs, {.gemm = p, .scratch = view_of(inputs)}, like);
}

void expand_weights(const GemmParams& p, const Tensor& like, const Tensor& rows, int64_t first_column) {
  launch(kernels().expand_weights, {p, 0, 0, first_column, rows.size(0), view_of(rows)}, like);
}

void finish_gemm(const GemmParams& p, const Tensor& like, const Tensor& sums, int64_t first_row, int64_t first_column) {
  launch(kernels().finish_vendor_gemm, {p, first_row, sums.size(0), first_column, sums.size(1), view_of(sums)}, like);
}

Tensor group_offsets(const Tensor& group_sizes, int64_t rows) {
  const Tensor offsets = allocate(group_sizes, {group_sizes.numel() + 1}, Dtype::kInt32);
  launch(kernels().group_offsets, {{view_of(group_sizes), group_sizes.numel()}, rows, &view_of(offsets).get<int32_t>()},
         offsets);
  return offsets;
}

void zero_tail(const Tensor& rows, const Tensor& offsets) {
  launch(kernels().zero_tail, {view_of(rows), rows.size(0), &view_of(offsets).get<int32_t>(offsets.numel() - 1)}, rows);
}

std::tuple<Tensor, Tensor, Tensor, Tensor> gather_keys(const Tensor& q, const Tensor& k_cache, const Tensor& v_cache,
                                                       const OptionalTensor& k_scale, const OptionalTensor& v_scale,
                                                       const Tensor& q_starts, const Tensor& seq_lens,
                                                       const OptionalTensor& block_table, std::optional<int64_t> window,
                                                       std::optional<int64_t> max_keys, int64_t most_keys) {
  const Checker check("flash_varlen_attention", "q", q);
  const Dtype dtype = dtype_of(q);
  AttentionParams p = {.batch = seq_lens.size(0), .tokens = q.size(0), .heads = q.size(1)};
  p.cache = check_kv_cache(check, k_cache, v_cache, k_scale, v_scale, q.size(2), {dtype, Dtype::kFloat8});
  check_block_table(check, p, k_cache, block_table, "a row for each of seq_lens");
  check_key_limits(check, p, window, max_keys);
  p.q_starts = view_of(q_starts);
  p.seq_lens = view_of(seq_lens);

  const Shape shape = {most_keys, p.cache.kv_heads, p.cache.head_dim};
  const Tensor keys = allocate(q, shape, dtype), values = allocate(q, shape, dtype);
  const Tensor q_offsets = allocate(q, {p.batch + 1}, Dtype::kInt32);
  const Tensor key_offsets = allocate(q, {p.batch + 1}, Dtype::kInt32);
  launch(kernels().gather_keys,
         {p, most_keys, view_of(keys), view_of(values), &view_of(q_offsets).get<int32_t>(),
          &view_of(key_offsets).get<int32_t>()},
         q);
  return {keys, values, q_offsets, key_offsets};
}

std::tuple<Tensor, Tensor> quantize_rows(const Tensor& x) {
  const Checker check("quantize_rows", "x", x);
  check.rank("x", x, 2, "[M, K]");
  check.dtype("x", x, kFloatDtypes);
  const Tensor codes = allocate(x, shape_of(x), Dtype::kFloat8), scales = allocate(x, {x.size(0), 1}, Dtype::kFloat32);
  Inputs inputs;
  launch(kernels().quantize_rows, {x.size(0), x.size(1), inputs.vectors(x), view_of(codes), view_of(scales)}, x);
  return {codes, scales};
}

// TORCH_BOX takes the address of a plain function, so these name the instances.
constexpr auto& boxed_general_gemm = on_gemm<general_gemm>;
constexpr auto& boxed_hopper_gemm = on_gemm<hopper_gemm, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t>;
constexpr auto& boxed_expand_inputs = on_gemm<expand_inputs, Tensor>;
constexpr auto& boxed_expand_weights = on_gemm<expand_weights, Tensor, int64_t>;
constexpr auto& boxed_finish_gemm = on_gemm<finish_gemm, Tensor, int64_t, int64_t>;

}  // namespace

FUSEDOPS_TABLE_KERNELS(m) {
  m.impl("general_gemm", TORCH_BOX(&boxed_general_gemm));
  m.impl("hopper_gemm", TORCH_BOX(&boxed_hopper_gemm));
  m.impl("expand_inputs", TORCH_BOX(&boxed_expand_inputs));
  m.impl("expand_weights", TORCH_BOX(&boxed_expand_weights));
  m.impl("finish_gemm", TORCH_BOX(&boxed_finish_gemm));
  m.impl("group_offsets", TORCH_BOX(&group_offsets));
  m.impl("zero_tail", TORCH_BOX(&zero_tail));
  m.impl("gather_keys", TORCH_BOX(&gather_keys));
  m.impl("quantize_rows", TORCH_BOX(&quantize_rows));
}

}  // namespace fusedops
