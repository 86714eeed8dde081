// Launches decode and variable-length attention, choosing the kernel that suits the dtypes and the alignment.
#pragma once

#include "gpu/attention/fma.h"
#include "gpu/attention/matrix.h"
#include "gpu/cache_write.h"
#include "gpu/attention/lean.h"

namespace fusedops::gpu {

template <typename T>
void attend_on_matrix_units(const AttentionPlan& plan, const Queue& queue) {
  plan.p.cache.k.dtype == Dtype::kFloat8 ? launch_attention<MatrixAttention<T, true>>(plan, queue)
                                         : launch_attention<MatrixAttention<T, false>>(plan, queue);
}

inline void attention(const AttentionParams& p, const Queue& queue) {
  const AttentionPlan plan = {p};
  const KvCache& cache = p.cache;
  const bool aligned = has_whole_octets(cache.k, 3, cache.head_dim) && has_whole_octets(cache.v, 3, cache.head_dim);
  // The matrix kernel counts keys in 32 bits.
  if (p.q.dtype == Dtype::kFloat32 || !aligned || p.capacity > INT_MAX / 2) {
    return launch_attention<FmaAttention>(plan, queue);
  }
  p.q.dtype == Dtype::kBFloat16 ? attend_on_matrix_units<BFloat16>(plan, queue)
                                : attend_on_matrix_units<Float16>(plan, queue);
}

inline void attention_step(const AttentionStepParams& p, const Queue& queue) {
  if (try_lean_attention_step(p, queue)) return;
  cache_write(p.write, queue);
  attention(p.attend, queue);
}

}  // namespace fusedops::gpu
