// The check of a KV cache, for the ops that read one and the op that writes one.
#pragma once

#include "bindings/checker.h"

namespace fusedops {

inline KvCache check_kv_cache(const Checker& check, const Tensor& k_cache, const Tensor& v_cache,
                              const OptionalTensor& k_scale, const OptionalTensor& v_scale, int64_t head_dim,
                              Dtypes allowed) {
  check.rank("k_cache", k_cache, 4, "[B, Hkv, S, D] or [pages, Hkv, page_size, D]");
  const Shape shape = shape_of(k_cache);
  check.shape("k_cache", k_cache, with_last(shape, head_dim), "the head size of q");
  const Dtype dtype = check.dtype("k_cache", k_cache, allowed);
  check.tensor("v_cache", v_cache, shape, "that of k_cache", {dtype});

  const auto check_side = [&](const char* side, const Tensor& cache, const OptionalTensor& scale) {
    check.that(head_dim <= 1 || cache.numel() == 0 || cache.stride(3) == 1, side,
               "_cache must have stride 1 in its last dimension, got ", cache.stride(3));
    if (!scale) return;
    const char* const scale_name = *side == 'k' ? "k_scale" : "v_scale";
    check.device(scale_name, *scale);
    check.storage(scale_name, *scale);
    check.that(dtype == Dtype::kFloat8, side, "_scale must be None unless the cache is float8_e4m3fn, got a cache of ",
               name_of(dtype));
    check.that(scale->numel() == 1 && dtype_of(*scale) == Dtype::kFloat32, side,
               "_scale must be one float32 value, got shape ", *scale, " of ", name_of(scale->scalar_type()));
  };
  check_side("k", k_cache, k_scale);
  check_side("v", v_cache, v_scale);
  return {view_of(k_cache), view_of(v_cache), view_of(k_scale), view_of(v_scale),
          shape[1],         shape[2],         head_dim,         shape[0]};
}

inline void check_slots_and_positions(const Checker& check, const CacheWriteParams& p) {
  const int64_t slots = p.cache.pages * p.cache.page_size;
  for (int64_t token = 0; token < p.tokens; ++token) {
    const int64_t slot = p.slots.index(token);
    check.that(slot < slots, "slots must be at most ", slots - 1, ", got ", slot);
    if (!p.positions) continue;
    const int64_t position = p.positions.index(token);
    check.that(position >= 0 && position < p.table_rows, "positions must be from 0 to ", p.table_rows - 1, ", got ",
               position);
  }
}

}  // namespace fusedops
