// The private ops of Qwen3.5's layers: causal_conv, delta_net and sigmoid_gate.
#include <cmath>

#include "bindings/backend.h"
#include "bindings/checker.h"

namespace fusedops {

namespace {

constexpr Dtypes kFp32 = {Dtype::kFloat32};

RecurrentRows check_recurrent_rows(const Checker& check, const Tensor& state, int64_t tokens,
                                   const OptionalTensor& q_starts, const Tensor& reads, const Tensor& writes) {
  check.dtype("state", state, kFp32);
  check.that(state.is_contiguous(), "state must be contiguous");
  const int64_t count = q_starts ? q_starts->numel() - 1 : tokens;
  check.tensor("q_starts", q_starts, {count + 1}, "one more than the rows", kIndexDtypes);
  check.tensor("reads", reads, {count}, "one for each row", kIndexDtypes);
  check.tensor("writes", writes, {tokens}, "one for each token", kIndexDtypes);
  return {count, tokens, view_of(q_starts), 1, state.size(0), view_of(reads), view_of(writes)};
}

Tensor causal_conv(const Tensor& state, const Tensor& x, const Tensor& weight, const OptionalTensor& q_starts,
                   const Tensor& reads, const Tensor& writes) {
  const Checker check("causal_conv", "state", state);
  check.rank("state", state, 3, "[slots, taps - 1, C]");
  check.rank("x", x, 2, "[T, C]");
  const int64_t tokens = x.size(0), taps = state.size(1) + 1, channels = state.size(2);
  check.tensor("x", x, {tokens, channels}, "the channels of state", kFp32);
  check.tensor("weight", weight, {taps, channels}, "the taps and channels of state", kFp32);
  const RecurrentRows rows = check_recurrent_rows(check, state, tokens, q_starts, reads, writes);
  check.apart("state", state,
              {{"x", x}, {"weight", weight}, {"q_starts", q_starts}, {"reads", reads}, {"writes", writes}});
  const Tensor out = allocate(x, shape_of(x), Dtype::kFloat32);
  Inputs inputs;
  const CausalConvParams p = {rows,          channels, taps, inputs.vectors(x), view_of(out), inputs.vectors(weight),
                              view_of(state)};
  if (p.out) launch(kernels().causal_conv, p, x);
  return out;
}

Tensor delta_net(const Tensor& state, const Tensor& qkv, const Tensor& z, const Tensor& a, const Tensor& b,
                 const Tensor& a_log, const Tensor& dt_bias, const Tensor& norm_weight, const OptionalTensor& q_starts,
                 const Tensor& reads, const Tensor& writes, double eps, torch::headeronly::ScalarType out_dtype) {
  const Checker check("delta_net", "state", state);
  check.rank("state", state, 4, "[slots, HV, K, V]");
  check.rank("qkv", qkv, 2, "[T, 2 H K + HV V]");
  const int64_t tokens = qkv.size(0), heads = state.size(1), key_dim = state.size(2), value_dim = state.size(3);
  check.that(heads > 0 && smaller(key_dim, value_dim) > 0 && larger(key_dim, value_dim) <= kMaxDeltaDim,
             "state must have heads, and K and V from 1 to ", kMaxDeltaDim, ", got ", state);
  const int64_t key_heads = (qkv.size(1) - heads * value_dim) / (2 * key_dim);
  check.that(key_heads > 0 && heads % key_heads == 0, "qkv must have a divisor of the heads of state for q and k, got ",
             qkv);
  check.tensor("qkv", qkv, {tokens, 2 * key_heads * key_dim + heads * value_dim}, "whole heads", kFp32);
  check.tensor("z", z, {tokens, heads * value_dim}, "that of v", kFp32);
  check.tensor("a", a, {tokens, heads}, "one for each head", kFp32);
  check.tensor("b", b, {tokens, heads}, "one for each head", kFp32);
  check.tensor("a_log", a_log, {heads}, "one for each head", kFp32);
  check.tensor("dt_bias", dt_bias, {heads}, "one for each head", kFp32);
  check.tensor("norm_weight", norm_weight, {value_dim}, "the features of a head", kFp32);
  const RecurrentRows rows = check_recurrent_rows(check, state, tokens, q_starts, reads, writes);
  check.apart("state", state,
              {{"qkv", qkv},
               {"z", z},
               {"a", a},
               {"b", b},
               {"a_log", a_log},
               {"dt_bias", dt_bias},
               {"norm_weight", norm_weight},
               {"q_starts", q_starts},
               {"reads", reads},
               {"writes", writes}});
  const Tensor out = allocate(qkv, shape_of(z), check.out_dtype(out_dtype, Dtype::kOther));
  if (tokens == 0) return out;

  // The rule's outputs pass through memory only where two kernels do the work.
  const Tensor unnormalized = allocate(qkv, shape_of(z), Dtype::kFloat32);
  const auto as_heads = [](const View& view, int64_t first, int64_t width) {
    const int64_t size = size_of(view.dtype);
    return View{view.data + first * size, view.dtype, {view.byte_strides[0], width * size, size}};
  };
  Inputs inputs;
  const View joined = inputs.vectors(qkv), outputs = as_heads(view_of(unnormalized), 0, value_dim);
  const DeltaRuleParams rule = {
      .rows = rows,
      .key_heads = key_heads,
      .heads = heads,
      .key_dim = key_dim,
      .value_dim = value_dim,
      .q = as_heads(joined, 0, key_dim),
      .k = as_heads(joined, key_heads * key_dim, key_dim),
      .v = as_heads(joined, 2 * key_heads * key_dim, value_dim),
      .out = outputs,
      .g = inputs.vectors(a),
      .beta = inputs.vectors(b),
      .a_log = inputs.vectors(a_log),
      .dt_bias = inputs.vectors(dt_bias),
      .initial = view_of(state),
      .final = view_of(state),
      .scale = static_cast<float>(1 / std::sqrt(static_cast<double>(key_dim))),
      .normalizes = true,
  };
  const GateParams norm = {
      .tokens = tokens,
      .heads = heads,
      .width = value_dim,
      .x = outputs,
      .out = as_heads(view_of(out), 0, value_dim),
      .gate = as_heads(inputs.vectors(z), 0, value_dim),
      .weight = inputs.vectors(norm_weight),
      .eps = static_cast<float>(eps),
  };
  launch(kernels().delta_net, {rule, norm}, qkv);
  return out;
}

Tensor sigmoid_gate(const Tensor& x, const Tensor& gate) {
  const Checker check("sigmoid_gate", "x", x);
  check.rank("x", x, 2, "[T, H]");
  check.rank("gate", gate, 2, "[T, H] or [T, 1]");
  const int64_t tokens = x.size(0), width = x.size(1);
  const bool one_gate = gate.size(1) == 1;
  check.tensor("gate", gate, {tokens, one_gate ? 1 : width}, "that of x", kFp32);
  const Tensor out = allocate(x, shape_of(x), check.dtype("x", x, kFloatDtypes));
  Inputs inputs;
  const GateParams p = {tokens, 1, width, inputs.vectors(x), view_of(out), inputs.vectors(gate), one_gate};
  if (p.out) launch(kernels().gate, p, x);
  return out;
}

}  // namespace

FUSEDOPS_KERNELS(m) {
  m.impl("causal_conv", TORCH_BOX(&causal_conv));
  m.impl("delta_net", TORCH_BOX(&delta_net));
  m.impl("sigmoid_gate", TORCH_BOX(&sigmoid_gate));
}

}  // namespace fusedops
