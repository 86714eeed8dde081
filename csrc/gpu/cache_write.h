// qk_norm_rope_cache: normalises and rotates each head of q and k, and stores k and v in the cache.
#pragma once

#include "gpu/cache_write_lean.h"
#include "gpu/rms_norm.h"
#include "gpu/rope.h"

namespace fusedops::gpu {

struct CacheWrite {
  static constexpr int kThreads = kBlockThreads;
  // With a head of 128 features, each of these lanes rotates one piece.
  static constexpr int kHeadLanes = 8;

  CacheWriteParams p;

  constexpr int64_t heads() const { return p.heads + 2 * p.cache.kv_heads; }

  FUSEDOPS_DEVICE void run(int64_t block) const {
    const KvCache& cache = p.cache;
    int64_t token = grid_thread(block);
    const int64_t member = take(token, kHeadLanes), index = take(token, heads());
    const bool is_q = index < p.heads, is_v = index >= p.heads + cache.kv_heads;
    const int64_t head = is_q ? index : index - p.heads - is_v * cache.kv_heads;
    const Span source = is_q ? p.q.at(token, head) : is_v ? p.v.at(token, head) : p.k.at(token, head);
    const Span weight = is_q ? p.q_weight.at() : is_v ? Span{} : p.k_weight.at();

    float squares = 0;
    if (token < p.tokens && weight.data) {
      for (int64_t column = member * kOctet; column < cache.head_dim; column += kHeadLanes * kOctet) {
        const Octet values = load(source + column, cache.head_dim - column);
        squares += dot(values, values);
      }
    }
    const float factor = inverse_rms(sum_lanes(squares, kHeadLanes), cache.head_dim, p.eps);
    if (token >= p.tokens) return;

    Span target = p.q_out.at(token, head);
    float divisor = 1;
    if (!is_q) {
      int64_t page = p.slots.index(token);
      if (page < 0 || page >= cache.pages * cache.page_size) return;
      const int64_t offset = take(page, cache.page_size);
      target = is_v ? cache.v.at(page, head, offset) : cache.k.at(page, head, offset);
      divisor = is_v ? cache.v_scale.scalar_or(1) : cache.k_scale.scalar_or(1);
    }
    const int64_t position = p.positions ? clamped(p.positions.index(token), 0, p.table_rows - 1) : token;
    for (int64_t i = member; i < HeadPiece::per_head(p.rotary, cache.head_dim); i += kHeadLanes) {
      const HeadPiece piece(p.rotary, cache.head_dim, i);
      Octet values[2], weights[2];
      piece.load_from(source, values);
      if (weight.data) {
        piece.load_from(weight, weights);
        values[0] = values[0] * factor * weights[0];
        values[1] = values[1] * factor * weights[1];
      }
      if (piece.rotates && !is_v && p.table_rows > 0) Rotation(p.rotary, piece, 0, position).apply(values);
      if (divisor != 1) {  // A product with the inverse would round some values to the neighbouring code.
        values[0] = values[0] / divisor;
        values[1] = values[1] / divisor;
      }
      piece.store_to<kAnyDtype>(target, values);
    }
  }
};

inline void cache_write(const CacheWriteParams& p, const Queue& queue) {
  if (try_lean_cache_write(p, queue)) return;
  const CacheWrite kernel = {p};
  launch_threads(queue, kernel, p.tokens * kernel.heads() * CacheWrite::kHeadLanes);
}

}  // namespace fusedops::gpu
