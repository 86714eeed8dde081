// flash_decode_attention, and the causal attention that the models use for prefill.
#include "bindings/kv_cache.h"
#include "bindings/backend.h"

namespace fusedops {

namespace {

KvCache check_query_and_cache(const Checker& check, const Tensor& q, const Tensor& k_cache, const Tensor& v_cache,
                              const OptionalTensor& k_scale, const OptionalTensor& v_scale) {
  check.rank("q", q, 3, "[B, Hq, D]");
  const Dtype dtype = check.dtype("q", q, kFloatDtypes);
  const int64_t head_dim = q.size(2);
  check.that(head_dim >= 1 && head_dim <= kMaxHeadDim, "q must have D from 1 to ", kMaxHeadDim, ", got ", head_dim);
  const KvCache cache = check_kv_cache(check, k_cache, v_cache, k_scale, v_scale, head_dim, {dtype, Dtype::kFloat8});
  check.that(cache.kv_heads > 0 && q.size(1) % cache.kv_heads == 0, "q must have a multiple of the cache's ",
             cache.kv_heads, " heads, got ", q.size(1));
  return cache;
}

float softmax_scale(std::optional<double> scale, int64_t head_dim) {
  return scale.value_or(1 / std::sqrt(static_cast<double>(head_dim)));
}

void check_ranges(const Checker& check, const DecodeAttentionParams& p) {
  const int64_t pages = p.cache.pages;
  for (int64_t row = 0; row < p.batch; ++row) {
    const int64_t begin = p.begin(row), end = p.end(row);
    check.that(end >= 0 && end <= p.capacity, "seq_lens must be from 0 to ", p.capacity, ", got ", end);
    check.that(begin >= 0, "seq_starts must be at least 0, got ", begin);
    if (!p.block_table) continue;
    for (int64_t position = begin; position < end; ++position) {
      if (!p.attends(row, position)) continue;
      const int64_t block = position / p.cache.page_size, page = p.block_table.index(row, block);
      check.that(page >= 0 && page < pages, "block_table must be from 0 to ", pages - 1, ", got ", page);
      position = (block + 1) * p.cache.page_size - 1;
    }
  }
}

std::tuple<Tensor, Tensor> flash_decode_attention(const Tensor& q, const Tensor& k_cache, const Tensor& v_cache,
                                                  const OptionalTensor& k_scale, const OptionalTensor& v_scale,
                                                  const OptionalTensor& seq_lens, const OptionalTensor& seq_starts,
                                                  const OptionalTensor& mask, const OptionalTensor& block_table,
                                                  std::optional<double> scale) {
  const Checker check("flash_decode_attention", "q", q);
  DecodeAttentionParams p = {};
  p.cache = check_query_and_cache(check, q, k_cache, v_cache, k_scale, v_scale);
  p.batch = q.size(0);
  p.heads = q.size(1);
  p.capacity = p.cache.page_size;
  if (block_table) {
    check.rank("block_table", *block_table, 2, "[B, blocks]");
    check.tensor("block_table", block_table, {p.batch, block_table->size(1)}, "B is that of q", kIndexDtypes);
    p.capacity *= block_table->size(1);
  } else {
    check.shape("k_cache", k_cache, {p.batch, p.cache.kv_heads, p.capacity, p.cache.head_dim}, "B is that of q");
  }
  check.tensor("seq_lens", seq_lens, {p.batch}, "the rows of q", kIndexDtypes);
  check.tensor("seq_starts", seq_starts, {p.batch}, "the rows of q", kIndexDtypes);
  check.tensor("mask", mask, {p.batch, p.capacity}, "the rows of q, the positions of the cache", {Dtype::kBool});
  p.seq_lens = view_of(seq_lens);
  p.seq_starts = view_of(seq_starts);
  p.mask = view_of(mask);
  p.block_table = view_of(block_table);
  if (kChecksIndices) check_ranges(check, p);

  const Tensor out = allocate(q, shape_of(q), dtype_of(q));
  const Tensor lse = allocate(q, {p.batch, p.heads}, Dtype::kFloat32);
  if (q.numel() == 0) return {out, lse};
  Inputs inputs;
  p.q = inputs.vectors(q);
  p.scale = softmax_scale(scale, p.cache.head_dim);
  p.out = view_of(out);
  p.lse = view_of(lse);
  launch(kernels().decode_attention, p, q);
  return {out, lse};
}

Tensor causal_attention(const Tensor& q, const Tensor& k_cache, const Tensor& v_cache, const OptionalTensor& k_scale,
                        const OptionalTensor& v_scale, int64_t page, int64_t start, std::optional<int64_t> window) {
  const Checker check("causal_attention", "q", q);
  CausalAttentionParams p = {};
  p.cache = check_query_and_cache(check, q, k_cache, v_cache, k_scale, v_scale);
  p.tokens = q.size(0);
  p.heads = q.size(1);
  check.that(page >= 0 && page < k_cache.size(0), "page must be from 0 to ", k_cache.size(0) - 1, ", got ", page);
  const int64_t last_start = std::min<int64_t>(p.cache.page_size, INT32_MAX) - p.tokens;
  check.that(start >= 0 && start <= last_start, "start must be from 0 to ", last_start, ", got ", start);
  check.that(window.value_or(1) >= 1, "window must be at least 1, got ", window.value_or(1));

  const Tensor out = allocate(q, shape_of(q), dtype_of(q));
  if (q.numel() == 0) return out;
  Inputs inputs;
  p.q = inputs.vectors(q);
  p.out = view_of(out);
  p.page = page;
  p.start = start;
  p.window = std::min<int64_t>(window.value_or(INT32_MAX), INT32_MAX);
  p.scale = softmax_scale(std::nullopt, p.cache.head_dim);
  launch(kernels().causal_attention, p, q);
  return out;
}

}  // namespace

FUSEDOPS_KERNELS(m) {
  m.impl("flash_decode_attention", TORCH_BOX(&flash_decode_attention));
  m.impl("causal_attention", TORCH_BOX(&causal_attention));
}

}  // namespace fusedops
