// gated_delta_rule and its backward pass
#include <cmath>

#include "bindings/backend.h"
#include "bindings/checker.h"

namespace fusedops {

namespace {

struct DeltaArguments {
  const Tensor &q, &k, &v, &g, &beta;
  const OptionalTensor &initial_state, &cu_seqlens;
  std::optional<double> scale;
  bool normalizes;
};

// Views of [B, T, ...] tensors as [B * T, ...]. It keeps any copies that those need.
class TokenViews {
 public:
  View operator()(const Tensor& tensor) {
    Shape shape = shape_of(tensor);
    shape[1] *= shape[0];
    shape.erase(shape.begin());
    return inputs.vectors(reshaped_.emplace_back(torch::stable::reshape(tensor, shape)));
  }

  Inputs inputs;

 private:
  std::vector<Tensor> reshaped_;
};

Shape state_shape(const DeltaRuleParams& p) { return {p.rows.count, p.heads, p.key_dim, p.value_dim}; }

DeltaRuleParams check_arguments(const Checker& check, const DeltaArguments& in, TokenViews& views) {
  check.rank("q", in.q, 4, "[B, T, H, K]");
  check.rank("v", in.v, 4, "[B, T, HV, V]");
  check.dtype("q", in.q, kFloatDtypes);
  const int64_t batch = in.q.size(0), length = in.q.size(1);
  DeltaRuleParams p = {
      .key_heads = in.q.size(2), .heads = in.v.size(2), .key_dim = in.q.size(3), .value_dim = in.v.size(3)};
  check.that(p.key_dim >= 1 && p.key_dim <= kMaxDeltaDim, "q must have K from 1 to ", kMaxDeltaDim, ", got ",
             p.key_dim);
  check.that(p.value_dim >= 1 && p.value_dim <= kMaxDeltaDim, "v must have V from 1 to ", kMaxDeltaDim, ", got ",
             p.value_dim);
  check.that(p.key_heads > 0 && p.heads > 0 && p.heads % p.key_heads == 0, "v must have a positive multiple of the ",
             p.key_heads, " heads of q, got ", p.heads);
  check.tensor("k", in.k, shape_of(in.q), "that of q", kFloatDtypes);
  check.tensor("v", in.v, {batch, length, p.heads, p.value_dim}, "the batch size and tokens of q", kFloatDtypes);
  check.tensor("g", in.g, {batch, length, p.heads}, "one for each head of v", kFloatDtypes);
  check.tensor("beta", in.beta, {batch, length, p.heads}, "one for each head of v", kFloatDtypes);
  p.rows = {.count = batch, .tokens = batch * length, .length = length};
  if (in.cu_seqlens) {
    check.rank("cu_seqlens", *in.cu_seqlens, 1, "[N + 1]");
    check.dtype("cu_seqlens", *in.cu_seqlens, kIndexDtypes);
    check.that(in.cu_seqlens->numel() > 0, "cu_seqlens must have shape [N + 1], got [0]");
    check.that(batch == 1, "q must have a batch size of 1 with cu_seqlens, got ", batch);
    p.rows.count = in.cu_seqlens->numel() - 1;
    p.rows.starts = view_of(in.cu_seqlens);
    if (kChecksIndices) check.starts("cu_seqlens", p.rows.starts, p.rows.count, length);
  }
  p.rows.slots = p.rows.count;
  check.tensor("initial_state", in.initial_state, state_shape(p), "a [K, V] for each sequence and head of v",
               {Dtype::kFloat32});
  p.q = views(in.q), p.k = views(in.k), p.v = views(in.v), p.g = views(in.g), p.beta = views(in.beta);
  p.initial = views.inputs.vectors(in.initial_state);
  p.scale = in.scale.value_or(1 / std::sqrt(static_cast<double>(p.key_dim)));
  p.normalizes = in.normalizes;
  return p;
}

std::tuple<Tensor, Tensor> gated_delta_rule(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g,
                                            const Tensor& beta, const OptionalTensor& initial_state,
                                            const OptionalTensor& cu_seqlens, std::optional<double> scale,
                                            bool normalizes, bool wants_final_state) {
  TokenViews views;
  DeltaRuleParams p = check_arguments(Checker("gated_delta_rule", "q", q),
                                      {q, k, v, g, beta, initial_state, cu_seqlens, scale, normalizes}, views);
  const Tensor out = allocate(q, shape_of(v), dtype_of(v));
  const Tensor final_state = allocate(q, wants_final_state ? state_shape(p) : Shape{0}, Dtype::kFloat32);
  p.out = views(out);
  p.final = view_of(final_state);
  if (p.out || p.final) launch(kernels().delta_rule, p, q);
  return {out, final_state};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> gated_delta_rule_backward(
    const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g, const Tensor& beta,
    const OptionalTensor& initial_state, const OptionalTensor& cu_seqlens, std::optional<double> scale, bool normalizes,
    const Tensor& out_grad, const OptionalTensor& final_grad) {
  const Checker check("gated_delta_rule_backward", "q", q);
  TokenViews views;
  const DeltaRuleParams p =
      check_arguments(check, {q, k, v, g, beta, initial_state, cu_seqlens, scale, normalizes}, views);
  check.tensor("out_grad", out_grad, shape_of(v), "that of v", kFloatDtypes);
  check.tensor("final_grad", final_grad, state_shape(p), "that of the state", {Dtype::kFloat32});
  const auto like = [&](const Tensor& input) { return allocate(q, shape_of(input), dtype_of(input)); };
  const Tensor q_grad = like(q), k_grad = like(k), v_grad = like(v), g_grad = like(g), beta_grad = like(beta);
  const Tensor initial_grad = allocate(q, initial_state ? state_shape(p) : Shape{0}, Dtype::kFloat32);
  const DeltaRuleBackwardParams backward = {p,
                                            views(out_grad),
                                            views.inputs.vectors(final_grad),
                                            views(q_grad),
                                            views(k_grad),
                                            views(v_grad),
                                            views(g_grad),
                                            views(beta_grad),
                                            view_of(initial_grad)};
  if (backward.q_grad || backward.initial_grad) launch(kernels().delta_rule_backward, backward, q);
  return {q_grad, k_grad, v_grad, g_grad, beta_grad, initial_grad};
}

}  // namespace

FUSEDOPS_KERNELS(m) {
  m.impl("gated_delta_rule", TORCH_BOX(&gated_delta_rule));
  m.impl("gated_delta_rule_backward", TORCH_BOX(&gated_delta_rule_backward));
}

}  // namespace fusedops
