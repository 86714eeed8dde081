// Decode and causal attention: both are one plan, on the kernel that suits the dtypes and the alignment.
#pragma once

#include "gpu/attention_fma.h"
#include "gpu/attention_matrix.h"

namespace fusedops::gpu {

template <typename T>
void attend_on_matrix_units(const AttentionPlan& plan, const Queue& queue) {
  plan.p.cache.k.dtype == Dtype::kFloat8 ? launch_attention<MatrixAttention<T, true>>(plan, queue)
                                         : launch_attention<MatrixAttention<T, false>>(plan, queue);
}

inline void attend(AttentionPlan plan, const Queue& queue) {
  const KvCache& cache = plan.p.cache;
  plan.group = plan.p.heads / cache.kv_heads;
  const bool aligned = has_whole_octets(cache.k, 3, cache.head_dim) && has_whole_octets(cache.v, 3, cache.head_dim);
  // The matrix kernel counts keys in 32 bits.
  if (plan.p.q.dtype == Dtype::kFloat32 || !aligned || plan.p.capacity > INT_MAX / 2) {
    return launch_attention<FmaAttention>(plan, queue);
  }
  plan.p.q.dtype == Dtype::kBFloat16 ? attend_on_matrix_units<BFloat16>(plan, queue)
                                     : attend_on_matrix_units<Float16>(plan, queue);
}

inline void decode_attention(const DecodeAttentionParams& p, const Queue& queue) {
  attend({.p = p, .tokens = 1}, queue);
}

inline void causal_attention(const CausalAttentionParams& p, const Queue& queue) {
  DecodeAttentionParams row = {.batch = 1,
                               .heads = p.heads,
                               .capacity = p.start + p.tokens,
                               .q = p.q,
                               .cache = p.cache,
                               .scale = p.scale,
                               .out = p.out};
  row.cache.k.data = p.cache.k.at(p.page).data;
  row.cache.v.data = p.cache.v.at(p.page).data;
  attend({.p = row, .causal = true, .tokens = p.tokens, .start = p.start, .window = p.window}, queue);
}

}  // namespace fusedops::gpu
