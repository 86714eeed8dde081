// The gated delta rule. Forward, the state stays in registers and the tokens pass it a chunk at a time. Backward, a
// block works through one head's chunks as matrix products.
#pragma once

#include <bit>

#include "gpu/team.h"

namespace fusedops::gpu {

// A value feature's recurrence is independent of the others', so even one sequence fills the chip. A thread has eight
// rows of the state for two of its columns, and `lanes` threads share a column.
struct DeltaScan {
  static constexpr int kThreads = 128, kTokens = 16, kColumns = 2, kLeastLanes = 8;

  struct Shared {
    Octet q[kTokens][kMaxDeltaDim / kOctet], k[kTokens][kMaxDeltaDim / kOctet];
    Octet values[kTokens][kThreads / kLeastLanes * kColumns / kOctet];  // v, and then the outputs.
    Gates gates[kTokens];
    float overlaps[kTokens];  // q . k
    int64_t writes[kTokens];
  };

  DeltaRuleParams p;
  int lanes;

  constexpr int width() const { return kThreads / lanes * kColumns; }

  FUSEDOPS_DEVICE void run(int64_t row) const {
    const int64_t first_column = take(row, ceil_div(p.value_dim, width())) * width(), head = take(row, p.heads);
    const int octet = thread_index() % lanes, column = thread_index() / lanes * kColumns;
    const bool is_padding = row == p.rows.count;
    const QuerySpan tokens = p.rows.tokens_of(row);
    auto& shared = shared_memory<Shared>();

    Octet state[kColumns] = {};
    const auto for_own_elements = [&](const View& states, int64_t slot, auto visit) {
      if (!states || slot < 0) return;
      FUSEDOPS_UNROLL
      for (int at = 0; at < kOctet * kColumns; ++at) {
        const int i = at / kColumns, c = at % kColumns;
        if (octet * kOctet + i >= p.key_dim || first_column + column + c >= p.value_dim) continue;
        visit(state[c].at[i],
              reinterpret_cast<float*>(states.at(slot, head, octet * kOctet + i).data)[first_column + column + c]);
      }
    };
    const auto save = [&](int64_t slot) {
      for_own_elements(p.final, slot, [](float own, float& stored) { stored = own; });
    };
    for_own_elements(p.initial, is_padding ? -1 : p.rows.read_slot(row),
                     [](float& own, float stored) { own = stored; });

    FUSEDOPS_NO_UNROLL
    for (int64_t first = tokens.first; first < tokens.first + tokens.count; first += kTokens) {
      const int count = smaller(tokens.first + tokens.count - first, kTokens);
      stage(first, is_padding ? 0 : count, head, first_column);
      FUSEDOPS_NO_UNROLL
      for (int t = 0; t < (is_padding ? 0 : count); ++t) {
        const Octet q = shared.q[t][octet], k = shared.k[t][octet];
        const Gates gates = shared.gates[t];
        FUSEDOPS_UNROLL
        for (int c = 0; c < kColumns; ++c) {
          float& value = shared.values[t][column / kOctet].at[column % kOctet + c];
          const float v = value;
          // Both sums are over the old state, so their shuffles overlap.
          const float by_query = sum_lanes(dot(state[c], q), lanes), by_key = sum_lanes(dot(state[c], k), lanes);
          const float update = gates.beta * (v - gates.decay * by_key);
          state[c] = state[c] * gates.decay + k * update;
          if (octet == 0) value = p.scale * (gates.decay * by_query + shared.overlaps[t] * update);
        }
        save(shared.writes[t]);
      }
      sync_block();
      for_each_value_octet(count, first_column, [&](int t, int64_t at, Octet& outputs) {
        store(p.out.at(first + t, head) + at, outputs, p.value_dim - at);
      });
      sync_block();
    }
    if (!p.rows.writes && !is_padding) save(row);
  }

  // Brings `count` tokens into shared memory. The values of the others are zeros.
  FUSEDOPS_DEVICE void stage(int64_t first, int count, int64_t head, int64_t first_column) const {
    auto& shared = shared_memory<Shared>();
    const int octet = thread_index() % lanes;
    FUSEDOPS_NO_UNROLL
    for (int t = thread_index() / lanes; t < kTokens; t += kThreads / lanes) {
      const auto load_vector = [&](const View& view) {
        const Octet x =
            load(view.at(first + t, head / p.group()) + octet * kOctet, t < count ? p.key_dim - octet * kOctet : 0);
        return p.normalizes ? x * (1 / sqrt(sum_lanes(dot(x, x), lanes) + kL2NormEps)) : x;
      };
      const Octet q = load_vector(p.q), k = load_vector(p.k);
      const float overlap = sum_lanes(dot(q, k), lanes);
      shared.q[t][octet] = q, shared.k[t][octet] = k;
      if (octet == 0) shared.overlaps[t] = overlap;
    }
    for_each_value_octet(kTokens, first_column, [&](int t, int64_t at, Octet& values) {
      values = load(p.v.at(first + t, head) + at, t < count ? p.value_dim - at : 0);
    });
    if (const int t = kThreads - 1 - thread_index(); t < count) {
      shared.gates[t] = gates_of(p, first + t, head), shared.writes[t] = p.rows.write_slot(first + t);
    }
    sync_block();
  }

  template <typename Visit>
  FUSEDOPS_DEVICE void for_each_value_octet(int count, int64_t first_column, Visit visit) const {
    const int octets = width() / kOctet, t = thread_index() / octets, octet = thread_index() % octets;
    if (t < count) visit(t, first_column + octet * kOctet, shared_memory<Shared>().values[t][octet]);
  }
};

inline void delta_rule(const DeltaRuleParams& p, const Queue& queue) {
  const DeltaScan kernel = {p,
                            larger<int>(std::bit_ceil<uint32_t>(ceil_div(p.key_dim, kOctet)), DeltaScan::kLeastLanes)};
  const int64_t rows = p.rows.count + static_cast<bool>(p.rows.starts);
  launch(queue, kernel, rows * p.heads * ceil_div(p.value_dim, kernel.width()));
}

struct DeltaRuleBackward {
  static constexpr int kThreads = kBlockThreads;

  DeltaRuleBackwardParams b;
  DeltaBackward first_block;  // Each block has memory of its own, and takes the tasks in turn.
  float* chunk_memory;        // [key_heads, chunks, floats_per_chunk]
  int64_t blocks, chunks;

  FUSEDOPS_DEVICE void run(int64_t block) const {
    const DeltaRuleParams& p = b.rule;
    DeltaBackward backward = first_block;
    backward.memory += block * backward.fixed_floats();
    FUSEDOPS_NO_UNROLL
    for (int64_t task = block; task < (p.rows.count + 1) * p.key_heads; task += blocks) {
      int64_t row = task;
      const int64_t key_head = take(row, p.key_heads);
      // Each earlier row may end in a chunk that is partly filled.
      const int64_t first_chunk = key_head * chunks + p.rows.tokens_of(row).first / kDeltaChunk + row;
      backward.run(b, row, key_head, chunk_memory + first_chunk * backward.floats_per_chunk());
    }
  }
};

inline void delta_rule_backward(const DeltaRuleBackwardParams& b, const Queue& queue) {
  const DeltaRuleParams& p = b.rule;
  const int64_t blocks = smaller((p.rows.count + 1) * p.key_heads, 2 * multiprocessors(queue));
  const int64_t chunks = ceil_div(p.rows.tokens, kDeltaChunk) + p.rows.count;
  const auto floats = [&](int64_t count) { return reinterpret_cast<float*>(queue.workspace(count * sizeof(float))); };
  DeltaBackward backward = {{nullptr, DeltaChunk::padded(p.key_dim), DeltaChunk::padded(p.value_dim)}};
  backward.memory = floats(blocks * backward.fixed_floats());
  launch(queue,
         DeltaRuleBackward{b, backward, floats(p.key_heads * chunks * backward.floats_per_chunk()), blocks, chunks},
         blocks);
}

}  // namespace fusedops::gpu
