// qk_norm_rope_cache
#include "bindings/kv_cache.h"
#include "bindings/rotary.h"
#include "bindings/backend.h"

namespace fusedops {

namespace {

// A writing op cannot also return a tensor under torch.compile, so the caller allocates q_out.
void qk_norm_rope_cache(const Tensor& q_out, const Tensor& k_cache, const Tensor& v_cache,
                        const OptionalTensor& k_scale, const OptionalTensor& v_scale, const Tensor& q, const Tensor& k,
                        const Tensor& v, const Tensor& cos, const Tensor& sin, const Tensor& slots,
                        const OptionalTensor& positions, const OptionalTensor& q_weight, const OptionalTensor& k_weight,
                        double eps, std::optional<int64_t> rotary_dim, bool interleaved) {
  const Checker check("qk_norm_rope_cache", "q_out", q_out);
  check.rank("q", q, 3, "[T, Hq, D]");
  const Dtype dtype = check.dtype("q", q, kFloatDtypes);
  const int64_t head_dim = q.size(2);
  CacheWriteParams p = {};
  p.tokens = q.size(0);
  p.heads = q.size(1);
  p.cache = check_kv_cache(check, k_cache, v_cache, k_scale, v_scale, head_dim,
                           {Dtype::kBFloat16, Dtype::kFloat16, Dtype::kFloat32, Dtype::kFloat8});
  check.tensor("k", k, {p.tokens, p.cache.kv_heads, head_dim}, "the tokens of q, the heads of the cache", {dtype});
  check.tensor("v", v, shape_of(k), "that of k", {dtype});
  Inputs inputs;
  p.rotary = check_rotary(check, inputs, q, cos, sin, 1, rotary_dim, interleaved);
  p.table_rows = cos.size(cos.dim() - 2);
  check.that(positions || p.table_rows >= p.tokens, "cos must have a row for each of the ", p.tokens, " tokens, got ",
             cos);
  check.tensor("slots", slots, {p.tokens}, "the tokens of q", kIndexDtypes);
  check.tensor("positions", positions, {p.tokens}, "the tokens of q", kIndexDtypes);
  check.tensor("q_weight", q_weight, {head_dim}, "the features of a head", kFloatDtypes);
  check.tensor("k_weight", k_weight, {head_dim}, "the features of a head", kFloatDtypes);
  check.that(eps >= 0, "eps must be at least 0, got ", eps);
  check.dtype("out_dtype", q_out, kFloatDtypes);
  check.that(shape_of(q_out) == shape_of(q) && q_out.is_contiguous(), "q_out must be contiguous with the shape of q");
  for (const auto& [name, cache] : {std::pair{"k_cache", &k_cache}, std::pair{"v_cache", &v_cache}}) {
    check.writable(name, *cache);
    check.apart(name, *cache,
                {{"q", q},
                 {"k", k},
                 {"v", v},
                 {"cos", cos},
                 {"sin", sin},
                 {"slots", slots},
                 {"positions", positions},
                 {"q_weight", q_weight},
                 {"k_weight", k_weight},
                 {"k_scale", k_scale},
                 {"v_scale", v_scale}});
  }
  check.apart("k_cache", k_cache, {{"v_cache", v_cache}});
  p.slots = view_of(slots);
  p.positions = view_of(positions);
  if (kChecksIndices) check_slots_and_positions(check, p);

  p.q = inputs.vectors(q);
  p.k = inputs.vectors(k);
  p.v = inputs.vectors(v);
  p.q_weight = inputs.vectors(q_weight);
  p.k_weight = inputs.vectors(k_weight);
  p.eps = eps;
  p.q_out = view_of(q_out);
  if (head_dim > 0) launch(kernels().cache_write, p, q);
}

}  // namespace

FUSEDOPS_KERNELS(m) { m.impl("qk_norm_rope_cache", TORCH_BOX(&qk_norm_rope_cache)); }

}  // namespace fusedops
