// The libraries are reached through the ops of fusedops/native/vendor.py. PyTorch's own schemas for them change between
// releases, and a call from Python survives that where one from here would not.
#include "bindings/gpu/vendor.h"

#include <algorithm>
#include <array>

#include "bindings/backend.h"
#include "bindings/checker.h"

namespace fusedops::vendor {

namespace {

// Expanding a weight writes it and reads it again in 16 bits. For one that has 16 bits already, that pays from about
// 128 rows on an H200. A quantised one is expanded only for prefill, past the largest batch that a graph decodes.
constexpr int64_t kLeastRowsToUnpack = 128, kLeastRowsToExpand = 257;
constexpr int64_t kLeastRowsInPlace = 17;  // The lean kernel has the rest.
// These two are averages, for a group and for a sequence.
constexpr int64_t kLeastGroupRows = 64, kLeastQueries = 128;
constexpr int64_t kMaxGatheredBytes = 1 << 30;

// Mirrors Library in fusedops/native/vendor.py.
enum class Library : int64_t {
  kFloat8Product,
  kGroupedProduct,
  kFlashAttention,
  kFlashAttentionOntoCache,
  kFlashAttentionWithSinks
};

template <typename Result, typename... Arguments>
Result call(const char* op, const Arguments&... arguments) {
  std::array<StableIValue, sizeof...(Arguments)> stack = {torch::stable::detail::from(arguments)...};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(op, "", stack.data(), TORCH_ABI_VERSION));
  if constexpr (!std::is_void_v<Result>) return torch::stable::detail::to<Result>(stack[0]);
}

bool is_available(Library library, const Tensor& like) {
  return call<bool>("fusedops_vendor::is_available", like, static_cast<int64_t>(library));
}

Tensor slice(Tensor matrix, int64_t first_row, int64_t rows, int64_t first_column, int64_t columns) {
  if (rows != matrix.size(0)) matrix = torch::stable::narrow(matrix, 0, first_row, rows);
  return columns == matrix.size(1) ? matrix : torch::stable::narrow(matrix, 1, first_column, columns);
}

// Its rows start on 16-byte boundaries.
Tensor allocate_matrix(const Tensor& like, int64_t rows, int64_t columns, Dtype dtype) {
  return slice(allocate(like, {rows, round_up(columns, 16 / size_of(dtype))}, dtype), 0, rows, 0, columns);
}

bool is_aligned(const Tensor& tensor) {
  return tensor.is_contiguous() && reinterpret_cast<uintptr_t>(tensor.data_ptr()) % 16 == 0;
}

// The dtype in which the library multiplies, or kOther if it should not.
Dtype operand_dtype(const GemmParams& p, const Tensor& x) {
  if (p.format == WeightFormat::kFloat8 && !p.weight_group && p.x.dtype == Dtype::kFloat8 && !p.scales_x_along_k() &&
      p.k % 16 == 0 && p.n % 16 == 0 && is_aligned(x) && is_available(Library::kFloat8Product, x)) {
    return Dtype::kFloat8;
  }
  const Dtype dtype = p.weight_scale && p.x_scale ? Dtype::kBFloat16 : gpu::product_dtype(p);
  // 8-bit x times its scales may lie outside the range of fp16.
  return dtype == Dtype::kFloat32 || (dtype == Dtype::kFloat16 && p.scales_x_along_k()) ? Dtype::kOther : dtype;
}

// The size of equal parts of `count`, where each is a multiple of 16 and at most `most`, as far as that allows.
int64_t part_size(int64_t count, int64_t most) {
  return std::min(count, round_up(ceil_div(count, ceil_div(count, std::max<int64_t>(most / 16, 1) * 16)), 16));
}

}  // namespace

bool multiply(const GemmParams& p, const Tensor& x, const Tensor& weight, const Tensor& out) {
  const bool in_place = p.format == WeightFormat::kPlain;
  const int64_t least_rows = in_place ? kLeastRowsInPlace : p.weight_scale ? kLeastRowsToExpand : kLeastRowsToUnpack;
  if (p.grouped || p.k == 0 || p.m < least_rows) return false;
  const Dtype dtype = operand_dtype(p, x);
  if (dtype == Dtype::kOther) return false;

  const Tensor inputs =
      dtype == p.x.dtype ? torch::stable::reshape(x, {p.m, p.k}) : allocate_matrix(x, p.m, p.k, dtype);
  if (dtype != p.x.dtype) launch(kernels().expand_inputs, {.gemm = p, .scratch = view_of(inputs)}, x);

  // Scales that cover a whole row wait for the fp32 sums, so they cost no accuracy.
  const bool scales_wait = (p.weight_scale && !p.weight_group) || (p.x_scale && !p.scales_x_along_k());
  const bool writes_out =
      !scales_wait && !p.swiglu && !p.bias && !p.residual && (p.out.dtype == Dtype::kFloat32 || p.out.dtype == dtype);
  // The gate and up are the largest sums in a model, so they are rounded here as they are in PyTorch.
  const Dtype sums_dtype = p.swiglu && !scales_wait && p.out.dtype == dtype ? dtype : Dtype::kFloat32;

  const int64_t scratch_bytes = call<int64_t>("fusedops_vendor::scratch_bytes", x);
  const int64_t all_columns = in_place ? p.n : gpu::column_count(p);
  const int64_t most_columns = in_place ? all_columns : part_size(all_columns, scratch_bytes / (p.k * size_of(dtype)));
  const int64_t most_rows = writes_out ? p.m : part_size(p.m, scratch_bytes / (most_columns * size_of(sums_dtype)));
  const Tensor weights = in_place ? weight : allocate_matrix(x, most_columns, p.k, dtype);
  const Tensor sums =
      writes_out ? torch::stable::reshape(out, {p.m, p.n}) : allocate(x, {most_rows, most_columns}, sums_dtype);

  for (int64_t column = 0; column < all_columns; column += most_columns) {
    const int64_t columns = std::min(most_columns, all_columns - column);
    if (!in_place) launch(kernels().expand_weights, {p, 0, 0, column, columns, view_of(weights)}, x);
    for (int64_t row = 0; row < p.m; row += most_rows) {
      const int64_t rows = std::min(most_rows, p.m - row);
      const Tensor target = slice(sums, 0, rows, writes_out ? column : 0, columns);
      call<void>("fusedops_vendor::product", target, slice(inputs, row, rows, 0, p.k),
                 slice(weights, 0, columns, 0, p.k));
      if (!writes_out) launch(kernels().finish_vendor_gemm, {p, row, rows, column, columns, view_of(target)}, x);
    }
  }
  return true;
}

// The library's grouped product takes only bf16 and gives only bf16. Expanding every expert would cost what it saves,
// so packed weights stay with our kernels.
OptionalTensor multiply_grouped(const GemmParams& p, const Tensor& x, const Tensor& weight, Dtype out_dtype) {
  const RowGroups& groups = p.groups;
  if (p.format != WeightFormat::kPlain || dtype_of(x) != Dtype::kBFloat16 || out_dtype != Dtype::kBFloat16 ||
      groups.weights != groups.count || groups.count >= 1024 || weight.numel() == 0 ||
      p.m < kLeastGroupRows * groups.count || p.m > INT32_MAX || p.n % 8 != 0 || p.k % 8 != 0 || !is_aligned(x) ||
      !is_aligned(weight) || !is_available(Library::kGroupedProduct, x)) {
    return std::nullopt;
  }
  const Tensor offsets = allocate(x, {groups.count + 1}, Dtype::kInt32);
  int32_t* const first_offset = &view_of(offsets).get<int32_t>();
  launch(kernels().group_offsets, {groups, p.m, first_offset}, x);
  const Tensor out = call<Tensor>("fusedops_vendor::grouped_product", x, weight, offsets);
  launch(kernels().zero_tail, {view_of(out), p.m, first_offset + groups.count}, x);
  return out;
}

OptionalTensor attend(const AttentionParams& p, const Tensor& q, const OptionalTensor& sinks,
                      const QueryBounds& bounds) {
  const int64_t most_keys = std::min(p.batch * p.capacity, p.tokens + bounds.cached_keys.value_or(INT32_MAX));
  const Library library = sinks                     ? Library::kFlashAttentionWithSinks
                          : bounds.cached_keys == 0 ? Library::kFlashAttention
                                                    : Library::kFlashAttentionOntoCache;
  const Shape shape = {most_keys, p.cache.kv_heads, p.cache.head_dim};
  const Dtype dtype = dtype_of(q);
  if (size_of(dtype) != 2 || !p.cache.k || p.cache.head_dim % 8 != 0 || p.tokens < kLeastQueries * p.batch ||
      shape[0] == 0 || shape[0] > kMaxGatheredBytes / (2 * shape[1] * shape[2] * size_of(dtype)) || !is_aligned(q) ||
      !is_available(library, q)) {
    return std::nullopt;
  }
  const Tensor keys = allocate(q, shape, dtype), values = allocate(q, shape, dtype);
  const Tensor q_offsets = allocate(q, {p.batch + 1}, Dtype::kInt32),
               key_offsets = allocate(q, {p.batch + 1}, Dtype::kInt32);
  const gpu::GatherKeysParams gather = {p,
                                        most_keys,
                                        view_of(keys),
                                        view_of(values),
                                        &view_of(q_offsets).get<int32_t>(),
                                        &view_of(key_offsets).get<int32_t>()};
  launch(kernels().gather_keys, gather, q);
  const Tensor out = call<Tensor>("fusedops_vendor::attention", q, keys, values, q_offsets, key_offsets,
                                  std::min(p.tokens, bounds.max_queries.value_or(p.tokens)), p.capacity, p.most_keys(),
                                  static_cast<double>(p.scale), sinks);
  launch(kernels().zero_tail, {view_of(out), p.tokens, gather.q_offsets + p.batch}, q);
  return out;
}

namespace {

std::tuple<Tensor, Tensor> quantize_rows(const Tensor& x) {
  const Checker check("quantize_rows", "x", x);
  check.rank("x", x, 2, "[M, K]");
  check.dtype("x", x, kFloatDtypes);
  const Tensor codes = allocate(x, shape_of(x), Dtype::kFloat8), scales = allocate(x, {x.size(0), 1}, Dtype::kFloat32);
  Inputs inputs;
  launch(kernels().quantize_rows, {x.size(0), x.size(1), inputs.vectors(x), view_of(codes), view_of(scales)}, x);
  return {codes, scales};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fusedops_vendor, CUDA, m) { m.impl("quantize_rows", TORCH_BOX(&quantize_rows)); }

}  // namespace fusedops::vendor
