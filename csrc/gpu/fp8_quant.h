// Quantisation to e4m3 with a scale for each group of a row. A group is 4 or 16 adjacent lanes.
#pragma once

#include "gpu/lanes.h"
#include "gpu/octet.h"

namespace fusedops::gpu {

constexpr float kSmallestPeak = 1e-4f;

// Rounded up so that no group straddles two rows' threads.
constexpr int64_t threads_per_row(int64_t width) { return round_up(width, 128) / kOctet; }

// The row and column of a thread's eight elements. A thread past the end of a row has a `count` of 0 or less.
struct OctetPlace {
  int64_t row, column, count;
};

FUSEDOPS_DEVICE OctetPlace place_of(int64_t thread, int64_t rows, int64_t width) {
  const int64_t column = take(thread, threads_per_row(width)) * kOctet;
  return {thread, column, thread < rows ? width - column : 0};
}

FUSEDOPS_DEVICE void store_scale(const Fp8Output& out, int64_t row, int64_t group, bool is_last, float scale) {
  if (out.scales.dtype == Dtype::kFloat32) {
    out.scales.get<float>(row, group) = scale;
    return;
  }
  uint8_t* const exponents = &out.scales.get<uint8_t>(row, group / 4);
  exponents[group % 4] = bit_cast<uint32_t>(scale) >> 23;
  for (int spare = group % 4 + 1; is_last && spare < 4; ++spare) exponents[spare] = 0;
}

struct Fp8Scale {
  float value, inverse;
};

// The whole warp must call this. Each `lanes` adjacent lanes hold one scale group.
FUSEDOPS_DEVICE Fp8Scale scale_of_group(const Octet& values, int lanes, bool round_scale) {
  // Magnitudes are compared as integers, so that a NaN counts as the largest.
  uint32_t peak_bits = bit_cast<uint32_t>(float{kSmallestPeak});
  FUSEDOPS_UNROLL
  for (int i = 0; i < kOctet; ++i) peak_bits = larger(peak_bits, bit_cast<uint32_t>(values.at[i]) & 0x7fffffff);
  const float peak = bit_cast<float>(max_lanes(peak_bits, lanes));
  float scale = peak / kFloat8Max;
  if (round_scale && scale == scale) scale = bit_cast<float>((bit_cast<uint32_t>(scale) + 0x7fffff) & 0x7f800000);
  return {scale, (round_scale ? 1 : kFloat8Max) / (round_scale ? scale : peak)};
}

// The whole warp must call this. `width` is the number of codes in a row. A padding row's values are zero, and so are
// its scales.
FUSEDOPS_DEVICE void quantize(const Fp8Output& out, int64_t width, const OctetPlace& at, const Octet& values,
                              bool padding) {
  const auto [scale, inverse] = scale_of_group(values, out.group / kOctet, out.round_scale);
  if (at.count <= 0) return;
  put_as<uint8_t>(out.codes.at(at.row).data + at.column, round_to_float8(values * inverse), at.count);
  if ((at.column & (out.group - 1)) == 0) {
    store_scale(out, at.row, at.column >> shift_for(out.group), at.column + out.group >= width, padding ? 0 : scale);
  }
}

struct Fp8Quant {
  static constexpr int kThreads = kBlockThreads;

  Fp8QuantParams p;

  FUSEDOPS_DEVICE void run(int64_t block) const {
    const OctetPlace at = place_of(grid_thread(block), p.rows, p.width);
    quantize(p.out, p.width, at, load(p.x.at(at.row) + at.column, at.count), false);
  }
};

inline void fp8_quant(const Fp8QuantParams& p, const Queue& queue) {
  launch_threads(queue, Fp8Quant{p}, p.rows * threads_per_row(p.width));
}

}  // namespace fusedops::gpu
