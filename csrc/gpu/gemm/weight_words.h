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
  kUint4,
  kMxfp4,
};

// Calls body(Kind), with Kind as a constant, for a weight that is not fp32, taking a plain one to have aligned words.
// The formats that have planes never come here.
template <typename Body>
constexpr void visit_weights(WeightFormat format, Body body) {
  switch (traits_of(format).codes) {
    case Codes::kNone:
    case Codes::kBFloat16:
    case Codes::kFloat16:
    case Codes::kFloat32: return body(std::integral_constant<Weights, Weights::k16Bit>());
    case Codes::kFloat8: return body(std::integral_constant<Weights, Weights::kFloat8>());
    case Codes::kInt8: return body(std::integral_constant<Weights, Weights::kInt8>());
    case Codes::kInt4: return body(std::integral_constant<Weights, Weights::kInt4>());
    case Codes::kUint4: return body(std::integral_constant<Weights, Weights::kUint4>());
    case Codes::kMxfp4: return body(std::integral_constant<Weights, Weights::kMxfp4>());
    case Codes::kInt5:
    case Codes::kInt6:
    case Codes::kIq4: break;
  }
}

using fusedops::traits_of;

constexpr FormatTraits traits_of(Weights kind) {
  switch (kind) {
    case Weights::k16Bit:
    case Weights::kStrided: break;
    case Weights::kFloat8: return traits_of(WeightFormat::kFloat8);
    case Weights::kInt8: return traits_of(WeightFormat::kInt8);
    case Weights::kInt4: return traits_of(WeightFormat::kInt4);
    case Weights::kUint4: return traits_of(WeightFormat::kUint4);
    case Weights::kMxfp4: return traits_of(WeightFormat::kMxfp4);
  }
  return traits_of(WeightFormat::kBFloat16);
}

// A scale as fp32, with its zero point if it has one.
struct GroupScale {
  uint32_t bits;
};

template <typename T, Weights Kind>
struct WeightWords {
  static constexpr int kBits = traits_of(Kind).bits;
  static constexpr bool kQuantized = kBits < 16, kHasZeroPoints = Kind == Weights::kUint4;
  static constexpr bool kMayHaveBf16Scales = traits_of(Kind).bf16_scales,
                        kMayHaveFp32Scales = traits_of(Kind).fp32_scales;
  static constexpr int kPieces = 16 / kBits;
  static constexpr int kDepth = kPieces * kFragmentDepth;  // The inputs in a step.
  // A run is the pieces that share a scale. The two of an 8-bit word interleave, so they are one run. Each of a 4-bit
  // word's four pieces is 32 adjacent inputs, and so a run of its own.
  static constexpr int kRunPieces = kPieces == 2 ? 2 : 1, kRuns = kPieces / kRunPieces;

  // Which octet of a row of x this lane multiplies by a piece.
  static FUSEDOPS_DEVICE int octet(int step, int piece) {
    return step * (kDepth / kOctet) + (kPieces == 2 ? 2 * fragment_slice() + piece : 4 * piece + fragment_slice());
  }

  // The fragment, counted along K, whose scale this lane loads. A 4-bit step spans up to four scale groups. Each of the
  // row's four lanes loads one scale, and scale_of_run shares it by shuffle.
  static FUSEDOPS_DEVICE int scale_fragment(int step) { return step * kPieces + fragment_slice() % kRuns; }

  static FUSEDOPS_DEVICE bool has_bf16_scales(bool given_in_bf16) {
    return kMayHaveBf16Scales && (given_in_bf16 || !kMayHaveFp32Scales);
  }

  // Kernels load the aligned 32 bits that hold a scale, so that fp32 and bf16 scales take the same instruction. Of two
  // bf16 scales, an odd row's is in the high half.
  static FUSEDOPS_DEVICE GroupScale scale_from(uint32_t loaded, bool is_bf16, bool odd_row) {
    return {loaded << 16 * (is_bf16 && !odd_row) & (is_bf16 ? 0xffff0000 : 0xffffffff)};
  }

  static FUSEDOPS_DEVICE GroupScale scale_of_run(GroupScale own, int run) {
    return kRuns == 1 ? own
                      : GroupScale{shuffle_bits(own.bits, lane_index() + (run - fragment_slice()) * kSliceStride)};
  }

  static FUSEDOPS_DEVICE float factor(GroupScale scale) {
    return !kQuantized ? 1 : bit_cast<float>(kHasZeroPoints ? scale.bits & ~kZeroPointMask : scale.bits);
  }

  // The weights, less any zero point, which only have to be multiplied by factor(scale).
  static FUSEDOPS_DEVICE Word widened(const Word& word, int piece, GroupScale scale) {
    const uint32_t* bits = word.at + piece * 4 / kPieces;
    switch (Kind) {
      case Weights::k16Bit:
      case Weights::kStrided: break;
      case Weights::kFloat8: return widen_float8<T, false>(bits[0], bits[1]);
      case Weights::kInt8: return widen_int8<T>(bits[0], bits[1]);
      case Weights::kInt4: return widen_uint4<T>(bits[0], kInt4Offset);
      case Weights::kUint4: return widen_uint4<T>(bits[0], scale.bits & kZeroPointMask);
      case Weights::kMxfp4: return widen_e2m1<T>(bits[0]);
    }
    return word;
  }

  static FUSEDOPS_DEVICE Fragment widened(const Fragment& words, int piece, const GroupScale (&scales)[kFragmentRows]) {
    Fragment fragment;
    FUSEDOPS_UNROLL
    for (int i = 0; i < kFragmentRows; ++i) fragment.rows[i] = widened(words.rows[i], piece, scales[i]);
    return fragment;
  }
};

}  // namespace fusedops::gpu
