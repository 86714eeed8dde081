// Deals tokens out to a mixture's experts, and collects their results.

// Fills in a token's experts, likeliest first, and their weights.
inline void choose_experts(const RouteParams& p, int64_t token, std::vector<uint64_t>& ranks, Route* routes) {
  const auto logit = [&](int64_t expert) { return p.logits.get<float>(token, expert); };
  for (int64_t expert = 0; expert < p.experts; ++expert) ranks[expert] = rank_of(logit(expert), expert);
  std::partial_sort(ranks.begin(), ranks.begin() + p.top_k, ranks.end(), [](uint64_t a, uint64_t b) { return a > b; });
  const float peak = logit(index_of(ranks[0]));
  double total = 0;
  for (int64_t i = 0; i < (p.normalize ? p.top_k : p.experts); ++i) {
    const int32_t expert = index_of(ranks[i]);
    const float weight = std::exp(logit(expert) - peak);
    if (i < p.top_k) routes[i] = {expert, weight};
    total += weight;
  }
  for (int64_t i = 0; i < p.top_k; ++i) routes[i].weight /= total;
}

inline void route(const RouteParams& p) {
  const int64_t count = p.tokens * p.top_k;
  std::vector<Route> routes(count);
  parallel_for(p.tokens, grain_for(16 * p.experts), [&](int64_t begin, int64_t end) {
    std::vector<uint64_t> ranks(p.experts);
    for (int64_t token = begin; token < end; ++token) choose_experts(p, token, ranks, &routes[token * p.top_k]);
  });

  std::vector<int32_t> next(p.experts);
  for (const Route& route : routes) ++next[route.expert];
  for (int32_t expert = 0, row = 0; expert < p.experts; ++expert) {
    p.sizes.get<int32_t>(expert) = next[expert];
    row += std::exchange(next[expert], row);
  }
  for (int64_t i = 0; i < count; ++i) p.places.get<int32_t>(i) = next[routes[i].expert]++;

  parallel_for(count, grain_for(p.width), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = p.places.index(i);
      p.weights.get<float>(row) = routes[i].weight;
      std::copy_n(p.x.at(i / p.top_k).data, p.width * size_of(p.x.dtype), p.rows.at(row).data);
    }
  });
}

inline void combine(const CombineParams& p) {
  parallel_for(p.tokens, grain_for(p.top_k * p.width), [&](int64_t begin, int64_t end) {
    float* const sums = task_scratch(p.width);
    for (int64_t token = begin; token < end; ++token) {
      load_row(sums, p.residual.at(token), p.width);
      for (int64_t i = 0; i < p.top_k; ++i) {
        const int64_t place = p.places.index(token, i);
        const Vec weight = splat(p.weights ? p.weights.get<float>(place) : 1);
        visit_floats(p.rows.at(place), [&](const auto* row) {
          for_each_vector(p.width, [&](int64_t column, int lanes) FUSEDOPS_INLINE_LAMBDA {
            store(sums + column, fma(load(row + column, lanes), weight, load(sums + column, lanes)), lanes);
          });
        });
      }
      store_row(p.out.at(token), sums, p.width);
    }
  });
}
