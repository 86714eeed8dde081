// The gradients of the gated delta rule, for one sequence and one key head. It follows delta_chunk.h, whose names it
// uses.
//
// The forward pass keeps nothing. This one walks forward to find the state before each chunk, and then backward.
// Queries and keys both read the state, so with Y = [dO; -dE] their gradients have one form.

struct DeltaBackward : DeltaChunk {
  // The floats that a team needs: these once, and floats_per_chunk for each chunk of its sequence.
  constexpr int fixed_floats() const {
    return floats() + 4 * C + 5 * C * C + key_dim + 3 * C * (value_stride() + value_dim) + 2 * C * key_dim +
           state_floats();
  }
  constexpr int floats_per_chunk() const { return state_floats() + 2 * C * key_stride(); }

  // Parts of g's gradient: what each row reads from the state before the chunk, and writes to the one after it.
  FUSEDOPS_TEAM float* read_term() const { return memory + floats(); }
  FUSEDOPS_TEAM float* written_term() const { return read_term() + 2 * C; }
  FUSEDOPS_TEAM Matrix pair_terms() const { return {read_term() + 4 * C, C}; }
  FUSEDOPS_TEAM Matrix pairs() const { return pair_terms().from_row(C); }  // Y U^T
  FUSEDOPS_TEAM Matrix pairs_transposed() const { return {&pairs()(2 * C, 0), 2 * C}; }
  FUSEDOPS_TEAM float* carried_terms() const { return &pairs_transposed()(C, 0); }
  FUSEDOPS_TEAM Matrix y() const { return {carried_terms() + key_dim, value_stride()}; }
  FUSEDOPS_TEAM Matrix update_grads() const { return y().from_row(2 * C); }
  FUSEDOPS_TEAM Matrix y_transposed() const { return {&y()(3 * C, 0), 2 * C}; }
  FUSEDOPS_TEAM Matrix updates_transposed() const { return {&y_transposed()(value_dim, 0), C}; }
  FUSEDOPS_TEAM Matrix x_grad_transposed() const { return {&updates_transposed()(value_dim, 0), 2 * C}; }
  FUSEDOPS_TEAM Matrix state_grad() const { return {&x_grad_transposed()(key_dim, 0), value_stride()}; }

  FUSEDOPS_TEAM void run(const DeltaRuleBackwardParams& b, int64_t row, int64_t key_head, float* chunk_memory) const {
    const DeltaRuleParams& p = b.rule;
    const QuerySpan tokens = p.rows.tokens_of(row);
    if (row == p.rows.count) return clear_padding(b, tokens, key_head);
    const int chunks = ceil_div(tokens.count, C);
    const auto state_before = [&](int64_t chunk) {
      return Matrix{chunk_memory + chunk * floats_per_chunk(), value_stride()};
    };
    const auto load_state = [&](Matrix target, const View& source, int64_t head) {
      Team::load_rows(target, key_dim, value_dim, source ? p.key_dim : 0, p.value_dim,
                      [&](int i) { return source.at(row, head, i); });
    };

    FUSEDOPS_NO_UNROLL
    for (int64_t member = 0; member < p.group(); ++member) {
      const int64_t head = key_head * p.group() + member;
      if (chunks > 0) load_state(state_before(0), p.initial, head);
      load_state(state_grad(), b.final_grad, head);
      // Both walks are one loop, so that the code which loads and solves a chunk is compiled once.
      FUSEDOPS_NO_UNROLL
      for (int step = 1 - chunks; step < chunks; ++step) {
        const int chunk = chunks - 1 - (step < 0 ? -step : step);
        const int64_t first = tokens.first + int64_t{chunk} * C;
        const int count = smaller(tokens.first + tokens.count - first, C);
        load(p, first, count, head, 0, p.value_dim);
        solve(state_before(chunk));
        if (step < 0) {
          const Matrix before = state_before(chunk), after = state_before(chunk + 1);
          Team::each_lanes(key_dim, value_dim, [&](int i, int c) { after.lanes(i, c) = before.lanes(i, c); });
          advance(after);
          continue;
        }
        value_gradients(b, first, count, head);
        key_gradients(b, state_before(chunk), first, count, head);
        const Matrix sums = {&state_before(chunk)(key_dim, 0), key_stride()};  // Over the heads of the group.
        Team::each_element(2 * C, key_dim,
                           [&](int i, int j) { sums(i, j) = (member ? sums(i, j) : 0) + x_grad_transposed()(j, i); });
        if (member == p.group() - 1) store_key_gradients(b, sums, first, count, key_head);
      }
      if (b.initial_grad) {
        Team::store_rows(state_grad(), p.key_dim, p.value_dim, [&](int i) { return b.initial_grad.at(row, head, i); });
      }
    }
  }

  // Fills Y by back substitution, and stores the gradients of v and beta.
  FUSEDOPS_TEAM void value_gradients(const DeltaRuleBackwardParams& b, int64_t first, int count, int64_t head) const {
    Team::load_rows(y(), C, value_dim, count, b.rule.value_dim, [&](int i) { return b.out_grad.at(first + i, head); });
    scale_rows(y(), C, value_dim, [&](int) { return b.rule.scale; });
    Team::multiply(update_grads(), 0, x().from_row(C), state_grad(), C, key_dim, value_dim);
    scale_rows(update_grads(), C, value_dim, [&](int i) { return to_end()[i]; });
    Team::each(C, [&](int i) { written_term()[i] = row_dot(update_grads(), updates(), i, value_dim); });
    Team::multiply(update_grads(), 1, mix().transposed(), y(), C, C, value_dim);
    Team::each_lanes(1, value_dim, [&](int, int c) {
      FUSEDOPS_NO_UNROLL
      for (int i = C - 1; i >= 0; --i) {
        Team::Lanes grad = update_grads().lanes(i, c);
        for (int j = C - 1; j > i; --j) grad -= mix()(C + j, i) * recalled().lanes(j, c);
        const Team::Lanes error_grad = beta()[i] * grad;
        update_grads().lanes(i, c) = grad, recalled().lanes(i, c) = error_grad, y().lanes(C + i, c) = -error_grad;
      }
    });
    Team::store_rows(recalled(), count, b.rule.value_dim, [&](int i) { return b.v_grad.at(first + i, head); });
    Team::each(count, [&](int i) {
      Team::store_one(b.beta_grad.at(first + i, head), row_dot(update_grads(), errors(), i, value_dim));
    });
  }

  // Finds the gradients of [Q; K], stores those of g, and takes the state's back to the start of the chunk.
  FUSEDOPS_TEAM void key_gradients(const DeltaRuleBackwardParams& b, Matrix state, int64_t first, int count,
                                   int64_t head) const {
    const Matrix x_grad = x_grad_transposed(), key_grad = {&x_grad(0, C), 2 * C};
    copy(updates_transposed(), updates().transposed(), value_dim, C);
    Team::multiply(pairs(), 0, y(), updates_transposed(), 2 * C, value_dim, C);
    scale_rows(y(), 2 * C, value_dim, [&](int i) { return from_start()[i % C]; });
    copy(y_transposed(), y().transposed(), value_dim, 2 * C);
    Team::multiply(x_grad, 0, state, y_transposed(), key_dim, value_dim, 2 * C);
    decay_gradients(b, state, first, count, head);

    Team::each(2 * C * C, [&](int at) {
      const int i = at / C, j = at % C;
      pairs_transposed()(j, i) = pairs()(i, j) *= decay_for(i, j);
    });
    Team::multiply(x_grad, 1, keys_transposed(), pairs_transposed(), key_dim, C, 2 * C);
    Team::multiply(key_grad, 1, x().transposed(), pairs(), key_dim, 2 * C, C);
    Team::each_lanes(value_dim, C, [&](int i, int c) { updates_transposed().lanes(i, c) *= decays().lanes(C - 1, c); });
    Team::multiply(key_grad, 1, state_grad(), updates_transposed(), key_dim, value_dim, C);
    Team::multiply(state_grad(), from_start()[C - 1], x().transposed(), y(), key_dim, 2 * C, value_dim);
  }

  // A token's decay scales every path from before it to itself or later, so its g's gradient is the sum of those paths.
  FUSEDOPS_TEAM void decay_gradients(const DeltaRuleBackwardParams& b, Matrix state, int64_t first, int count,
                                     int64_t head) const {
    Team::each(key_dim, [&](int i) { carried_terms()[i] = row_dot(state, state_grad(), i, value_dim); });
    Team::each(2 * C, [&](int i) {
      float sum = 0;
      for (int j = 0; j < key_dim; ++j) sum += x()(i, j) * x_grad_transposed()(j, i);
      read_term()[i] = sum;
    });
    Team::each(C, [&](int i) {
      float sum = read_term()[i] + read_term()[C + i];
      for (int j = 0; j < C; ++j) {
        pair_terms()(i, j) = sum;  // What token i reads of all before token j.
        sum += pairs()(i, j) * mix()(i, j) + pairs()(C + i, j) * mix()(C + i, j);
      }
    });
    Team::each(count, [&](int token) {
      float sum = 0;
      for (int i = 0; i < key_dim; ++i) sum += carried_terms()[i];
      sum *= from_start()[C - 1];
      for (int i = 0; i < C; ++i) sum += i < token ? written_term()[i] : pair_terms()(i, token);
      Team::store_one(b.g_grad.at(first + token, head), sum);
    });
  }

  FUSEDOPS_TEAM void store_key_gradients(const DeltaRuleBackwardParams& b, Matrix grads, int64_t first, int count,
                                         int64_t key_head) const {
    if (b.rule.normalizes) {
      Team::each(2 * C, [&](int i) { read_term()[i] = row_dot(grads, x(), i, key_dim); });
      Team::each_lanes(2 * C, key_dim, [&](int i, int c) {
        grads.lanes(i, c) = (grads.lanes(i, c) - read_term()[i] * x().lanes(i, c)) * inverse_lengths()[i];
      });
    }
    Team::store_rows(grads, count, b.rule.key_dim, [&](int i) { return b.q_grad.at(first + i, key_head); });
    Team::store_rows(grads.from_row(C), count, b.rule.key_dim, [&](int i) { return b.k_grad.at(first + i, key_head); });
  }

  static FUSEDOPS_TEAM void clear_padding(const DeltaRuleBackwardParams& b, QuerySpan tokens, int64_t key_head) {
    const auto clear = [&](const View& grads, int64_t head, int64_t width) {
      Team::each_element(tokens.count, width,
                         [&](int i, int j) { Team::store_one(grads.at(tokens.first + i, head) + j, 0); });
    };
    clear(b.q_grad, key_head, b.rule.key_dim);
    clear(b.k_grad, key_head, b.rule.key_dim);
    for (int64_t head = key_head * b.rule.group(); head < (key_head + 1) * b.rule.group(); ++head) {
      clear(b.v_grad, head, b.rule.value_dim);
      clear(b.g_grad, head, 1);
      clear(b.beta_grad, head, 1);
    }
  }
};
