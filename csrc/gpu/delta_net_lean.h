// A gated delta net's decode step in two launches, and the sigmoid gate. Each row has one token. The slots, the old
// states and the layer's own weights are loaded before the wait.
#pragma once

#include "gpu/typed_rows.h"
#include "gpu/team.h"

namespace fusedops::gpu {

struct StepSlots {
  const int32_t *reads, *writes;
  uint32_t count;

  explicit StepSlots(const RecurrentRows& rows)
      : reads(&rows.reads.get<int32_t>()), writes(&rows.writes.get<int32_t>()), count(rows.slots) {}

  static bool fit(const RecurrentRows& rows) {
    const auto is_dense_int32 = [](const View& view) {
      return view && view.dtype == Dtype::kInt32 && view.byte_strides[0] == 4;
    };
    return !rows.starts && rows.length == 1 && rows.count <= kMaxGridHeight && is_dense_int32(rows.reads) &&
           is_dense_int32(rows.writes);
  }
};

template <int Taps>
struct LeanConvStep {
  static constexpr int kThreads = 64, kBlocksPerSm = 8;

  TypedRows<float> x, weight, state, out;
  StepSlots slots;
  int octets;

  FUSEDOPS_DEVICE void run(Grid block) const {
    let_next_kernel_start();
    const int row = block.y, octet = block.x * kThreads + thread_index();
    if (octet >= octets) return wait_for_previous_kernel();
    const uint32_t source = slots.reads[row], target = slots.writes[row];
    Octet inputs[Taps] = {}, weights[Taps];
    FUSEDOPS_UNROLL
    for (int tap = 0; tap < Taps; ++tap) {
      weights[tap] = weight.at(octet, tap);
      if (tap < Taps - 1 && source < slots.count) inputs[tap] = state.at(octet, source, tap);
    }
    wait_for_previous_kernel();
    inputs[Taps - 1] = x.at(octet, row);
    Octet sum = {};
    FUSEDOPS_UNROLL
    for (int tap = 0; tap < Taps; ++tap) {
      sum = sum + inputs[tap] * weights[tap];
      if (tap > 0 && target < slots.count) state.at(octet, target, tap - 1) = inputs[tap];
    }
    out.at(octet, row) = octet_of([&](int i) { return fast_silu(sum.at[i]); });
  }
};

inline bool try_lean_conv_step(const CausalConvParams& p, const Queue& queue) {
  if (!queue.lean.any) return false;
  constexpr int kTaps = 4;
  if (p.taps != kTaps || !StepSlots::fit(p.rows) || !has_lean_rows(p.x, {p.rows.count}, p.channels) ||
      !has_lean_rows(p.out, {p.rows.count}, p.channels) || !has_lean_rows(p.weight, {kTaps}, p.channels) ||
      !has_lean_rows(p.state, {p.rows.slots, kTaps - 1}, p.channels)) {
    return false;
  }
  const LeanConvStep<kTaps> kernel = {p.x,   p.weight,          p.state,
                                      p.out, StepSlots(p.rows), static_cast<int>(p.channels / kOctet)};
  launch_lean(queue, kernel, ceil_div(kernel.octets, kernel.kThreads), p.rows.count);
  return true;
}

constexpr int kLeanDeltaDim = 128;  // That of every published model.

// The gates, the state's update and the gated norm. A block has one head, and a thread 8 by 8 of its state.
template <typename T>
struct LeanDeltaStep {
  static constexpr int kOctets = kLeanDeltaDim / kOctet, kThreads = kOctets * kOctets, kBlocksPerSm = 1;

  // What the query, and then the key, recall of the old state.
  struct Shared {
    Octet parts[kOctets][2][kOctets];
    Octet sums[2][kOctets];
  };

  TypedRows<float> q, k, v, z, norm_weight, state;
  TypedRows<T> out;
  const float *a, *b, *a_log, *dt_bias;
  uint32_t a_stride, b_stride;
  StepSlots slots;
  uint32_t group;
  float scale, eps;

  FUSEDOPS_DEVICE void run(Grid block) const {
    let_next_kernel_start();
    const uint32_t head = block.x, row = block.y, key_head = head / group;
    const int column = thread_index() % kOctets, band = thread_index() / kOctets;
    const uint32_t source = slots.reads[row], target = slots.writes[row];
    Octet rows[kOctet] = {};
    FUSEDOPS_UNROLL
    for (int i = 0; i < kOctet; ++i) {
      if (source < slots.count) rows[i] = state.at(column, source, head, band * kOctet + i);
    }
    const float own_a_log = a_log[head], own_dt_bias = dt_bias[head];
    const Octet weights = norm_weight.at(column);
    wait_for_previous_kernel();

    const Octet queries = q.at(band, row, key_head), keys = k.at(band, row, key_head);
    const Octet query_part = q.at(column, row, key_head), key_part = k.at(column, row, key_head);
    const Octet values = v.at(column, row, head), gate = z.at(column, row, head);
    const Gates gates = activated_gates(a[row * a_stride + head], b[row * b_stride + head], own_a_log, own_dt_bias);
    const float query_factor = fast_rsqrt(sum_lanes(dot(query_part, query_part), kOctets) + kL2NormEps);
    const float key_factor = fast_rsqrt(sum_lanes(dot(key_part, key_part), kOctets) + kL2NormEps);
    const float overlap = sum_lanes(dot(query_part, key_part), kOctets) * key_factor;

    auto& shared = shared_memory<Shared>();
    Octet by_query = {}, by_key = {};
    FUSEDOPS_UNROLL
    for (int i = 0; i < kOctet; ++i)
      by_query = by_query + rows[i] * queries.at[i], by_key = by_key + rows[i] * keys.at[i];
    shared.parts[band][0][column] = by_query, shared.parts[band][1][column] = by_key;
    sync_block();
    const int side = thread_index() / kLeanDeltaDim, feature = thread_index() % kLeanDeltaDim;
    float sum = 0;
    FUSEDOPS_UNROLL
    for (const auto& part : shared.parts) sum += part[side][feature / kOctet].at[feature % kOctet];
    shared.sums[side][feature / kOctet].at[feature % kOctet] = sum;
    sync_block();

    const Octet update = (values + shared.sums[1][column] * (-gates.decay * key_factor)) * gates.beta;
    FUSEDOPS_UNROLL
    for (int i = 0; i < kOctet; ++i) {
      if (target >= slots.count) continue;
      state.at(column, target, head, band * kOctet + i) = rows[i] * gates.decay + update * (keys.at[i] * key_factor);
    }
    const Octet output = (shared.sums[0][column] * gates.decay + update * overlap) * (query_factor * scale);
    const Octet normalized =
        output * fast_rsqrt(sum_lanes(dot(output, output), kOctets) / kLeanDeltaDim + eps) * weights;
    if (band == 0)
      out.at(column, row, head) = rounded<T>(normalized * octet_of([&](int i) { return fast_silu(gate.at[i]); }));
  }
};

// The binding has made every input fp32.
inline bool try_lean_delta_step(const DeltaNetParams& net, const Queue& queue) {
  if (!queue.lean.any) return false;
  const DeltaRuleParams& p = net.rule;
  const GateParams& norm = net.norm;
  const auto is_lean = [&](const View& view, int64_t heads) {
    return has_lean_rows(view, {p.rows.count, heads}, kLeanDeltaDim);
  };
  const auto is_lean_gate = [&](const View& view) { return view.offset(p.rows.count, 0, 0) <= INT_MAX; };
  if (p.key_dim != kLeanDeltaDim || p.value_dim != kLeanDeltaDim || size_of(norm.out.dtype) != 2 ||
      !StepSlots::fit(p.rows) || !is_lean(p.q, p.key_heads) || !is_lean(p.k, p.key_heads) || !is_lean(p.v, p.heads) ||
      !is_lean(norm.gate, p.heads) || !is_lean(norm.out, p.heads) || !has_lean_rows(norm.weight, {}, kLeanDeltaDim) ||
      !is_lean_gate(p.g) || !is_lean_gate(p.beta) ||
      !has_lean_rows(p.final, {p.rows.slots, p.heads, kLeanDeltaDim}, kLeanDeltaDim)) {
    return false;
  }
  const auto stride_of = [](const View& view) { return static_cast<uint32_t>(view.byte_strides[0] / sizeof(float)); };
  visit_16_bit(norm.out.dtype, [&]<typename T>() {
    const LeanDeltaStep<T> kernel = {
        .q = p.q,
        .k = p.k,
        .v = p.v,
        .z = norm.gate,
        .norm_weight = norm.weight,
        .state = p.final,
        .out = norm.out,
        .a = &p.g.get<float>(),
        .b = &p.beta.get<float>(),
        .a_log = &p.a_log.get<float>(),
        .dt_bias = &p.dt_bias.get<float>(),
        .a_stride = stride_of(p.g),
        .b_stride = stride_of(p.beta),
        .slots = StepSlots(p.rows),
        .group = static_cast<uint32_t>(p.group()),
        .scale = p.scale,
        .eps = norm.eps,
    };
    launch_lean(queue, kernel, p.heads, p.rows.count);
  });
  return true;
}

template <typename T>
struct LeanSigmoidGate {
  static constexpr int kThreads = 128, kBlocksPerSm = 8;

  TypedRows<T> x, out;
  TypedRows<float> gates;
  uint32_t row_stride;  // With one gate for a row: from one row's to the next, in floats.
  bool one_gate;
  int octets;

  FUSEDOPS_DEVICE void run(Grid block) const {
    let_next_kernel_start();
    const int row = block.y, octet = block.x * kThreads + thread_index();
    wait_for_previous_kernel();
    if (octet >= octets) return;
    const Octet values = x.load(octet, row);
    const Octet g = one_gate
                        ? octet_of([&](int) { return reinterpret_cast<const float*>(gates.data)[row * row_stride]; })
                        : gates.load(octet, row);
    out.at(octet, row) = rounded<T>(octet_of([&](int i) { return fast_divide(values.at[i], 1 + exp(-g.at[i])); }));
  }
};

inline bool try_lean_sigmoid_gate(const GateParams& p, const Queue& queue) {
  if (!queue.lean.any) return false;
  const bool has_lean_gates =
      p.one_gate_a_head ? p.gate.offset(p.tokens, 0, 0) <= INT_MAX : has_lean_rows(p.gate, {p.tokens}, p.width);
  if (p.weight || p.heads != 1 || size_of(p.x.dtype) != 2 || p.tokens > kMaxGridHeight || !has_lean_gates ||
      !has_lean_rows(p.x, {p.tokens}, p.width) || !has_lean_rows(p.out, {p.tokens}, p.width)) {
    return false;
  }
  visit_16_bit(p.x.dtype, [&]<typename T>() {
    const LeanSigmoidGate<T> kernel = {p.x,
                                       p.out,
                                       p.gate,
                                       static_cast<uint32_t>(p.gate.byte_strides[0] / sizeof(float)),
                                       p.one_gate_a_head,
                                       static_cast<int>(p.width / kOctet)};
    launch_lean(queue, kernel, ceil_div(kernel.octets, kernel.kThreads), p.tokens);
  });
  return true;
}

}  // namespace fusedops::gpu
