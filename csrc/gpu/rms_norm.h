// RMS normalisation. A row of up to 8192 stays in registers; a longer one's tail is read again, from the cache.
#pragma once

#include "gpu/rms_norm_lean.h"

namespace fusedops::gpu {

FUSEDOPS_DEVICE float inverse_rms(float sum_of_squares, int64_t width, float eps) {
  return 1 / sqrt(sum_of_squares / static_cast<float>(width) + eps);
}

struct RmsNorm {
  static constexpr int kThreads = kBlockThreads, kHeld = 4;
  using Shared = RowTeam::Shared;

  RmsNormParams p;
  RowTeam team;

  FUSEDOPS_DEVICE void run(int64_t block) const {
    const int64_t row = team.row(block), first = team.member() * kOctet, step = team.threads * kOctet;
    if (row >= p.rows) return;
    const Span x = p.x.at(row);
    const auto fetch_weight = [&](int64_t column) {
      return p.weight ? fetch(p.weight.at() + column, p.width - column) : RawOctet{};
    };

    RawOctet held[kHeld], weights[kHeld];
    FUSEDOPS_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      held[i] = fetch(x + first + i * step, p.width - first - i * step);
      weights[i] = fetch_weight(first + i * step);
    }
    float squares = 0;
    const auto add_squares = [&](const Octet& values) { squares += dot(values, values); };
    FUSEDOPS_UNROLL
    for (int i = 0; i < kHeld; ++i) add_squares(widen(held[i], x.dtype));
    for (int64_t column = first + kHeld * step; column < p.width; column += step) {
      add_squares(load(x + column, p.width - column));
    }

    const float factor = inverse_rms(team.sum(squares), p.width, p.eps);
    const auto finish = [&](int64_t column, const RawOctet& values, const RawOctet& weight) {
      Octet y = widen(values, x.dtype) * factor;
      if (p.weight) y = y * widen(weight, p.weight.dtype);
      if (p.residual) y = y + load(p.residual.at(row) + column, p.width - column);
      store(p.out.at(row) + column, y, p.width - column);
    };
    FUSEDOPS_UNROLL
    for (int i = 0; i < kHeld; ++i) finish(first + i * step, held[i], weights[i]);
    for (int64_t column = first + kHeld * step; column < p.width; column += step) {
      finish(column, fetch(x + column, p.width - column), fetch_weight(column));
    }
  }
};

inline void rms_norm(const RmsNormParams& p, const Queue& queue) {
  if (try_lean_rms_norm(p, queue)) return;
  const RowTeam team(p.width);
  launch_threads(queue, RmsNorm{p, team}, p.rows * team.threads);
}

}  // namespace fusedops::gpu
