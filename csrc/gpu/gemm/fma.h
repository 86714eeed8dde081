// The GEMM on plain fp32 arithmetic, for operands that matrix instructions would round. A block has one panel, and
// 16 threads share the K of each of its 16 outputs.
#pragma once

#include "gpu/gemm/block.h"
#include "gpu/gemm/planes.h"
#include "gpu/gemm/weight_words.h"

namespace fusedops::gpu {

// The real values of an output's eight weights from `k` on. Packed 16-bit weights never come here.
FUSEDOPS_DEVICE Octet load_weights(const GemmParams& p, int64_t weight, int64_t output, int64_t k) {
  if (p.plane_bits) return Planes{p}.real(weight, output, k);
  std::byte* const data = p.weight.data + weight * p.groups.weight_bytes;
  const int64_t stride = p.weight.byte_strides[1];
  if (p.format == WeightFormat::kPlain) {
    std::byte* const source = data + output * p.weight.byte_strides[0] + k * stride;
    if (p.weight.dtype != Dtype::kFloat32) return widen(gather_as<uint16_t>(source, stride, p.k - k), p.weight.dtype);
    return bit_cast<Octet>(stride == 4 ? fetch_as<uint32_t>(source, p.k - k)
                                       : gather_as<uint32_t>(source, stride, p.k - k));
  }

  const int64_t panel = output / kPanelWidth, row = output % kPanelWidth;
  const auto word = [&](int64_t index) {
    if (p.fp8_rows) return data + output * p.weight.byte_strides[0] + index * sizeof(Word);
    return data + panel * p.weight.byte_strides[0] + index * stride + row * sizeof(Word);
  };
  if (p.format == WeightFormat::kFloat32) {
    const Word first = load_once(word(k / 4)), second = load_once(word(k / 4 + 1));
    return octet_of([&](int i) { return bit_cast<float>(i < 4 ? first.at[i % 4] : second.at[i % 4]); });
  }
  const Span scale = p.weight_scale.at(panel, k >> shift_for(p.weight_group)) + row;
  const std::byte* const scale_data = scale.data + weight * p.groups.weight_scale_bytes;
  const uint32_t scale_bits = scale.dtype == Dtype::kFloat32
                                  ? *reinterpret_cast<const uint32_t*>(scale_data)
                                  : uint32_t{*reinterpret_cast<const uint16_t*>(scale_data)} << 16;
  Octet weights;
  visit_weights(p.format, [&](auto kind) {
    using Words = WeightWords<Float16, kind.value>;
    // This inverts Words::octet, and moves the piece to the front of a word.
    const int64_t step = k / Words::kDepth, octet = k % Words::kDepth / kOctet;
    const int slice = Words::kPieces == 2 ? octet / 2 : octet % 4, piece = Words::kPieces == 2 ? octet % 2 : octet / 4;
    const uint32_t* const bits = reinterpret_cast<const uint32_t*>(word(4 * step + slice)) + piece * 4 / Words::kPieces;
    const Word first_piece = {{bits[0], Words::kPieces == 2 ? bits[1] : 0}};
    weights = widen_word<Float16>(Words::widened(first_piece, 0, {scale_bits})) * Words::factor({scale_bits});
  });
  return weights;
}

struct FmaGemm {
  static constexpr int kThreads = kBlockThreads, kHeight = 8, kWidth = kPanelWidth, kDepth = kOctet;
  static constexpr int kTurns = kThreads / kWidth, kLeastThreads = kThreads;

  struct Shared {
    float sums[kTurns][kHeight][kWidth];
  };

  GemmPlan plan;

  FUSEDOPS_DEVICE void run(int64_t index) const {
    const GemmParams& p = plan.p;
    const GemmBlock block = plan.block(index, kWidth);
    if (block.rows.count == 0) return;
    const int column = thread_index() % kWidth, turn = thread_index() / kWidth;
    const bool grouped_x = p.scales_x_along_k();

    float sums[kHeight] = {};
    for (int64_t k = (block.first_step + turn) * int64_t{kDepth}; k < block.end_step * int64_t{kDepth};
         k += kTurns * kDepth) {
      const Octet weights = load_weights(p, block.rows.weight, weight_row(block.column + column, p.n, p.swiglu), k);
      FUSEDOPS_UNROLL
      for (int r = 0; r < kHeight; ++r) {
        if (r >= block.rows.count) continue;
        const int64_t row = block.rows.first + r;
        const float scale = grouped_x ? p.x_scale.get<float>(row, k >> shift_for(p.x_group)) : 1;
        sums[r] += dot(load<kAnyDtype>(p.x.at(row) + k, p.k - k), weights) * scale;
      }
    }

    auto& shared = shared_memory<Shared>();
    FUSEDOPS_UNROLL
    for (int r = 0; r < kHeight; ++r) shared.sums[turn][r][column] = sums[r];
    sync_block();
    plan.finish<kWidth>(block, shared.sums, kTurns);
  }
};

}  // namespace fusedops::gpu
