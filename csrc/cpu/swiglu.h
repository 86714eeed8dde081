// The gated activation and its gradient, with optional FP8 quantisation. Each makes one pass over memory.

inline bool is_padding(const SwigluInputs& p, int64_t row) {
  if (p.experts < 0) return false;
  const auto* ends = reinterpret_cast<const int32_t*>(p.expert_ends.data);
  const int64_t expert = std::upper_bound(ends, ends + p.experts, row) - ends;
  return expert == p.experts || (expert > 0 && row < round_up(ends[expert - 1], p.expert_alignment));
}

inline float row_weight(const SwigluInputs& p, int64_t row) {
  return p.weights ? p.weights.get<float>(row) * p.routed_scale : p.routed_scale;
}

FUSEDOPS_INLINE Vec clamp_gate(Vec gate, Vec limit) { return min(limit, gate); }
FUSEDOPS_INLINE Vec clamp_up(Vec up, Vec limit) { return max(-limit, min(limit, up)); }

// Activation's two formulas, for vectors.
FUSEDOPS_INLINE Vec logit(const Activation& a, Vec gate) {
  return a.cubic == 0 ? gate * a.linear : gate * fma(gate * a.cubic, gate, splat(a.linear));
}

FUSEDOPS_INLINE Vec logit_slope(const Activation& a, Vec gate) {
  return a.cubic == 0 ? splat(a.linear) : fma(gate * (3 * a.cubic), gate, splat(a.linear));
}

template <typename T>
void swiglu_chunk(const T* gate, const T* up, int64_t count, const Gating& gating, float weight, float* y) {
  const auto run = [&](const auto& gate_at, const auto& logit_of, const auto& up_at) FUSEDOPS_INLINE_LAMBDA {
    // Two short loops keep more exponentials in flight than one long one, whose chain fills the scheduler.
    for_each_vector(
        count, [&](int64_t i, int lanes) FUSEDOPS_INLINE_LAMBDA { store(y + i, exp(-logit_of(gate_at(i, lanes)))); });
    for_each_vector(count, [&](int64_t i, int lanes) FUSEDOPS_INLINE_LAMBDA {
      store(y + i, gate_at(i, lanes) / (1 + load(y + i)) * up_at(i, lanes) * weight);
    });
  };
  const auto gate_at = [=](int64_t i, int lanes) FUSEDOPS_INLINE_LAMBDA { return load(gate + i, lanes); };
  const auto up_at = [=](int64_t i, int lanes) FUSEDOPS_INLINE_LAMBDA { return load(up + i, lanes); };
  const Activation a = gating.activation;
  // Plain SiLU has a loop of its own, since clamping alone would take a fifth of the multipliers' time.
  if (gating.clamp == kInfinity && a.linear == 1 && a.cubic == 0 && a.up_offset == 0) {
    return run(gate_at, [](Vec g) FUSEDOPS_INLINE_LAMBDA { return g; }, up_at);
  }
  const Vec limit = splat(gating.clamp);
  run([=](int64_t i, int lanes) FUSEDOPS_INLINE_LAMBDA { return clamp_gate(gate_at(i, lanes), limit); },
      [=](Vec g) FUSEDOPS_INLINE_LAMBDA { return logit(a, g); },
      [=](int64_t i, int lanes) FUSEDOPS_INLINE_LAMBDA { return clamp_up(up_at(i, lanes), limit) + a.up_offset; });
}

template <typename T>
void count_clamped(const T* gate, const T* up, int64_t count, float clamp, int64_t (&counts)[4]) {
  Ints beyond[3] = {};  // A true comparison is -1.
  for_each_vector(count, [&](int64_t i, int lanes) FUSEDOPS_INLINE_LAMBDA {
    const Vec u = load(up + i, lanes);
    beyond[0] -= load(gate + i, lanes) > clamp;
    beyond[1] -= u > clamp;
    beyond[2] -= u < -clamp;
  });
  for (int c = 0; c < 3; ++c) counts[c] += static_cast<int64_t>(sum_lanes(__builtin_convertvector(beyond[c], Vec)));
  counts[3] += count;
}

inline void swiglu_row(const SwigluParams& p, int64_t row, int64_t (&counts)[4]) {
  if (is_padding(p, row)) {
    zero_row(p.out, row, p.width);
    return zero_row(p.quantized, row, p.width);
  }
  alignas(kCacheLine) float y[kChunk];
  for (int64_t column = 0; column < p.width; column += kChunk) {
    const int64_t count = std::min(kChunk, p.width - column);
    const Span gate = p.gate.at(row) + column, up = p.up.at(row) + column;
    prefetch_chunk_ahead(gate);
    prefetch_chunk_ahead(up);
    visit_floats(gate, [&]<typename T>(T* typed_gate) {
      const auto* typed_up = reinterpret_cast<const T*>(up.data);
      swiglu_chunk<T>(typed_gate, typed_up, count, p.gating, row_weight(p, row), y);
      if (p.clamp_counts) count_clamped<T>(typed_gate, typed_up, count, p.gating.clamp, counts);
    });
    p.out ? store_row(p.out.at(row) + column, y, count) : quantize_chunk(p.quantized, row, column, y, count);
  }
}

inline void swiglu(const SwigluParams& p) {
  std::atomic<int64_t> totals[4] = {};
  parallel_for(p.rows, grain_for(2 * p.width), [&](int64_t begin, int64_t end) {
    int64_t counts[4] = {};
    for (int64_t row = begin; row < end; ++row) swiglu_row(p, row, counts);
    for (int c = 0; p.clamp_counts && c < 4; ++c) totals[c] += counts[c];
  });
  for (int c = 0; p.clamp_counts && c < 4; ++c) p.clamp_counts.get<int64_t>(c) = totals[c];
}

// One of the two halves of x, which starts at `half_start`, in real values.
inline void load_backward_input(const SwigluBackwardParams& p, const View& half, int64_t half_start, int64_t row,
                                int64_t column, int64_t count, float* target) {
  prefetch_chunk_ahead(half.at(row) + column);
  load_row(target, half.at(row) + column, count);
  if (!p.x_scales) return;
  const int64_t group = p.quantized.group;
  for (int64_t i = 0; i < count; i += group) {
    scale_row(target + i, p.x_scales.get<float>(row, (half_start + column + i) / group), group);
  }
}

// Turns gate and up into their gradients and grad into y. Returns grad times the unweighted y, summed by lane.
inline Vec swiglu_backward_chunk(float* gate, float* up, float* grad, int64_t count, const Gating& gating,
                                 float weight) {
  const Activation a = gating.activation;
  const Vec limit = splat(gating.clamp);
  alignas(kCacheLine) float exponentials[kChunk];
  for_each_vector(count, [&](int64_t i, int lanes) FUSEDOPS_INLINE_LAMBDA {
    store(exponentials + i, exp(-logit(a, clamp_gate(load(gate + i, lanes), limit))));
  });
  Vec weight_grad = {};
  for_each_vector(count, [&](int64_t i, int lanes) FUSEDOPS_INLINE_LAMBDA {
    const Vec raw_g = load(gate + i, lanes), raw_u = load(up + i, lanes), dy = load(grad + i, lanes);
    const Vec g = clamp_gate(raw_g, limit), u = clamp_up(raw_u, limit) + a.up_offset;
    const Vec denominator = 1 + load(exponentials + i);
    const Vec s = 1 / denominator, t = dy * weight * s, activated = g / denominator * u;
    store(gate + i, raw_g > limit ? Vec{} : t * u * (1 + g * (1 - s) * logit_slope(a, g)));
    store(up + i, abs(raw_u) > limit ? Vec{} : t * g);
    store(grad + i, activated * weight);
    weight_grad = fma(dy, activated, weight_grad);
  });
  return weight_grad;
}

inline void swiglu_backward_row(const SwigluBackwardParams& p, int64_t row, float* up_grad) {
  if (is_padding(p, row)) {
    zero_row(p.x_grad, row, 2 * p.width);
    zero_row(p.quantized, row, 2 * p.width);
    zero_row(p.weights_grad, row, 1);
    return zero_row(p.y, row, p.width);
  }
  alignas(kCacheLine) float gate[kChunk], up[kChunk], grad[kChunk];
  Vec weight_grad = {};
  for (int64_t column = 0; column < p.width; column += kChunk) {
    const int64_t count = std::min(kChunk, p.width - column);
    load_backward_input(p, p.gate, 0, row, column, count, gate);
    load_backward_input(p, p.up, p.width, row, column, count, up);
    prefetch_chunk_ahead(p.grad.at(row) + column);
    load_row(grad, p.grad.at(row) + column, count);
    weight_grad += swiglu_backward_chunk(gate, up, grad, count, p.gating, row_weight(p, row));

    store_row(p.x_grad.at(row) + column, gate, count);
    store_row(p.x_grad.at(row) + p.width + column, up, count);
    if (p.y) store_row(p.y.at(row) + column, grad, count);
    if (p.quantized.codes) {
      quantize_chunk(p.quantized, row, column, gate, count);
      std::copy_n(up, count, up_grad + column);
    }
  }
  // The second half waits for the first, since packed scales must be stored in order.
  for (int64_t column = 0; p.quantized.codes && column < p.width; column += kChunk) {
    quantize_chunk(p.quantized, row, p.width + column, up_grad + column, std::min(kChunk, p.width - column));
  }
  if (p.weights_grad) p.weights_grad.get<float>(row) = p.routed_scale * sum_lanes(weight_grad);
}

inline void swiglu_backward(const SwigluBackwardParams& p) {
  parallel_for(p.rows, grain_for(2 * p.width), [&](int64_t begin, int64_t end) {
    float* const up_grad = task_scratch(p.width);
    for (int64_t row = begin; row < end; ++row) swiglu_backward_row(p, row, up_grad);
  });
}
