// qk_norm_rope_cache: normalises and rotates each head of q and k, and stores k and v in the cache.

inline void store_in_cache(Span slot, float* head, int64_t head_dim, const View& scale) {
  if (scale) {
    // A product with the inverse would round some values to the neighbouring code.
    for_each_vector(head_dim, [&](int64_t i, int lanes) FUSEDOPS_INLINE_LAMBDA {
      store(head + i, load(head + i, lanes) / scale.get<float>(), lanes);
    });
  }
  store_row(slot, head, head_dim);
}

inline void cache_write(const CacheWriteParams& p) {
  const KvCache& cache = p.cache;
  const int64_t head_dim = cache.head_dim;
  float* const weights = call_scratch(2 * head_dim);
  const float* q_weight = widen_weight(weights, p.q_weight, head_dim);
  const float* k_weight = widen_weight(weights + head_dim, p.k_weight, head_dim);

  parallel_for(p.tokens, grain_for(p.heads * head_dim), [&](int64_t begin, int64_t end) {
    float* const head = task_scratch(head_dim + Rotation::floats(p.rotary));
    const Rotation rotation(p.rotary, head + head_dim);
    const auto load_rotated = [&](Span source, const float* weight) {
      load_row(head, source, head_dim);
      if (weight) normalize(head, weight, head, head_dim, p.eps);
      rotation.apply(head, head, head_dim);
    };

    for (int64_t token = begin; token < end; ++token) {
      rotation.set_position(0, p.positions ? p.positions.index(token) : token);
      for (int64_t h = 0; h < p.heads; ++h) {
        load_rotated(p.q.at(token, h), q_weight);
        store_row(p.q_out.at(token, h), head, head_dim);
      }
      const int64_t slot = p.slots.index(token);
      if (slot < 0) continue;
      const int64_t page = slot / cache.page_size, offset = slot % cache.page_size;
      for (int64_t h = 0; h < cache.kv_heads; ++h) {
        load_rotated(p.k.at(token, h), k_weight);
        store_in_cache(cache.k.at(page, h, offset), head, head_dim, cache.k_scale);
        load_row(head, p.v.at(token, h), head_dim);
        store_in_cache(cache.v.at(page, h, offset), head, head_dim, cache.v_scale);
      }
    }
  });
}
