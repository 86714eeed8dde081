// Decides whether the lean kernel takes a decode step's attention, and chooses its splits.
#pragma once

#include <algorithm>
#include <bit>

#include "gpu/attention/lean_kernel.h"

namespace fusedops::gpu {

// Each query head reads its keys anew, so the general kernel, which shares them within a group, wins on large work.
// On an H200 the two are level at about 4,096 keys of one head for each SM, and the lean one loses with 16 heads an SM.
inline bool is_small_attention(const AttentionParams& p, const Queue& queue) {
  const int64_t heads = p.batch * p.heads, sms = multiprocessors(queue);
  return heads <= 8 * sms && heads * p.most_keys() <= 4096 * sms;
}

inline bool fits_lean_attention(const AttentionStepParams& step) {
  const CacheWriteParams& write = step.write;
  const AttentionParams& p = step.attend;
  const KvCache& cache = p.cache;
  const int64_t dim = cache.head_dim;
  const auto is_int32_run = [](const View& view, int dimension) {
    return view.dtype == Dtype::kInt32 && view.byte_strides[dimension] == sizeof(int32_t);
  };
  const auto is_fp32_rows = [](const View& view, std::initializer_list<int64_t> sizes, int64_t width) {
    return !view || (view.dtype == Dtype::kFloat32 && has_lean_rows(view, sizes, width));
  };
  const auto is_lean_cache = [&](const View& side) {
    return has_lean_rows(side, {cache.pages, cache.kv_heads, cache.page_size}, dim);
  };
  const bool shifts_find_pages = std::has_single_bit<uint64_t>(cache.page_size) || p.capacity <= cache.page_size;
  return size_of(p.out.dtype) == 2 && (dim == 64 || dim == 128 || dim == 256) && cache.k && p.block_table &&
         p.capacity <= INT_MAX / 2 && cache.pages * cache.page_size <= INT_MAX && shifts_find_pages &&
         is_lean_cache(cache.k) && is_lean_cache(cache.v) &&
         std::ranges::equal(cache.k.byte_strides, cache.v.byte_strides) &&
         is_fp32_rows(write.q, {p.batch, p.heads + 2 * cache.kv_heads}, dim) && is_fp32_rows(write.q_weight, {}, dim) &&
         is_fp32_rows(write.k_weight, {}, dim) && write.rotary.per_pair &&
         is_fp32_rows(write.rotary.cos, {1, p.batch}, dim / 2) &&
         is_fp32_rows(write.rotary.sin, {1, p.batch}, dim / 2) && is_int32_run(write.slots, 0) &&
         is_int32_run(p.seq_lens, 0) && (!p.sinks || p.sinks.byte_strides[0] == sizeof(float)) &&
         is_int32_run(p.block_table, 1) && p.block_table.offset(p.batch, 0, 0) <= INT_MAX;
}

template <typename T, typename Cache, int HeadDim>
void launch_lean_attention(const AttentionStepParams& step, const Queue& queue) {
  using Kernel = LeanAttention<T, Cache, HeadDim>;
  const CacheWriteParams& write = step.write;
  const AttentionParams& p = step.attend;
  const int64_t heads = p.batch * p.heads;
  const int splits = larger(smaller(p.most_keys() / kLeanSplitKeys, 2 * multiprocessors(queue) / heads), 1);
  const int64_t part_bytes = heads * splits * Kernel::kPartFloats * sizeof(float);
  const Kernel kernel = {
      .q = write.q,
      .k = write.k,
      .v = write.v,
      .q_weight = write.q_weight,
      .k_weight = write.k_weight,
      .cos = table_rows(write.rotary.cos),
      .sin = table_rows(write.rotary.sin),
      .keys = p.cache.k,
      .values = p.cache.v,
      .slots = &write.slots.get<int32_t>(),
      .seq_lens = &p.seq_lens.get<int32_t>(),
      .block_table = &p.block_table.get<int32_t>(),
      .table_stride = static_cast<uint32_t>(p.block_table.byte_strides[0] / sizeof(int32_t)),
      .pages = static_cast<int>(p.cache.pages),
      .page_size = static_cast<int>(p.cache.page_size),
      .page_shift = p.capacity <= p.cache.page_size ? 31 : std::countr_zero<uint64_t>(p.cache.page_size),
      .capacity = static_cast<int>(p.capacity),
      .window = static_cast<int>(p.most_keys()),
      .heads = static_cast<int>(p.heads),
      .group = static_cast<int>(p.heads / p.cache.kv_heads),
      .splits = splits,
      .scale = p.scale,
      .eps = write.eps,
      .sinks = reinterpret_cast<const float*>(p.sinks.data),
      .out = reinterpret_cast<uint16_t*>(p.out.data),
      .parts = splits > 1 ? reinterpret_cast<float*>(queue.workspace(part_bytes)) : nullptr,
      .arrivals = &step.arrivals.get<int>(),
  };
  launch_lean(queue, kernel, splits, p.heads, p.batch);
}

inline bool try_lean_attention_step(const AttentionStepParams& step, const Queue& queue) {
  if (!queue.lean.any) return false;
  if (!is_small_attention(step.attend, queue) || !fits_lean_attention(step)) return false;
  const KvCache& cache = step.attend.cache;
  visit_16_bit(step.attend.out.dtype, [&]<typename T>() {
    const auto launch_for = [&]<typename Cache>() {
      if (cache.head_dim == 64) return launch_lean_attention<T, Cache, 64>(step, queue);
      if (cache.head_dim == 128) return launch_lean_attention<T, Cache, 128>(step, queue);
      launch_lean_attention<T, Cache, 256>(step, queue);
    };
    cache.k.dtype == Dtype::kFloat8 ? launch_for.template operator()<Float8>() : launch_for.template operator()<T>();
  });
  return true;
}

}  // namespace fusedops::gpu
