// sample_tokens, the private op that ends a step of the decoder.
#include "bindings/backend.h"
#include "bindings/checker.h"

namespace fusedops {

namespace {

constexpr int64_t kMaxVocab = 1 << 22;

Tensor sample_tokens(const Tensor& logits, const Tensor& filters, const OptionalTensor& allowed) {
  const Checker check("sample_tokens", "logits", logits);
  check.rank("logits", logits, 2, "[R, vocab]");
  check.dtype("logits", logits, {Dtype::kFloat32});
  SampleParams p = {.rows = logits.size(0), .vocab = logits.size(1)};
  check.that(p.vocab >= 1 && p.vocab <= kMaxVocab, "vocab must be from 1 to ", kMaxVocab, ", got ", p.vocab);
  check.tensor("filters", filters, {p.rows, 5}, "the rows of logits", {Dtype::kFloat32});
  check.tensor("allowed", allowed, {p.rows, ceil_div(p.vocab, 32)}, "a bit for each logit", {Dtype::kInt32});
  const Tensor tokens = allocate(logits, {p.rows}, Dtype::kInt32);
  if (p.rows == 0) return tokens;
  Inputs inputs;
  p.logits = inputs.vectors(logits);
  p.filters = inputs.vectors(filters);
  p.allowed = inputs.vectors(allowed);
  p.tokens = view_of(tokens);
  launch(kernels().sample, p, logits);
  return tokens;
}

}  // namespace

FUSEDOPS_KERNELS(m) { m.impl("sample_tokens", TORCH_BOX(&sample_tokens)); }

}  // namespace fusedops
