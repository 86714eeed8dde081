// The gated delta rule on a chunk of tokens at a time, as matrix products. The CPU and the GPUs share this file.
//
// With S the state before the chunk, K and Q its keys and queries, and D[i][j] the decay from token j to token i:
//
//   errors   E = V - from_start * (K S) - (K K^T * D, below the diagonal) U,   updates U = beta * E
//   outputs  O = from_start * (Q S) + (Q K^T * D) U
//   state    S = from_start[last] * S + K^T (to_end * U)
//
// Decays are products of each token's own, never quotients, so a very negative g costs no accuracy.
//
// It is included inside the backend's namespace, after its `Team`: the threads that work on one head together. Each of
// a team's calls ends with a barrier. `Team::Lanes` is what one thread computes at once: a vector, or on a GPU a float.

constexpr int kDeltaChunk = 32;

struct Gates {
  float decay, beta;
};

// A decay below this counts as zero, which keeps the products clear of subnormals.
FUSEDOPS_TEAM float flushed(float decay) { return decay < 0x1p-64f ? 0 : decay; }

// From a layer's projections: decay = exp(-exp(a_log) * softplus(a + dt_bias)), and beta = sigmoid(b).
FUSEDOPS_TEAM Gates activated_gates(float a, float b, float a_log, float dt_bias) {
  const float x = a + dt_bias, small = Team::exp(x < 0 ? x : -x);
  const float log1p =
      small < 0.03f ? small * (1 - small * (0.5f - small * (1.0f / 3 - small * 0.25f))) : Team::log(1 + small);
  return {flushed(Team::exp(-Team::exp(a_log) * (larger(x, 0) + log1p))), 1 / (1 + Team::exp(-b))};
}

FUSEDOPS_TEAM Gates gates_of(const DeltaRuleParams& p, int64_t token, int64_t head) {
  const float g = Team::load_one(p.g.at(token, head)), beta = Team::load_one(p.beta.at(token, head));
  if (p.a_log) return activated_gates(g, beta, p.a_log.get<float>(head), p.dt_bias.get<float>(head));
  return {flushed(Team::exp(g)), beta};
}

// Its matrices are padded with zeros to multiples of 16, and tokens past the chunk's last change nothing.
struct DeltaChunk {
  static constexpr int C = kDeltaChunk;

  float* memory;
  int key_dim, value_dim;  // With their padding.

  static constexpr int padded(int64_t size) { return round_up(size, 16); }
  constexpr int key_stride() const { return key_dim + Team::kRowPadding; }
  constexpr int value_stride() const { return value_dim + Team::kRowPadding; }
  constexpr int state_floats() const { return key_dim * value_stride(); }
  constexpr int floats() const { return kSmallFloats + 2 * C * key_stride() + C * key_dim + 4 * C * value_stride(); }

  static constexpr int kSmallFloats = 6 * C + 3 * C * C;
  FUSEDOPS_TEAM float* decay() const { return memory; }
  FUSEDOPS_TEAM float* beta() const { return memory + C; }
  FUSEDOPS_TEAM float* from_start() const { return memory + 2 * C; }
  FUSEDOPS_TEAM float* inverse_lengths() const { return memory + 4 * C; }
  FUSEDOPS_TEAM Matrix decays() const { return {memory + 6 * C, C}; }  // D, and zero above the diagonal.
  FUSEDOPS_TEAM float* to_end() const { return &decays()(C - 1, 0); }
  FUSEDOPS_TEAM Matrix mix() const { return decays().from_row(C); }                                   // [Q; K] K^T * D
  FUSEDOPS_TEAM Matrix x() const { return {memory + kSmallFloats, key_stride()}; }                    // [Q; K]
  FUSEDOPS_TEAM Matrix keys_transposed() const { return {&x()(2 * C, 0), C}; }                        //
  FUSEDOPS_TEAM Matrix recalled() const { return {&keys_transposed()(key_dim, 0), value_stride()}; }  // [Q; K] S
  FUSEDOPS_TEAM Matrix errors() const { return recalled().from_row(2 * C); }
  FUSEDOPS_TEAM Matrix updates() const { return recalled().from_row(3 * C); }

  // What of D applies to row i of [Q; K]: a query sees its own token, and a key does not.
  FUSEDOPS_TEAM float decay_for(int i, int j) const { return i == C + j ? 0 : decays()(i % C, j); }

  // Takes `count` tokens from `first`, and the `width` values of each from `column`.
  FUSEDOPS_TEAM void load(const DeltaRuleParams& p, int64_t first, int count, int64_t head, int64_t column,
                          int width) const {
    const int64_t key_head = head / p.group();
    Team::load_rows(x(), C, key_dim, count, p.key_dim, [&](int i) { return p.q.at(first + i, key_head); });
    Team::load_rows(x().from_row(C), C, key_dim, count, p.key_dim, [&](int i) { return p.k.at(first + i, key_head); });
    Team::load_rows(errors(), C, value_dim, count, width, [&](int i) { return p.v.at(first + i, head) + column; });
    Team::each(2 * C, [&](int i) {
      inverse_lengths()[i] = p.normalizes ? 1 / Team::sqrt(row_dot(x(), x(), i, key_dim) + kL2NormEps) : 1;
      if (i >= C) return;
      const Gates gates = i < count ? gates_of(p, first + i, head) : Gates{1, 0};
      decay()[i] = gates.decay, beta()[i] = gates.beta;
    });
    if (p.normalizes) scale_rows(x(), 2 * C, key_dim, [&](int i) { return inverse_lengths()[i]; });
    Team::each(C + 1, [&](int column_plus_1) {
      const int j = column_plus_1 - 1;  // Column -1 stands for the state before the chunk.
      float product = 1;
      for (int i = 0; i < C; ++i) {
        if (i > j) product = flushed(product * decay()[i]);
        (j < 0 ? from_start()[i] : decays()(i, j)) = i < j ? 0 : product;
      }
    });
    copy(keys_transposed(), x().from_row(C).transposed(), key_dim, C);
    Team::multiply(mix(), 0, x(), keys_transposed(), 2 * C, key_dim, C);
    Team::each(2 * C * C, [&](int at) { mix()(at / C, at % C) *= decay_for(at / C, at % C); });
  }

  // Finds the errors and the updates, by forward substitution.
  FUSEDOPS_TEAM void solve(Matrix state) const {
    Team::multiply(recalled().from_row(C), 0, x().from_row(C), state, C, key_dim, value_dim);
    Team::each_lanes(1, value_dim, [&](int, int c) {
      FUSEDOPS_NO_UNROLL
      for (int i = 0; i < C; ++i) {
        Team::Lanes error = errors().lanes(i, c) - from_start()[i] * recalled().lanes(C + i, c);
        for (int j = 0; j < i; ++j) error -= mix()(C + i, j) * updates().lanes(j, c);
        errors().lanes(i, c) = error, updates().lanes(i, c) = beta()[i] * error;
      }
    });
  }

  // After `solve`: leaves the outputs in the first rows of `recalled`.
  FUSEDOPS_TEAM void find_outputs(Matrix state, float scale) const {
    Team::multiply(recalled(), 0, x(), state, C, key_dim, value_dim);
    scale_rows(recalled(), C, value_dim, [&](int i) { return from_start()[i]; });
    Team::multiply(recalled(), 1, mix(), updates(), C, C, value_dim);
    scale_rows(recalled(), C, value_dim, [&](int) { return scale; });
  }

  // After `solve`: takes the state to the end of the chunk.
  FUSEDOPS_TEAM void advance(Matrix state) const {
    scale_rows(updates(), C, value_dim, [&](int i) { return to_end()[i]; });
    Team::multiply(state, from_start()[C - 1], keys_transposed(), updates(), key_dim, C, value_dim);
  }

  static FUSEDOPS_TEAM float row_dot(Matrix a, Matrix b, int row, int columns) {
    Team::Lanes sum = {};
    for (int c = 0; c < columns; c += Team::kWidth) sum += a.lanes(row, c) * b.lanes(row, c);
    return Team::total(sum);
  }

  template <typename FactorOf>
  static FUSEDOPS_TEAM void scale_rows(Matrix matrix, int rows, int columns, FactorOf factor_of) {
    Team::each_lanes(rows, columns, [&](int i, int c) { matrix.lanes(i, c) *= factor_of(i); });
  }

  static FUSEDOPS_TEAM void copy(Matrix target, Matrix source, int rows, int columns) {
    Team::each_element(rows, columns, [&](int i, int j) { target(i, j) = source(i, j); });
  }
};
