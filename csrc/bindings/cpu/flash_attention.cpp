// flash_attention and its gradients. fusedops/ops/flash_attention.py has what other devices do.
//
// Here the tokens come before the heads: q is [B, Sq, Hq, D], and k and v are [B, Sk, Hkv, D].
#include "bindings/attention.h"
#include "bindings/backend.h"

namespace fusedops {

namespace {

struct Visibility {
  const OptionalTensor& mask;  // [B, Sq, Sk]
  const OptionalTensor& cu_seqlens;
  bool causal;
  std::optional<int64_t> window;
};

// The params of a call, and the tensors that only they refer to.
class AttentionCall {
 public:
  AttentionCall(const Checker& check, const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& sinks,
                const Visibility& visibility, double scale) {
    check.rank("q", q, 4, "[B, Sq, Hq, D]");
    check.rank("k", k, 4, "[B, Sk, Hkv, D]");
    const Dtype dtype = check.dtype("q", q, kFloatDtypes);
    const int64_t batch = q.size(0), queries = q.size(1), keys = k.size(1), kv_heads = k.size(2), dim = q.size(3);
    check.that(dim >= 1 && dim <= kMaxHeadDim && kv_heads > 0 && q.size(2) % kv_heads == 0 && keys <= INT32_MAX,
               "q and k do not fit each other, with shapes ", q, " and ", k);
    check.tensor("k", k, {batch, keys, kv_heads, dim}, "the batch and the features of q", {dtype});
    check.tensor("v", v, shape_of(k), "that of k", {dtype});
    check.tensor("mask", visibility.mask, {batch, queries, keys}, "the queries and the keys", {Dtype::kBool});
    p = {.batch = batch, .tokens = batch * queries, .heads = q.size(2), .capacity = keys, .q = by_token(q)};
    p.cache = {
        .k = by_head(k), .v = by_head(v), .kv_heads = kv_heads, .page_size = keys, .head_dim = dim, .pages = batch};
    p.is_prefill = true;
    check_softmax(check, p, scale, sinks);
    p.q_starts = view_of(held_.emplace_back(allocate(q, {batch + 1}, Dtype::kInt64)));
    for (int64_t row = 0; row <= batch; ++row) p.q_starts.get<int64_t>(row) = row * queries;
    p.query_keys = view_of(held_.emplace_back(allocate(q, {p.tokens, 2}, Dtype::kInt64)));
    find_ranges(check, visibility, queries);
    if (visibility.mask) narrow_ranges(view_of(*visibility.mask), queries);
  }

  // Joins the first two dimensions, with a copy if their strides need one.
  View by_token(const Tensor& tensor) {
    const Shape shape = {tensor.size(0) * tensor.size(1), tensor.size(2), tensor.size(3)};
    return inputs_.vectors(held_.emplace_back(torch::stable::reshape(tensor, shape)));
  }

  AttentionParams p;

 private:
  View by_head(const Tensor& tensor) {
    View view = inputs_.vectors(tensor);
    std::swap(view.byte_strides[1], view.byte_strides[2]);
    return view;
  }

  KeyRange& range_of(int64_t token) const { return p.query_keys.get<KeyRange>(token); }

  void find_ranges(const Checker& check, const Visibility& visibility, int64_t queries) {
    const int64_t keys = p.capacity, window = std::min(visibility.window.value_or(INT64_MAX), keys + queries);
    check.that(visibility.window.value_or(1) >= 1, "window must be at least 1, got ", window);
    View starts;
    int64_t sequences = 0, sequence = 0;
    if (visibility.cu_seqlens) {
      check.rank("cu_seqlens", *visibility.cu_seqlens, 1, "[N + 1]");
      check.dtype("cu_seqlens", *visibility.cu_seqlens, kIndexDtypes);
      starts = view_of(*visibility.cu_seqlens), sequences = visibility.cu_seqlens->size(0) - 1;
      check.that(sequences >= 0 && p.batch == 1 && queries == keys,
                 "cu_seqlens needs one row, with a key for each query");
      check.starts("cu_seqlens", starts, sequences, keys);
    }
    for (int64_t token = 0; token < p.tokens; ++token) {
      const int64_t position = token % queries + keys - queries;
      KeyRange own = {0, keys};
      if (starts) {
        while (sequence < sequences && starts.index(sequence + 1) <= token) ++sequence;
        own = sequence < sequences ? KeyRange{starts.index(sequence), starts.index(sequence + 1)} : KeyRange{};
      }
      own = {std::max(own.begin, position + 1 - window),
             std::min(own.end, position + (visibility.causal ? 1 : window))};
      range_of(token) = own.begin < own.end ? own : KeyRange{};
    }
  }

  // Most masks leave each query one unbroken range of keys, and the kernels then never look at the mask.
  void narrow_ranges(const View& mask, int64_t queries) {
    for (int64_t token = 0; token < p.tokens; ++token) {
      const std::byte* const row = mask.at(token / queries, token % queries).data;
      const auto is_hidden = [&](int64_t key) { return row[key * mask.byte_strides[2]] == std::byte{0}; };
      auto& [begin, end] = range_of(token);
      while (begin < end && is_hidden(begin)) ++begin;
      while (begin < end && is_hidden(end - 1)) --end;
      if (begin == end) begin = end = 0;  // No key is read for it, since padding may hold NaN.
      for (int64_t key = begin; key < end && !p.query_mask; ++key) {
        if (is_hidden(key)) p.query_mask = mask;
      }
    }
  }

  Inputs inputs_;
  std::vector<Tensor> held_;
};

std::tuple<Tensor, Tensor> flash_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                                           const OptionalTensor& sinks, const OptionalTensor& mask,
                                           const OptionalTensor& cu_seqlens, bool causal, std::optional<int64_t> window,
                                           double scale) {
  const Checker check("flash_attention", "q", q);
  AttentionCall call(check, q, k, v, sinks, {mask, cu_seqlens, causal, window}, scale);
  const Tensor out = allocate(q, shape_of(q), dtype_of(q));
  const Tensor lse = allocate(q, {q.size(0), q.size(1), q.size(2)}, Dtype::kFloat32);
  if (out.numel() == 0) return {out, lse};
  call.p.out = call.by_token(out);
  call.p.lse = *rows_in_place(lse);
  launch(kernels().attention, call.p, q);
  return {out, lse};
}

std::tuple<Tensor, Tensor, Tensor> flash_attention_backward(const Tensor& grad, const Tensor& out, const Tensor& lse,
                                                            const Tensor& q, const Tensor& k, const Tensor& v,
                                                            const OptionalTensor& sinks, const OptionalTensor& mask,
                                                            const OptionalTensor& cu_seqlens, bool causal,
                                                            std::optional<int64_t> window, double scale) {
  const Checker check("flash_attention_backward", "grad", grad);
  AttentionCall call(check, q, k, v, sinks, {mask, cu_seqlens, causal, window}, scale);
  check.tensor("grad", grad, shape_of(q), "that of q", kFloatDtypes);
  check.tensor("out", out, shape_of(q), "that of q", kFloatDtypes);
  check.tensor("lse", lse, {q.size(0), q.size(1), q.size(2)}, "the queries and their heads", {Dtype::kFloat32});
  const auto like = [](const Tensor& tensor) { return allocate(tensor, shape_of(tensor), dtype_of(tensor)); };
  const Tensor q_grad = like(q), k_grad = like(k), v_grad = like(v);
  if (call.p.batch == 0) return {q_grad, k_grad, v_grad};
  Inputs inputs;
  call.p.out = call.by_token(out);
  call.p.lse = inputs.rows(lse);
  launch(kernels().attention_backward,
         {call.p, call.by_token(grad), call.by_token(q_grad), view_of(k_grad), view_of(v_grad)}, q);
  return {q_grad, k_grad, v_grad};
}

}  // namespace

FUSEDOPS_KERNELS(m) {
  m.impl("flash_attention", TORCH_BOX(&flash_attention));
  m.impl("flash_attention_backward", TORCH_BOX(&flash_attention_backward));
}

}  // namespace fusedops
