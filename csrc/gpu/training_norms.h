// add_rms_norm, and the gradients of both norms. A team reads its row twice, the second time from the cache.
#pragma once

#include "gpu/rms_norm.h"

namespace fusedops::gpu {

FUSEDOPS_DEVICE Octet times_weight(const Octet& values, const View& weight, int64_t column, int64_t count) {
  return weight ? values * load(weight.at() + column, count) : values;
}

struct AddRmsNorm {
  static constexpr int kThreads = kBlockThreads;
  using Shared = RowTeam::Shared;

  AddRmsNormParams p;
  RowTeam team;

  FUSEDOPS_DEVICE void run(int64_t block) const {
    const int64_t row = team.row(block), first = team.member() * kOctet, step = team.threads * kOctet;
    if (row >= p.rows) return;
    const auto rounded_sum = [&](int64_t column) {
      const Octet sum =
          load(p.x.at(row) + column, p.width - column) + load(p.residual.at(row) + column, p.width - column);
      return widen(narrow(sum, p.sum.dtype), p.sum.dtype);
    };
    float squares = 0;
    for (int64_t column = first; column < p.width; column += step) {
      const Octet sum = rounded_sum(column);
      store(p.sum.at(row) + column, sum, p.width - column);
      squares += dot(sum, sum);
    }
    const float factor = inverse_rms(team.sum(squares), p.width, p.eps);
    for (int64_t column = first; column < p.width; column += step) {
      const int64_t count = p.width - column;
      store(p.out.at(row) + column, times_weight(rounded_sum(column) * factor, p.weight, column, count), count);
    }
  }
};

inline void add_rms_norm(const AddRmsNormParams& p, const Queue& queue) {
  const RowTeam team(p.width);
  launch_threads(queue, AddRmsNorm{p, team}, p.rows * team.threads);
}

// With u for the normalised row and g for grad * weight, x's gradient is (g - u * mean(g * u)) / rms.
struct RmsNormInputGrad {
  static constexpr int kThreads = kBlockThreads;
  using Shared = RowTeam::Shared;

  RmsNormBackwardParams p;
  RowTeam team;
  float* inverses;  // Each row's 1 / rms goes here, if the weight's gradient is wanted.

  FUSEDOPS_DEVICE void run(int64_t block) const {
    const int64_t row = team.row(block), first = team.member() * kOctet, step = team.threads * kOctet;
    if (row >= p.rows) return;
    const auto x_at = [&](int64_t column) { return load(p.x.at(row) + column, p.width - column); };
    const auto g_at = [&](int64_t column) {
      return times_weight(load(p.grad.at(row) + column, p.width - column), p.weight, column, p.width - column);
    };
    float squares = 0, products = 0;
    for (int64_t column = first; column < p.width; column += step) {
      const Octet x = x_at(column);
      squares += dot(x, x), products += dot(x, g_at(column));
    }
    const float inverse = inverse_rms(team.sum(squares), p.width, p.eps);
    if (team.threads > kLanes) sync_block();  // The second sum reuses the first one's shared memory.
    const float mean = team.sum(products) * inverse / static_cast<float>(p.width);
    if (inverses && team.member() == 0) inverses[row] = inverse;
    for (int64_t column = first; column < p.width; column += step) {
      Octet x_grad = (g_at(column) + x_at(column) * (-inverse * mean)) * inverse;
      if (p.added_grad) x_grad = x_grad + load(p.added_grad.at(row) + column, p.width - column);
      store(p.x_grad.at(row) + column, x_grad, p.width - column);
    }
  }
};

// A thread sums an octet of columns over one part of the rows, in order.
struct RmsNormWeightGrad {
  static constexpr int kThreads = 128;

  RmsNormBackwardParams p;
  const float* inverses;

  FUSEDOPS_DEVICE void run(int64_t block) const {
    int64_t part = grid_thread(block, kThreads);
    const int64_t column = take(part, ceil_div(p.width, kOctet)) * kOctet, count = p.width - column;
    const int64_t first = part * kNormGradRows, end = smaller(first + kNormGradRows, p.rows);
    if (first >= end) return;
    Octet sums = {};
    for (int64_t row = first; row < end; ++row) {
      sums = sums + load(p.grad.at(row) + column, count) * (load(p.x.at(row) + column, count) * inverses[row]);
    }
    store(p.weight_grads.at(part) + column, sums, count);
  }
};

inline void rms_norm_backward(const RmsNormBackwardParams& p, const Queue& queue) {
  const RowTeam team(p.width);
  auto* const inverses = p.weight_grads ? reinterpret_cast<float*>(queue.workspace(p.rows * sizeof(float))) : nullptr;
  launch_threads(queue, RmsNormInputGrad{p, team, inverses}, p.rows * team.threads);
  if (!inverses) return;
  launch_threads(queue, RmsNormWeightGrad{p, inverses}, ceil_div(p.rows, kNormGradRows) * ceil_div(p.width, kOctet));
}

}  // namespace fusedops::gpu
