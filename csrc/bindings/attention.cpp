// flash_decode_attention and flash_varlen_attention
#include "bindings/attention.h"

#include "bindings/kv_cache.h"
#include "bindings/backend.h"

namespace fusedops {

void check_block_table(const Checker& check, AttentionParams& p, const Tensor& k_cache,
                       const OptionalTensor& block_table, const char* why) {
  p.capacity = p.cache.page_size;
  if (block_table) {
    check.rank("block_table", *block_table, 2, "[B, blocks]");
    check.tensor("block_table", block_table, {p.batch, block_table->size(1)}, why, kIndexDtypes);
    p.capacity *= block_table->size(1);
  } else {
    check.shape("k_cache", k_cache, {p.batch, p.cache.kv_heads, p.capacity, p.cache.head_dim}, why);
  }
  p.block_table = view_of(block_table);
}

void check_key_limits(const Checker& check, AttentionParams& p, std::optional<int64_t> window,
                      std::optional<int64_t> max_keys) {
  check.that(window.value_or(1) >= 1, "window must be at least 1, got ", window.value_or(1));
  check.that(max_keys.value_or(0) >= 0, "max_keys must be at least 0, got ", max_keys.value_or(0));
  p.window = window.value_or(INT64_MAX);
  p.capacity = std::min(p.capacity, max_keys.value_or(INT64_MAX));
}

void check_softmax(const Checker& check, AttentionParams& p, std::optional<double> scale, const OptionalTensor& sinks) {
  check.tensor("sinks", sinks, {p.heads}, "the heads of q", {Dtype::kFloat32});
  p.scale = scale.value_or(1 / std::sqrt(static_cast<double>(p.cache.head_dim)));
  p.sinks = view_of(sinks);
}

void check_ranges(const Checker& check, const AttentionParams& p) {
  const int64_t pages = p.cache.pages;
  for (int64_t row = 0; row < p.batch; ++row) {
    const int64_t end = p.end(row), queries = p.queries_of(row).count;
    check.that(end >= 0 && end <= p.capacity, "seq_lens must be from 0 to ", p.capacity, ", got ", end);
    check.that(p.begin(row) >= 0, "seq_starts must be at least 0, got ", p.begin(row));
    check.that(!p.q_starts || queries <= end, "seq_lens must count a row's queries too, got ", end, " for ", queries,
               " queries");
    if (!p.block_table || queries == 0) continue;
    for (int64_t position = std::max(p.begin(row), end - queries + 1 - p.most_keys()); position < end; ++position) {
      if (!p.attends(row, position)) continue;
      const int64_t block = position / p.cache.page_size, page = p.block_table.index(row, block);
      check.that(page >= 0 && page < pages, "block_table must be from 0 to ", pages - 1, ", got ", page);
      position = (block + 1) * p.cache.page_size - 1;
    }
  }
}

namespace {

KvCache check_query_and_cache(const Checker& check, const Tensor& q, const char* layout, const Tensor& k_cache,
                              const Tensor& v_cache, const OptionalTensor& k_scale, const OptionalTensor& v_scale) {
  check.rank("q", q, 3, layout);
  const Dtype dtype = check.dtype("q", q, kFloatDtypes);
  const int64_t head_dim = q.size(2);
  check.that(head_dim >= 1 && head_dim <= kMaxHeadDim, "q must have D from 1 to ", kMaxHeadDim, ", got ", head_dim);
  const KvCache cache = check_kv_cache(check, k_cache, v_cache, k_scale, v_scale, head_dim, {dtype, Dtype::kFloat8});
  check.that(cache.kv_heads > 0 && q.size(1) % cache.kv_heads == 0, "q must have a multiple of the cache's ",
             cache.kv_heads, " heads, got ", q.size(1));
  return cache;
}

// What the host knows of the lengths in a variable-length attention.
struct QueryBounds {
  std::optional<int64_t> max_queries, cached_keys;
};

void check_bounds(const Checker& check, const AttentionParams& p, const QueryBounds& bounds) {
  int64_t longest = 0, cached = 0;
  for (int64_t row = 0; row < p.batch; ++row) {
    const int64_t queries = p.queries_of(row).count;
    longest = std::max(longest, queries), cached += queries ? p.end(row) - queries : 0;
  }
  check.that(bounds.max_queries.value_or(longest) >= longest, "max_queries must be at least ", longest, ", got ",
             bounds.max_queries.value_or(0));
  check.that(bounds.cached_keys.value_or(cached) >= cached, "cached_keys must be at least ", cached, ", got ",
             bounds.cached_keys.value_or(0));
}

// The results are the attended values, and the log-sum-exp or an empty tensor.
using Attended = std::tuple<Tensor, Tensor>;

Attended attend(AttentionParams p, const Tensor& q, bool wants_lse) {
  const Tensor lse = allocate(q, wants_lse ? Shape{p.tokens, p.heads} : Shape{0}, Dtype::kFloat32);
  const Tensor out = allocate(q, shape_of(q), dtype_of(q));
  if (q.numel() == 0) return {out, lse};
  Inputs inputs;
  p.q = inputs.vectors(q);
  p.out = view_of(out);
  p.lse = view_of(lse);
  launch(kernels().attention, p, q);
  return {out, lse};
}

Attended flash_decode_attention(const Tensor& q, const Tensor& k_cache, const Tensor& v_cache,
                                const OptionalTensor& k_scale, const OptionalTensor& v_scale,
                                const OptionalTensor& seq_lens, const OptionalTensor& seq_starts,
                                const OptionalTensor& mask, const OptionalTensor& block_table,
                                std::optional<double> scale, const OptionalTensor& sinks) {
  const Checker check("flash_decode_attention", "q", q);
  AttentionParams p = {};
  p.cache = check_query_and_cache(check, q, "[B, Hq, D]", k_cache, v_cache, k_scale, v_scale);
  p.batch = p.tokens = q.size(0);
  p.heads = q.size(1);
  check_block_table(check, p, k_cache, block_table, "the batch size of q");
  check.tensor("seq_lens", seq_lens, {p.batch}, "the rows of q", kIndexDtypes);
  check.tensor("seq_starts", seq_starts, {p.batch}, "the rows of q", kIndexDtypes);
  check.tensor("mask", mask, {p.batch, p.capacity}, "the rows of q, the positions of the cache", {Dtype::kBool});
  check_softmax(check, p, scale, sinks);
  p.seq_lens = view_of(seq_lens);
  p.seq_starts = view_of(seq_starts);
  p.mask = view_of(mask);
  if (kChecksIndices) check_ranges(check, p);
  return attend(p, q, true);
}

Attended flash_varlen_attention(const Tensor& q, const Tensor& k_cache, const Tensor& v_cache,
                                const OptionalTensor& k_scale, const OptionalTensor& v_scale, const Tensor& q_starts,
                                const Tensor& seq_lens, const OptionalTensor& block_table,
                                std::optional<int64_t> window, std::optional<double> scale,
                                std::optional<int64_t> max_keys, std::optional<int64_t> max_queries,
                                std::optional<int64_t> cached_keys, bool return_lse, const OptionalTensor& sinks) {
  const Checker check("flash_varlen_attention", "q", q);
  AttentionParams p = {};
  p.cache = check_query_and_cache(check, q, "[T, Hq, D]", k_cache, v_cache, k_scale, v_scale);
  check.rank("seq_lens", seq_lens, 1, "[B]");
  check.dtype("seq_lens", seq_lens, kIndexDtypes);
  p.batch = seq_lens.size(0);
  p.tokens = q.size(0);
  p.heads = q.size(1);
  check.tensor("q_starts", q_starts, {p.batch + 1}, "one more than seq_lens", kIndexDtypes);
  check_block_table(check, p, k_cache, block_table, "a row for each of seq_lens");
  check_key_limits(check, p, window, max_keys);
  for (const auto& [name, bound] : {std::pair{"max_queries", max_queries}, {"cached_keys", cached_keys}}) {
    check.that(bound.value_or(0) >= 0, name, " must be at least 0, got ", bound.value_or(0));
  }
  const QueryBounds bounds = {max_queries, cached_keys ? std::min<int64_t>(*cached_keys, INT32_MAX) : cached_keys};
  p.is_prefill = max_queries.value_or(0) > 1;
  p.q_starts = view_of(q_starts);
  check_softmax(check, p, scale, sinks);
  p.seq_lens = view_of(seq_lens);
  if (kChecksIndices) {
    check.starts("q_starts", p.q_starts, p.batch, p.tokens);
    check_ranges(check, p);
    check_bounds(check, p, bounds);
  }
  return attend(p, q, return_lse);
}

}  // namespace

FUSEDOPS_KERNELS(m) { m.impl("flash_decode_attention", TORCH_BOX(&flash_decode_attention)); }
FUSEDOPS_TABLE_KERNELS(m) { m.impl("flash_varlen_attention", TORCH_BOX(&flash_varlen_attention)); }

}  // namespace fusedops
