// The gated delta rule, token by token. A slice of the state stays in L1 while the tokens pass, which costs no more
// arithmetic than the chunked form does. A token's result thus depends on neither its step nor its chunk.

constexpr int64_t kDeltaTokens = 32;  // Prepared at a time.
constexpr int kSliceVectors = std::max(kPanelVectors, 2);
constexpr int64_t kSliceColumns = kSliceVectors * kLanes;

// Some of a head's value features. The recurrence of each is independent of the others'.
struct StateColumns {
  int64_t head, first, count;
};

struct alignas(kCacheLine) DeltaToken {
  float q[kMaxDeltaDim], k[kMaxDeltaDim];
  float v[kMaxDeltaDim];  // Each feature gives way to the output's.
  Gates gates;
  float overlap;

  void load_from(const DeltaRuleParams& p, int64_t token, StateColumns columns) {
    const auto dot = [&](const float* a, const float* b) {
      Vec sum = {};
      for_each_vector(p.key_dim, [&](int64_t i, int lanes) FUSEDOPS_INLINE_LAMBDA {
        sum = fma(load(a + i, lanes), load(b + i, lanes), sum);
      });
      return sum_lanes(sum);
    };
    load_row(q, p.q.at(token, columns.head / p.group()), p.key_dim);
    load_row(k, p.k.at(token, columns.head / p.group()), p.key_dim);
    load_row(v, p.v.at(token, columns.head) + columns.first, columns.count);
    std::fill(v + columns.count, v + round_up(columns.count, kSliceColumns), 0.0f);
    for (float* const x : {q, k}) {
      if (p.normalizes) scale_row(x, 1 / std::sqrt(dot(x, x) + kL2NormEps), p.key_dim);
    }
    gates = gates_of(p, token, columns.head);
    overlap = dot(q, k);
  }

  // Takes what the old state recalls for the query and for the key, and returns the update u. The output needs no pass
  // over the new state, since that is the old one plus k u^T.
  FUSEDOPS_INLINE Vec update(int64_t column, Vec by_query, Vec by_key, float scale) {
    const Vec u = gates.beta * (load(v + column) - gates.decay * by_key);
    store(v + column, scale * (gates.decay * by_query + overlap * u));
    return u;
  }
};

// One token, a row of the state at a time. `source` may be `target`, so a state in memory is read once and written
// once.
inline void delta_step(const DeltaRuleParams& p, int64_t at, StateColumns columns, Matrix source, Matrix target) {
  DeltaToken token;
  token.load_from(p, at, columns);
  alignas(kCacheLine) float by_query[kMaxDeltaDim] = {}, by_key[kMaxDeltaDim] = {}, update[kMaxDeltaDim];
  for (int64_t row = 0; row < p.key_dim; ++row) {
    const float* const state = &source(row, 0);
    prefetch_bytes(state + 4 * source.row_stride, columns.count * sizeof(float));
    const Vec query = splat(token.q[row]), key = splat(token.k[row]);
    for_each_vector(columns.count, [&](int64_t i, int lanes) FUSEDOPS_INLINE_LAMBDA {
      const Vec values = load(state + i, lanes);
      store(by_query + i, fma(values, query, load(by_query + i)));
      store(by_key + i, fma(values, key, load(by_key + i)));
    });
  }
  for (int64_t i = 0; i < columns.count; i += kLanes) {
    store(update + i, token.update(i, load(by_query + i), load(by_key + i), p.scale));
  }
  store_row(p.out.at(at, columns.head) + columns.first, token.v, columns.count);
  for (int64_t row = 0; row < p.key_dim; ++row) {
    const float* const old = &source(row, 0);
    float* const updated = &target(row, 0);
    const Vec key = splat(token.k[row]), decay = splat(token.gates.decay);
    for_each_vector(columns.count, [&](int64_t i, int lanes) FUSEDOPS_INLINE_LAMBDA {
      store(updated + i, fma(key, load(update + i), decay * load(old + i, lanes)), lanes);
    });
  }
}

using SliceRow = Vec[kSliceVectors];

// The same arithmetic for many tokens, on the slice from `column`. One pass updates it and recalls for the next token.
inline void advance_slice(const DeltaRuleParams& p, DeltaToken* tokens, int64_t count, int64_t column,
                          SliceRow* slice) {
  const int64_t rows = p.key_dim;
  SliceRow by_query = {}, by_key = {}, update;
  const auto recall = [&](const DeltaToken& token, int64_t row, int v, Vec values) FUSEDOPS_INLINE_LAMBDA {
    by_query[v] = fma(values, splat(token.q[row]), by_query[v]);
    by_key[v] = fma(values, splat(token.k[row]), by_key[v]);
  };
  for (int64_t row = 0; row < rows; ++row) {
    FUSEDOPS_UNROLL
    for (int v = 0; v < kSliceVectors; ++v) recall(tokens[0], row, v, slice[row][v]);
  }
  for (int64_t t = 0; t < count; ++t) {
    DeltaToken &token = tokens[t], &next = tokens[std::min(t + 1, count - 1)];
    FUSEDOPS_UNROLL
    for (int v = 0; v < kSliceVectors; ++v) {
      update[v] = token.update(column + v * kLanes, by_query[v], by_key[v], p.scale);
      by_query[v] = by_key[v] = Vec{};
    }
    const Vec decay = splat(token.gates.decay);
#pragma GCC unroll 2
    for (int64_t row = 0; row < rows; ++row) {
      SliceRow values;
      FUSEDOPS_UNROLL
      for (int v = 0; v < kSliceVectors; ++v) {
        values[v] = fma(splat(token.k[row]), update[v], decay * slice[row][v]);
        recall(next, row, v, values[v]);
      }
      FUSEDOPS_UNROLL
      for (int v = 0; v < kSliceVectors; ++v) slice[row][v] = values[v];
    }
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
  const auto saved_after = [&](int64_t t) {
    return state_in(p.final, p.rows.writes ? p.rows.write_slot(t) : t == end - 1 ? row : -1);
  };
  const Matrix initial = state_in(p.initial, p.rows.read_slot(row));
  if (tokens.count == 1 && initial.data && saved_after(tokens.first).data) {
    return delta_step(p, tokens.first, columns, initial, saved_after(tokens.first));
  }

  constexpr int64_t kTokenFloats = kDeltaTokens * sizeof(DeltaToken) / sizeof(float);
  const int64_t state_floats = p.key_dim * round_up(columns.count, kSliceColumns);
  float *const scratch = task_scratch(kTokenFloats + state_floats), *const state = scratch + kTokenFloats;
  auto* const prepared = reinterpret_cast<DeltaToken*>(scratch);
  // Calls body(own, outer, count) on each row of each slice, and on its place in a state that is a plain matrix.
  const auto for_each_slice_row = [&](Matrix matrix, const auto& body) {
    for (int64_t i = 0; i < p.key_dim && matrix.data; ++i) {
      for (int64_t c = 0; c < columns.count; c += kSliceColumns) {
        body(state + c * p.key_dim + i * kSliceColumns, &matrix(i, c), std::min(kSliceColumns, columns.count - c));
      }
    }
  };
  const auto save = [&](Matrix target) {
    for_each_slice_row(target, [](float* own, float* outer, int64_t count) { std::copy_n(own, count, outer); });
  };
  std::fill_n(state, state_floats, 0.0f);
  for_each_slice_row(initial, [](float* own, float* outer, int64_t count) { std::copy_n(outer, count, own); });
  if (tokens.count == 0 && !p.rows.writes) save(state_in(p.final, row));

  for (int64_t first = tokens.first, count; first < end; first += count) {
    // A run ends early at a token whose state is saved.
    for (count = 1; count < kDeltaTokens && first + count < end && !saved_after(first + count - 1).data;) ++count;
    for (int64_t t = 0; t < count; ++t) prepared[t].load_from(p, first + t, columns);
    for (int64_t c = 0; c < columns.count; c += kSliceColumns) {
      advance_slice(p, prepared, count, c, reinterpret_cast<SliceRow*>(state + c * p.key_dim));
    }
    for (int64_t t = 0; t < count; ++t) store_row(out_at(first + t), prepared[t].v, columns.count);
    save(saved_after(first + count - 1));
  }
}

inline void delta_rule(const DeltaRuleParams& p) {
  // Splitting a head's value columns computes the products of its queries and keys again, so heads are split only when
  // threads outnumber them.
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
