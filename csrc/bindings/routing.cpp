// route_tokens and combine_routes
#include "bindings/backend.h"
#include "bindings/checker.h"

namespace fusedops {

namespace {

constexpr int64_t kMaxRoutes = 1 << 16;

std::tuple<Tensor, Tensor, Tensor, Tensor> route_tokens(const Tensor& x, const Tensor& logits, int64_t top_k,
                                                        bool normalize) {
  const Checker check("route_tokens", "x", x);
  check.rank("x", x, 2, "[T, H]");
  const Dtype dtype = check.dtype("x", x, kFloatDtypes);
  check.rank("logits", logits, 2, "[T, E]");
  RouteParams p = {
      .tokens = x.size(0), .width = x.size(1), .experts = logits.size(1), .top_k = top_k, .normalize = normalize};
  check.tensor("logits", logits, {p.tokens, p.experts}, "the tokens of x", {Dtype::kFloat32});
  check.that(top_k >= 1 && top_k <= p.experts, "top_k must be from 1 to ", p.experts, ", got ", top_k);
  const int64_t routes = p.tokens * top_k;
  check.that(routes <= kMaxRoutes, "T * top_k must be at most ", kMaxRoutes, ", got ", routes);

  const Tensor rows = allocate(x, {routes, p.width}, dtype), weights = allocate(x, {routes}, Dtype::kFloat32);
  const Tensor sizes = allocate(x, {p.experts}, Dtype::kInt32), places = allocate(x, {p.tokens, top_k}, Dtype::kInt32);
  Inputs inputs;
  p.x = inputs.vectors(x);
  p.logits = view_of(logits);
  p.rows = view_of(rows);
  p.weights = view_of(weights);
  p.sizes = view_of(sizes);
  p.places = inputs.flat(places);
  launch(kernels().route, p, x);
  return {rows, weights, sizes, places};
}

Tensor combine_routes(const Tensor& residual, const Tensor& rows, const Tensor& places, const OptionalTensor& weights) {
  const Checker check("combine_routes", "residual", residual);
  check.rank("residual", residual, 2, "[T, H]");
  const Dtype dtype = check.dtype("residual", residual, kFloatDtypes);
  check.rank("places", places, 2, "[T, top_k]");
  CombineParams p = {.tokens = residual.size(0), .width = residual.size(1), .top_k = places.size(1)};
  check.tensor("places", places, {p.tokens, p.top_k}, "the tokens of residual", {Dtype::kInt32});
  const int64_t routes = p.tokens * p.top_k;
  check.tensor("rows", rows, {routes, p.width}, "one for each place", kFloatDtypes);
  check.tensor("weights", weights, {routes}, "one for each place", {Dtype::kFloat32});
  p.weights = view_of(weights);
  p.places = view_of(places);
  for (int64_t route = 0; kChecksIndices && route < routes; ++route) {
    const int64_t place = p.places.index(route / p.top_k, route % p.top_k);
    check.that(place >= 0 && place < routes, "places must be from 0 to ", routes - 1, ", got ", place);
  }

  const Tensor out = allocate(residual, shape_of(residual), dtype);
  if (out.numel() == 0) return out;
  Inputs inputs;
  p.residual = inputs.vectors(residual);
  p.rows = inputs.vectors(rows);
  p.out = view_of(out);
  launch(kernels().combine, p, out);
  return out;
}

}  // namespace

FUSEDOPS_KERNELS(m) {
  m.impl("route_tokens", TORCH_BOX(&route_tokens));
  m.impl("combine_routes", TORCH_BOX(&combine_routes));
}

}  // namespace fusedops
