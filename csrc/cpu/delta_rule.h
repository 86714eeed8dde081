// The gated delta rule: token by token where there are few, and otherwise by chunks.

constexpr int64_t kLeastChunkTokens = 8;  // A chunk costs the same however few of its tokens are used.

// Some of a head's value features. The recurrence of each is independent of the others'.
struct StateColumns {
  int64_t head, first, count;
};

// One token. `source` may be `target`, so a state in memory is read from there once and written once.
inline void delta_step(const DeltaRuleParams& p, int64_t token, StateColumns columns, Matrix source, Matrix target) {
  alignas(kCacheLine) float q[kMaxDeltaDim], k[kMaxDeltaDim], v[kMaxDeltaDim];
  alignas(kCacheLine) float by_query[kMaxDeltaDim] = {}, by_key[kMaxDeltaDim] = {};
  const auto dot = [&](const float* a, const float* b) {
    Vec sum = {};
    for_each_vector(p.key_dim, [&](int64_t i, int lanes)
                                   FUSEDOPS_INLINE_LAMBDA { sum = fma(load(a + i, lanes), load(b + i, lanes), sum); });
    return sum_lanes(sum);
  };
  load_row(q, p.q.at(token, columns.head / p.group()), p.key_dim);
  load_row(k, p.k.at(token, columns.head / p.group()), p.key_dim);
  load_row(v, p.v.at(token, columns.head) + columns.first, columns.count);
  for (float* const x : {q, k}) {
    if (p.normalises) scale_row(x, 1 / std::sqrt(dot(x, x) + kL2NormEps), p.key_dim);
  }
  const Gates gates = gates_of(p, token, columns.head);

  for (int64_t row = 0; row < p.key_dim; ++row) {
    const float* const state = &source(row, 0);
    prefetch_bytes(state + 4 * source.row_stride, columns.count * sizeof(float));
    const Vec query = splat(q[row]), key = splat(k[row]);
    for_each_vector(columns.count, [&](int64_t i, int lanes) FUSEDOPS_INLINE_LAMBDA {
      const Vec values = load(state + i, lanes);
      store(by_query + i, fma(values, query, load(by_query + i)));
      store(by_key + i, fma(values, key, load(by_key + i)));
    });
  }
  // The output needs no pass over the new state, since that is the old one plus k u^T.
  float* const update = v;
  const float overlap = dot(q, k);
  for_each_vector(columns.count, [&](int64_t i, int lanes) FUSEDOPS_INLINE_LAMBDA {
    store(update + i, gates.beta * (load(v + i, lanes) - gates.decay * load(by_key + i)));
    store(by_query + i, p.scale * (gates.decay * load(by_query + i) + overlap * load(update + i)));
  });
  store_row(p.out.at(token, columns.head) + columns.first, by_query, columns.count);
  for (int64_t row = 0; row < p.key_dim; ++row) {
    const float* const old = &source(row, 0);
    float* const updated = &target(row, 0);
    const Vec key = splat(k[row]), decay = splat(gates.decay);
    for_each_vector(columns.count, [&](int64_t i, int lanes) FUSEDOPS_INLINE_LAMBDA {
      store(updated + i, fma(key, load(update + i), decay * load(old + i, lanes)), lanes);
    });
  }
}

inline void delta_sequence(const DeltaRuleParams& p, int64_t row, StateColumns columns) {
  const QuerySpan tokens = p.rows.tokens_of(row);
  const int64_t end = tokens.first + tokens.count;
  const auto out_at = [&](int64_t token) { return p.out.at(token, columns.head) + columns.first; };
  if (row == p.rows.count) {
    for (int64_t t = tokens.first; t < end; ++t) std::memset(out_at(t).data, 0, columns.count * size_of(p.out.dtype));
    return;
  }
  const auto state_in = [&](const View& states, int64_t slot) {
    float* const data = states && slot >= 0 ? &states.get<float>(slot, columns.head) + columns.first : nullptr;
    return Matrix{data, static_cast<int>(states.byte_strides[2] / sizeof(float))};
  };
  const auto rows_of = [](Matrix m) {
    return [=](int i) { return Span{reinterpret_cast<std::byte*>(&m(i, 0)), Dtype::kFloat32}; };
  };
  const auto saved_after = [&](int64_t t) {
    return state_in(p.final, p.rows.writes ? p.rows.write_slot(t) : t == end - 1 ? row : -1);
  };
  const Matrix initial = state_in(p.initial, p.rows.read_slot(row));
  if (tokens.count == 1 && initial.data && saved_after(tokens.first).data) {
    return delta_step(p, tokens.first, columns, initial, saved_after(tokens.first));
  }

  DeltaChunk chunk = {nullptr, DeltaChunk::padded(p.key_dim), DeltaChunk::padded(columns.count)};
  chunk.memory = task_scratch(chunk.floats() + chunk.state_floats());
  const Matrix state = {chunk.memory + chunk.floats(), chunk.value_stride()};
  const auto save = [&](Matrix target) {
    if (target.data) Team::store_rows(state, p.key_dim, columns.count, rows_of(target));
  };
  Team::load_rows(state, chunk.key_dim, chunk.value_dim, initial.data ? p.key_dim : 0, columns.count, rows_of(initial));
  if (tokens.count == 0 && !p.rows.writes) save(state_in(p.final, row));
  for (int64_t first = tokens.first, count; first < end; first += count) {
    // A chunk ends early at a token whose state is saved.
    for (count = 1; count < kDeltaChunk && first + count < end && !saved_after(first + count - 1).data;) ++count;
    if (count < kLeastChunkTokens) {
      for (int64_t i = 0; i < count; ++i) delta_step(p, first + i, columns, state, state);
    } else {
      chunk.load(p, first, count, columns.head, columns.first, columns.count);
      chunk.solve(state);
      chunk.find_outputs(state, p.scale);
      Team::store_rows(chunk.recalled(), count, columns.count, [&](int i) { return out_at(first + i); });
      chunk.advance(state);
    }
    save(saved_after(first + count - 1));
  }
}

inline void delta_rule(const DeltaRuleParams& p) {
  // Cutting a head repeats its products of queries and keys, so that is done only to give each thread a task.
  const int64_t wanted = ceil_div(thread_count(), std::max<int64_t>(p.rows.count * p.heads, 1));
  const int64_t width = round_up(ceil_div(p.value_dim, wanted), 2 * kPanelWidth), parts = ceil_div(p.value_dim, width);
  const int64_t rows = p.rows.count + (p.rows.tokens_of(p.rows.count).count > 0);
  parallel_for(rows * p.heads * parts, 1, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task % parts * width;
      delta_sequence(p, task / parts / p.heads, {task / parts % p.heads, first, std::min(width, p.value_dim - first)});
    }
  });
}

inline void delta_rule_backward(const DeltaRuleBackwardParams& b) {
  const DeltaRuleParams& p = b.rule;
  parallel_for((p.rows.count + 1) * p.key_heads, 1, [&](int64_t begin, int64_t end) {
    Scratch states;  // It grows with the sequence, so it is not kept after the call.
    DeltaBackward backward = {{nullptr, DeltaChunk::padded(p.key_dim), DeltaChunk::padded(p.value_dim)}};
    backward.memory = task_scratch(backward.fixed_floats());
    for (int64_t task = begin; task < end; ++task) {
      const int64_t row = task / p.key_heads, chunks = ceil_div(p.rows.tokens_of(row).count, kDeltaChunk);
      backward.run(b, row, task % p.key_heads, states.reserve(chunks * backward.floats_per_chunk()));
    }
  });
}
