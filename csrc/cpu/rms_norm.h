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
