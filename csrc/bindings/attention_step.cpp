// qk_norm_rope_attention, the private op that is all of a decode step's attention.
#include "bindings/attention.h"
#include "bindings/backend.h"
#include "bindings/kv_cache.h"
#include "bindings/rotary.h"

namespace fusedops {

namespace {

// A writing op cannot also return a tensor under torch.compile, so the caller allocates `out`.
void qk_norm_rope_attention(const Tensor& out, const Tensor& k_cache, const Tensor& v_cache, const Tensor& arrivals,
                            const Tensor& qkv, const Tensor& cos, const Tensor& sin, const Tensor& slots,
                            const Tensor& seq_lens, const Tensor& block_table, const OptionalTensor& q_weight,
                            const OptionalTensor& k_weight, double eps, std::optional<int64_t> window,
                            std::optional<int64_t> max_keys, std::optional<double> scale, const OptionalTensor& sinks) {
  const Checker check("qk_norm_rope_attention", "out", out);
  check.rank("out", out, 3, "[B, Hq, D]");
  const Dtype dtype = check.dtype("out", out, kFloatDtypes);
  const int64_t batch = out.size(0), heads = out.size(1), head_dim = out.size(2);
  const KvCache cache =
      check_kv_cache(check, k_cache, v_cache, std::nullopt, std::nullopt, head_dim, {dtype, Dtype::kFloat8});
  check.that(out.is_contiguous() && head_dim >= 1 && head_dim <= kMaxHeadDim && cache.kv_heads > 0 &&
                 heads % cache.kv_heads == 0,
             "out must be contiguous, with a multiple of the cache's heads and D up to ", kMaxHeadDim, ", got ", out);
  check.tensor("qkv", qkv, {batch, heads + 2 * cache.kv_heads, head_dim}, "the heads of q, k and v", kFloatDtypes);
  check.tensor("arrivals", arrivals, {batch * heads}, "one for each head of out", {Dtype::kInt32});
  check.that(arrivals.is_contiguous(), "arrivals must be contiguous");
  check.tensor("slots", slots, {batch}, "the rows of qkv", kIndexDtypes);
  check.tensor("seq_lens", seq_lens, {batch}, "the rows of qkv", kIndexDtypes);
  check.tensor("q_weight", q_weight, {head_dim}, "the features of a head", kFloatDtypes);
  check.tensor("k_weight", k_weight, {head_dim}, "the features of a head", kFloatDtypes);
  Inputs inputs;
  const Rotary rotary = check_rotary(check, inputs, qkv, cos, sin, 1, std::nullopt, false);
  check.that(cos.size(cos.dim() - 2) == batch, "cos must have a row for each of the ", batch, " tokens, got ", cos);

  // The rotated queries pass through memory only where two kernels do the work.
  const Tensor queries = allocate(out, shape_of(out), dtype);
  AttentionParams attend = {.batch = batch,
                            .tokens = batch,
                            .heads = heads,
                            .q = view_of(queries),
                            .cache = cache,
                            .seq_lens = view_of(seq_lens),
                            .out = view_of(out)};
  check_block_table(check, attend, k_cache, block_table, "the rows of qkv");
  check_key_limits(check, attend, window, max_keys);
  check_softmax(check, attend, scale, sinks);
  const View heads_of_qkv = inputs.vectors(qkv);
  const auto from_head = [&](int64_t head) {
    View view = heads_of_qkv;
    view.data = view.at(0, head).data;
    return view;
  };
  if (out.numel() == 0) return;
  const CacheWriteParams write = {.tokens = batch,
                                  .heads = heads,
                                  .q = heads_of_qkv,
                                  .k = from_head(heads),
                                  .v = from_head(heads + cache.kv_heads),
                                  .q_weight = inputs.vectors(q_weight),
                                  .k_weight = inputs.vectors(k_weight),
                                  .eps = static_cast<float>(eps),
                                  .rotary = rotary,
                                  .slots = view_of(slots),
                                  .cache = cache,
                                  .q_out = attend.q,
                                  .table_rows = batch};
  if (kChecksIndices) {
    check_slots_and_positions(check, write);
    check_ranges(check, attend);
  }
  launch(kernels().attention_step, {write, attend, view_of(arrivals)}, out);
}

}  // namespace

FUSEDOPS_KERNELS(m) { m.impl("qk_norm_rope_attention", TORCH_BOX(&qk_norm_rope_attention)); }

}  // namespace fusedops
