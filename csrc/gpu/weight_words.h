// How the words of each weight format become fragments for matrix instructions.
//
// In one step along K, each of a row's four lanes loads one word. A word widens into one, two or four pieces of eight
// weights, and the four lanes' pieces make up one fragment's 32 inputs.
#pragma once

#include "gpu/lanes.h"
#include "gpu/octet.h"

namespace fusedops::gpu {

enum class Weights {
  k16Bit,    // Packed, or plain with aligned words.
  kStrided,  // Any other plain weight.
  kFloat8,
  kInt8,
  kInt4,
};

// Kernels load the aligned 32 bits that hold a scale, so that fp32 and bf16 scales take the same instruction. Of two
// bf16 scales, an odd row's is in the high half.
FUSEDOPS_DEVICE float scale_from_bits(uint32_t bits, bool is_bf16, bool odd_row) {
  return bit_cast<float>(bits << 16 * (is_bf16 && !odd_row) & (is_bf16 ? 0xffff0000 : 0xffffffff));
}

template <typename T, Weights Kind>
struct WeightWords {
  static constexpr bool kQuantised = Kind != Weights::k16Bit && Kind != Weights::kStrided;
  static constexpr int kPieces = !kQuantised ? 1 : Kind == Weights::kInt4 ? 4 : 2;
  static constexpr int kDepth = kPieces * kFragmentDepth;  // The inputs in a step.
  // A run is the pieces that share a scale. The two of an 8-bit word interleave, so they are one run. Each of int4's
  // four pieces is 32 adjacent inputs, and so a run of its own.
  static constexpr int kRunPieces = kPieces == 2 ? 2 : 1, kRuns = kPieces / kRunPieces;

  // Which octet of a row of x this lane multiplies by a piece.
  static FUSEDOPS_DEVICE int octet(int step, int piece) {
    return step * (kDepth / kOctet) + (kPieces == 2 ? 2 * fragment_slice() + piece : 4 * piece + fragment_slice());
  }

  // The fragment, counted along K, whose scale this lane loads. An int4 step spans up to four scale groups. Each of the
  // row's four lanes loads one scale, and scale_of_run shares it by shuffle.
  static FUSEDOPS_DEVICE int scale_fragment(int step) { return step * kPieces + fragment_slice() % kRuns; }

  static FUSEDOPS_DEVICE float scale_of_run(float own_scale, int run) {
    return kRuns == 1 ? own_scale : shuffle(own_scale, lane_index() + (run - fragment_slice()) * kSliceStride);
  }

  static FUSEDOPS_DEVICE Word widened(const Word& word, int piece) {
    const uint32_t* bits = word.at + piece * 4 / kPieces;
    if constexpr (Kind == Weights::kFloat8) return widen_float8<T, false>(bits[0], bits[1]);
    if constexpr (Kind == Weights::kInt8) return widen_int8<T>(bits[0], bits[1]);
    if constexpr (Kind == Weights::kInt4) return widen_int4<T>(bits[0]);
    return word;
  }

  static FUSEDOPS_DEVICE Fragment widened(const Fragment& words, int piece) {
    Fragment fragment;
    FUSEDOPS_UNROLL
    for (int i = 0; i < kFragmentRows; ++i) fragment.rows[i] = widened(words.rows[i], piece);
    return fragment;
  }
};

}  // namespace fusedops::gpu
