// rope_repeat and its gradient. Without v, the third result of each is empty.
#include "bindings/rotary.h"
#include "bindings/backend.h"

namespace fusedops {

namespace {

using RopeResults = std::tuple<Tensor, Tensor, Tensor>;

// Fills in everything but the head counts of k and v, and the outputs.
RopeRepeatParams check_rope_inputs(const Checker& check, Inputs& inputs, const Tensor& q, const Tensor& k,
                                   const OptionalTensor& v, const Tensor& cos, const Tensor& sin,
                                   std::optional<int64_t> rotary_dim, bool interleaved) {
  check.rank("q", q, 4, "[B, Hq, S, D]");
  check.rank("k", k, 4, "[B, Hkv, S, D]");
  const Dtype dtype = check.dtype("q", q, kFloatDtypes);
  RopeRepeatParams p = {};
  p.batch = q.size(0);
  p.heads = q.size(1);
  p.positions = q.size(2);
  p.head_dim = q.size(3);
  check.tensor("k", k, {p.batch, k.size(1), p.positions, p.head_dim}, "the batch size, positions and head size of q",
               {dtype});
  check.tensor("v", v, shape_of(k), "that of k", {dtype});
  p.rotary = check_rotary(check, inputs, q, cos, sin, p.batch, rotary_dim, interleaved);
  check.that(cos.size(cos.dim() - 2) == p.positions, "cos must have the ", p.positions, " positions of q, got ", cos);
  p.q = inputs.vectors(q);
  p.k = inputs.vectors(k);
  p.v = inputs.vectors(v);
  return p;
}

RopeResults launch_rope(decltype(kernels().rope_repeat) kernel, RopeRepeatParams p, const Tensor& q, bool has_v,
                        int64_t out_kv_heads) {
  const Shape kv_shape = {p.batch, out_kv_heads, p.positions, p.head_dim};
  const Tensor q_out = allocate(q, shape_of(q), dtype_of(q)), k_out = allocate(q, kv_shape, dtype_of(q));
  const Tensor v_out = allocate(q, has_v ? kv_shape : Shape{0}, dtype_of(q));
  p.q_out = view_of(q_out);
  p.k_out = view_of(k_out);
  p.v_out = view_of(v_out);
  if (p.head_dim > 0) launch(kernel, p, q);
  return {q_out, k_out, v_out};
}

RopeResults rope_repeat(const Tensor& q, const Tensor& k, const OptionalTensor& v, const Tensor& cos, const Tensor& sin,
                        std::optional<int64_t> rotary_dim, bool interleaved, bool repeat) {
  const Checker check("rope_repeat", "q", q);
  Inputs inputs;
  RopeRepeatParams p = check_rope_inputs(check, inputs, q, k, v, cos, sin, rotary_dim, interleaved);
  p.kv_heads = k.size(1);
  check.that(!repeat || (p.kv_heads > 0 && p.heads % p.kv_heads == 0), "q must have a multiple of k's ", p.kv_heads,
             " heads, got ", p.heads);
  p.copies = repeat ? p.heads / p.kv_heads : 1;
  return launch_rope(kernels().rope_repeat, p, q, v.has_value(), p.kv_heads * p.copies);
}

// q, k and v are the gradients of the forward op's results, and kv_heads is the head count of its input k.
RopeResults rope_repeat_backward(const Tensor& q, const Tensor& k, const OptionalTensor& v, const Tensor& cos,
                                 const Tensor& sin, std::optional<int64_t> rotary_dim, bool interleaved,
                                 int64_t kv_heads) {
  const Checker check("rope_repeat_backward", "q", q);
  Inputs inputs;
  RopeRepeatParams p = check_rope_inputs(check, inputs, q, k, v, cos, sin, rotary_dim, interleaved);
  p.kv_heads = kv_heads;
  p.copies = kv_heads > 0 ? k.size(1) / kv_heads : 0;
  check.that(kv_heads >= 0 && p.copies * kv_heads == k.size(1), "k must have a multiple of ", kv_heads, " heads, got ",
             k.size(1));
  return launch_rope(kernels().rope_repeat_backward, p, q, v.has_value(), kv_heads);
}

}  // namespace

FUSEDOPS_KERNELS(m) {
  m.impl("rope_repeat", TORCH_BOX(&rope_repeat));
  m.impl("rope_repeat_backward", TORCH_BOX(&rope_repeat_backward));
}

}  // namespace fusedops
