// x / sqrt(mean(x^2) + eps) * weight, plus any residual.

template <typename T>
FUSEDOPS_INLINE float inverse_rms(const T* x, int64_t width, float eps) {
  Vec sums[4] = {};  // Four chains hide the latency of the FMA.
  int64_t i = 0;
  for (; i + 4 * kLanes <= width; i += 4 * kLanes) {
    FUSEDOPS_UNROLL
    for (int v = 0; v < 4; ++v) {
      const Vec value = load(x + i + v * kLanes);
      sums[v] = fma(value, value, sums[v]);
    }
  }
  for_each_vector(width - i, [&](int64_t j, int lanes) FUSEDOPS_INLINE_LAMBDA {
    const Vec value = load(x + i + j, lanes);
    sums[0] = fma(value, value, sums[0]);
  });
  return 1 / std::sqrt(sum_lanes(sums[0] + sums[1] + (sums[2] + sums[3])) / width + eps);
}

// `weight` may be null, and `out` may be `x`.
template <typename In, typename Out>
void normalize(const In* x, const float* weight, Out* out, int64_t width, float eps) {
  const float scale = inverse_rms(x, width, eps);
  for_each_vector(width, [&](int64_t i, int lanes) FUSEDOPS_INLINE_LAMBDA {
    const Vec normalized = load(x + i, lanes) * scale;
    store(out + i, weight ? normalized * load(weight + i, lanes) : normalized, lanes);
  });
}

// Returns `target`, or null if there is no weight.
inline const float* widen_weight(float* target, const View& weight, int64_t width) {
  if (!weight) return nullptr;
  load_row(target, weight.at(), width);
  return target;
}

inline void rms_norm(const RmsNormParams& p) {
  const float* weight = widen_weight(call_scratch(p.width), p.weight, p.width);
  parallel_for(p.rows, grain_for(p.width), [&](int64_t begin, int64_t end) {
    // The sum with a residual is rounded only once, so the normalised row waits in fp32.
    float* const sums = p.residual ? task_scratch(p.width) : nullptr;
    for (int64_t row = begin; row < end; ++row) {
      const Span target = sums ? Span{reinterpret_cast<std::byte*>(sums), Dtype::kFloat32} : p.out.at(row);
      visit_floats(p.x.at(row), [&](const auto* x) {
        visit_floats(target, [&](auto* out) { normalize(x, weight, out, p.width, p.eps); });
      });
      if (!sums) continue;
      add_row(sums, p.residual.at(row), p.width);
      store_row(p.out.at(row), sums, p.width);
    }
  });
}

inline void add_rms_norm(const AddRmsNormParams& p) {
  const float* weight = widen_weight(call_scratch(p.width), p.weight, p.width);
  parallel_for(p.rows, grain_for(2 * p.width), [&](int64_t begin, int64_t end) {
    float* const sums = task_scratch(p.width);
    for (int64_t row = begin; row < end; ++row) {
      load_row(sums, p.x.at(row), p.width);
      add_row(sums, p.residual.at(row), p.width);
      store_row(p.sum.at(row), sums, p.width);
      visit_floats(p.sum.at(row), [&](const auto* sum) {
        visit_floats(p.out.at(row), [&](auto* out) { normalize(sum, weight, out, p.width, p.eps); });
      });
    }
  });
}

// With u for the normalised row and g for grad * weight, x's gradient is (g - u * mean(g * u)) / rms.
inline void rms_norm_backward_row(const RmsNormBackwardParams& p, int64_t row, const float* weight,
                                  float* weight_grad) {
  const int64_t padded = round_up(p.width, kLanes);
  float *const unit = task_scratch(2 * padded), *const grad = unit + padded;
  store(unit + padded - kLanes, Vec{}), store(grad + padded - kLanes, Vec{});
  load_row(unit, p.x.at(row), p.width);
  load_row(grad, p.grad.at(row), p.width);
  const float inverse = inverse_rms(unit, p.width, p.eps);
  Vec products = {};
  for_each_vector(p.width, [&](int64_t i, int lanes) FUSEDOPS_INLINE_LAMBDA {
    const Vec u = load(unit + i) * inverse, dy = load(grad + i), g = weight ? dy * load(weight + i, lanes) : dy;
    if (weight_grad) store(weight_grad + i, fma(dy, u, load(weight_grad + i, lanes)), lanes);
    products = fma(g, u, products);
    store(unit + i, u), store(grad + i, g);
  });
  const float mean = sum_lanes(products) / p.width;
  for (int64_t i = 0; i < padded; i += kLanes) store(grad + i, (load(grad + i) - load(unit + i) * mean) * inverse);
  if (p.added_grad) add_row(grad, p.added_grad.at(row), p.width);
  store_row(p.x_grad.at(row), grad, p.width);
}

inline void rms_norm_backward(const RmsNormBackwardParams& p) {
  const float* weight = widen_weight(call_scratch(p.width), p.weight, p.width);
  parallel_for(p.rows, kNormGradRows, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      float* const weight_grad = p.weight_grads ? &p.weight_grads.get<float>(row / kNormGradRows) : nullptr;
      if (weight_grad && row % kNormGradRows == 0) std::fill_n(weight_grad, p.width, 0.0f);
      rms_norm_backward_row(p, row, weight, weight_grad);
    }
  });
}
