// qk_norm_rope_cache for whole heads that rotate in halves, with fp32 tables and norm weights, as the decoder has them.
#pragma once

#include <bit>

#include "gpu/typed_rows.h"

namespace fusedops::gpu {

// A team of lanes has one head of one token, and each lane an octet from each half of it. The head is read only once.
template <typename In, typename T, typename Cache>
struct LeanCacheWrite {
  static constexpr int kThreads = 128, kBlocksPerSm = 4;

  TypedRows<In> q, k, v;
  TypedRows<float> q_weight, k_weight, cos, sin;
  TypedRows<T> q_out;
  TypedRows<Cache> keys, values;
  const int32_t* slots;
  uint32_t slot_count, page_size;
  int heads, kv_heads;
  int team_shift;  // The logarithm of the octets in half a head.
  float inverse_dim, eps;

  FUSEDOPS_DEVICE void run(Grid block) const {
    let_next_kernel_start();
    const int token = block.x, thread = block.y * kThreads + thread_index(), team = 1 << team_shift;
    // Spare teams repeat the last head, since all of a warp's lanes take part in its shuffles.
    const int own_index = thread >> team_shift, index = smaller(own_index, heads + 2 * kv_heads - 1);
    const int first = thread & (team - 1), second = first + team;
    const bool is_q = index < heads, is_v = index >= heads + kv_heads;
    const int head = is_q ? index : index - heads - (is_v ? kv_heads : 0);
    const Stored<In>* const source = is_q   ? &q.at(0, token, head)
                                     : is_v ? &v.at(0, token, head)
                                            : &k.at(0, token, head);
    const Octet* const weight = is_q ? q_weight.data : is_v ? nullptr : k_weight.data;
    wait_for_previous_kernel();

    const Stored<In> stored_low = source[first], stored_high = source[second];
    const Octet cosines = cos.at(first, token), sines = sin.at(first, token);
    const uint32_t slot = slots[token];
    Octet low = widened<In>(stored_low), high = widened<In>(stored_high);
    const float factor = fast_rsqrt(sum_lanes(dot(low, low) + dot(high, high), team) * inverse_dim + eps);
    if (weight) {
      const Octet low_weight = weight[first], high_weight = weight[second];
      low = low * factor * low_weight, high = high * factor * high_weight;
    }
    if (!is_v) {
      const Octet rotated_low = low * cosines + high * sines * -1;
      high = high * cosines + low * sines, low = rotated_low;
    }

    if (own_index != index) return;
    if (is_q) {
      q_out.at(first, token, head) = rounded<T>(low);
      q_out.at(second, token, head) = rounded<T>(high);
    } else if (slot < slot_count) {  // A negative slot is not.
      const uint32_t page = slot / page_size, offset = slot - page * page_size;
      Stored<Cache>* const target = is_v ? &values.at(0, page, head, offset) : &keys.at(0, page, head, offset);
      target[first] = rounded<Cache>(low);
      target[second] = rounded<Cache>(high);
    }
  }
};

inline bool fits_lean_cache_write(const CacheWriteParams& p) {
  const KvCache& cache = p.cache;
  const Rotary& rotary = p.rotary;
  const int64_t dim = cache.head_dim;
  const Dtype dtype = p.q_out.dtype;
  const auto is_fp32_rows = [](const View& view, std::initializer_list<int64_t> sizes, int64_t width) {
    return !view || (view.dtype == Dtype::kFloat32 && has_lean_rows(view, sizes, width));
  };
  const auto fits_heads = [&](const View& view, int64_t heads) { return has_lean_rows(view, {p.tokens, heads}, dim); };
  const auto fits_cache = [&](const View& side) {
    return has_lean_rows(side, {cache.pages, cache.kv_heads, cache.page_size}, dim);
  };
  return p.q && p.k && cache.k && size_of(dtype) == 2 && (p.q.dtype == dtype || p.q.dtype == Dtype::kFloat32) &&
         (cache.k.dtype == dtype || cache.k.dtype == Dtype::kFloat8) && !cache.k_scale && !cache.v_scale &&
         (dim == 64 || dim == 128 || dim == 256) && rotary.dim == dim && rotary.per_pair && !rotary.interleaved &&
         !p.positions && p.slots.dtype == Dtype::kInt32 && p.slots.byte_strides[0] == sizeof(int32_t) &&
         p.tokens <= kMaxBlocks && p.heads + 2 * cache.kv_heads <= kMaxGridHeight &&
         cache.pages * cache.page_size <= INT_MAX && fits_cache(cache.k) && fits_cache(cache.v) &&
         fits_heads(p.q, p.heads) && fits_heads(p.q_out, p.heads) && fits_heads(p.k, cache.kv_heads) &&
         fits_heads(p.v, cache.kv_heads) && is_fp32_rows(p.q_weight, {}, dim) && is_fp32_rows(p.k_weight, {}, dim) &&
         is_fp32_rows(rotary.cos, {1, p.tokens}, dim / 2) && is_fp32_rows(rotary.sin, {1, p.tokens}, dim / 2);
}

template <typename In, typename T, typename Cache>
void launch_lean_cache_write(const CacheWriteParams& p, const Queue& queue) {
  const KvCache& cache = p.cache;
  const LeanCacheWrite<In, T, Cache> kernel = {
      .q = p.q,
      .k = p.k,
      .v = p.v,
      .q_weight = p.q_weight,
      .k_weight = p.k_weight,
      .cos = table_rows(p.rotary.cos),
      .sin = table_rows(p.rotary.sin),
      .q_out = p.q_out,
      .keys = cache.k,
      .values = cache.v,
      .slots = &p.slots.get<int32_t>(),
      .slot_count = static_cast<uint32_t>(cache.pages * cache.page_size),
      .page_size = static_cast<uint32_t>(cache.page_size),
      .heads = static_cast<int>(p.heads),
      .kv_heads = static_cast<int>(cache.kv_heads),
      .team_shift = std::countr_zero<uint64_t>(cache.head_dim / (2 * kOctet)),
      .inverse_dim = 1.0f / cache.head_dim,
      .eps = p.eps,
  };
  launch_lean(queue, kernel, p.tokens, ceil_div((p.heads + 2 * cache.kv_heads) << kernel.team_shift, kernel.kThreads));
}

inline bool try_lean_cache_write(const CacheWriteParams& p, const Queue& queue) {
  if (!queue.lean.any || !queue.lean.cache_write || !fits_lean_cache_write(p)) return false;
  visit_16_bit(p.q_out.dtype, [&]<typename T>() {
    visit_fp32_or<T>(p.q.dtype, [&]<typename In>() {
      p.cache.k.dtype == Dtype::kFloat8 ? launch_lean_cache_write<In, T, Float8>(p, queue)
                                        : launch_lean_cache_write<In, T, T>(p, queue);
    });
  });
  return true;
}

}  // namespace fusedops::gpu
