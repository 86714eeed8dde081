// The rest of a gated delta net: its causal convolution, and its gated norm, which also serves as a plain sigmoid gate.

constexpr int64_t kConvChannels = 512;  // Of one task. Its last tokens stay in L1.

inline void convolve_channels(const CausalConvParams& p, int64_t row, int64_t channel, int64_t count) {
  const QuerySpan tokens = p.rows.tokens_of(row);
  const int64_t slot = row < p.rows.count ? p.rows.read_slot(row) : -1, history = p.taps - 1;
  static constexpr float kZeros[kConvChannels] = {};
  const auto input = [&](int64_t i) -> const float* {
    if (i >= 0) return &p.x.get<float>(tokens.first + i) + channel;
    return slot >= 0 ? &p.state.get<float>(slot, history + i) + channel : kZeros;
  };
  for (int64_t i = 0; i < tokens.count; ++i) {
    float* const out = &p.out.get<float>(tokens.first + i) + channel;
    std::fill_n(out, count, 0.0f);
    if (row == p.rows.count) continue;
    for (int64_t tap = 0; tap < p.taps; ++tap) {
      const float *const x = input(i - history + tap), *const weight = &p.weight.get<float>(tap) + channel;
      for_each_vector(count, [&](int64_t c, int lanes) FUSEDOPS_INLINE_LAMBDA {
        const Vec sum = fma(load(x + c, lanes), load(weight + c, lanes), load(out + c, lanes));
        store(out + c, tap < history ? sum : sum / (1 + exp(-sum)), lanes);
      });
    }
    // Oldest first, so that a state which is shifted in place is read before it is overwritten.
    const int64_t target = p.rows.write_slot(tokens.first + i);
    for (int64_t j = 0; target >= 0 && j < history; ++j) {
      std::copy_n(input(i + 1 - history + j), count, &p.state.get<float>(target, j) + channel);
    }
  }
}

inline void causal_conv(const CausalConvParams& p) {
  const int64_t parts = ceil_div(p.channels, kConvChannels);
  const int64_t grain = grain_for(kConvChannels * p.taps * ceil_div(p.rows.tokens, p.rows.count + 1));
  parallel_for((p.rows.count + 1) * parts, grain, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t channel = task % parts * kConvChannels;
      convolve_channels(p, task / parts, channel, std::min(kConvChannels, p.channels - channel));
    }
  });
}

inline void gate(const GateParams& p) {
  parallel_for(p.tokens * p.heads, grain_for(p.width), [&](int64_t begin, int64_t end) {
    float* const x = task_scratch(p.width);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t token = task / p.heads, head = task % p.heads;
      const float* const gates = &p.gate.get<float>(token, head);
      load_row(x, p.x.at(token, head), p.width);
      if (p.weight) normalize(x, &p.weight.get<float>(), x, p.width, p.eps);
      for_each_vector(p.width, [&](int64_t i, int lanes) FUSEDOPS_INLINE_LAMBDA {
        const Vec g = p.one_gate_a_head ? splat(*gates) : load(gates + i, lanes);
        store(x + i, load(x + i, lanes) * ((p.weight ? g : splat(1)) / (1 + exp(-g))), lanes);
      });
      store_row(p.out.at(token, head), x, p.width);
    }
  });
}

inline void delta_net(const DeltaNetParams& p) {
  delta_rule(p.rule);
  gate(p.norm);
}
