// The Hopper GEMM's operands: how a weight's codes become wgmma's operand A, and x its operand B.
//
// Dequantising in the fewest instructions yields a row's inputs out of order. A first kernel therefore copies x in that
// same order, and tile by tile, so that plain bulk copies bring everything and there are no tensor maps.
#pragma once

#include "gpu/gemm/lean_kernel.h"
#include "kernels_cuda/sm90/ptx.h"

namespace fusedops::gpu {

// The inputs in one stage of the pipeline.
constexpr int stage_depth(int bits) { return bits == 4 ? 128 : 64; }

// Which input, of a chunk of four octets, lane `t` of a row holds in half `e` of its pair number `i`.
constexpr int staged_input(int bits, int t, int i, int e) {
  if (bits == 16) return 8 * i + 2 * t + e;
  return bits == 8 ? i / 2 * 16 + 4 * t + i % 2 + 2 * e : 8 * t + i % 2 * 4 + i / 2 + 2 * e;
}

// Copies x as [row tile][octet along K][row][8], padded with zeros. A thread has one chunk of one row.
template <int Bits>
struct StageInputs {
  static constexpr int kThreads = 128, kBlocksPerSm = 4, kRows = 16, kChunks = kThreads / kRows, kChunkOctets = 4;

  TypedRows<BFloat16> x;  // Or fp16, since the values are only moved.
  Word* staged;
  RowTile<int>* row_tiles;  // For a grouped GEMM, this kernel also notes the rows and the weight of each tile.
  RowGroups groups;
  int m, octets, padded_octets, height;

  FUSEDOPS_DEVICE void run(Grid block) const {
    let_next_kernel_start();
    const int tile = block.x, row = block.z * kRows + thread_index() % kRows;
    const int chunk = block.y * kChunks + thread_index() / kRows;
    wait_for_previous_kernel();
    const RowTile<int> rows = find_row_tile<int>(row_tiles != nullptr, groups, m, tile, height);
    if (row_tiles && row == 0 && chunk == 0) row_tiles[tile] = rows;
    if (rows.count == 0 || chunk * kChunkOctets >= padded_octets) return;

    Word words[kChunkOctets] = {};
    FUSEDOPS_UNROLL
    for (int i = 0; i < kChunkOctets; ++i) {
      const int octet = Bits == 4 ? chunk / 4 * 16 + 4 * i + chunk % 4 : 4 * chunk + i;
      if (row < rows.count && octet < octets) words[i] = x.at(octet, rows.first + row);
    }
    const auto input = [&](int index) { return words[index / 8].at[index / 2 % 4] >> index % 2 * 16 & 0xffff; };
    Word* const target = staged + (static_cast<size_t>(tile) * padded_octets + chunk * kChunkOctets) * height + row;
    FUSEDOPS_UNROLL
    for (int i = 0; i < kChunkOctets; ++i) {
      Word word;
      FUSEDOPS_UNROLL
      for (int t = 0; t < 4; ++t)
        word.at[t] = input(staged_input(Bits, t, i, 0)) | input(staged_input(Bits, t, i, 1)) << 16;
      target[i * height] = word;
    }
  }
};

// A 4-bit group's scale and zero point, each twice over as a pair of T.
struct PairScale {
  uint32_t factor, zero;
};

// Pair number `i` of the weights in 32 bits of codes. The scale of a 4-bit group multiplies them here, in 16 bits. That
// of an 8-bit row waits for the epilogue.
template <typename T, Weights Kind>
FUSEDOPS_DEVICE uint32_t dequantized_pair(uint32_t codes, int i, PairScale scale) {
  using ptx::mask_into;
  constexpr uint32_t kCounts = kMantissaCounts<T>, kSigns = 0x80008000;
  // See gpu/low_bit.h for each of these conversions.
  if constexpr (Kind == Weights::kInt8) {
    const uint32_t low = codes >> 8 * i;
    return subtract_pairs<T>(mask_into(low, 0x007f007f, kCounts), mask_into(low, 0x00800080, kCounts));
  } else if constexpr (Kind == Weights::kFloat8) {
    constexpr int kShift = kIsBFloat16<T> ? 4 : 1;
    const uint32_t high = codes << 8 * (1 - i);
    return multiply_pairs<T>(mask_into(high >> kShift, 0x7f007f00 >> kShift, high & kSigns),
                             kIsBFloat16<T> ? 0x7b807b80 : 0x5c005c00);
  } else if constexpr (Kind == Weights::kMxfp4) {
    constexpr int kShift = kIsBFloat16<T> ? 6 : 3;
    const uint32_t high = codes << 4 * (3 - i);
    const uint32_t values = multiply_pairs<T>(mask_into(high >> kShift, 0x70007000 >> kShift, high & kSigns),
                                              kIsBFloat16<T> ? 0x7e807e80 : 0x74007400);
    return multiply_pairs<T>(values, scale.factor);
  } else if constexpr (Kind == Weights::kUint4) {
    return multiply_pairs<T>(subtract_pairs<T>(mask_into(codes >> 4 * i, 0x000f000f, kCounts), scale.zero),
                             scale.factor);
  } else {
    return codes;
  }
}

}  // namespace fusedops::gpu
