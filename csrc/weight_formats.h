// The weight formats, each described once. fusedops/weights/formats.py has the same table, and layout.py the layouts.
//
// No switch over WeightFormat or Codes has a default, so the compiler names each place that a new one needs.
#pragma once

#include "views.h"

namespace fusedops {

// clang-format off
enum class WeightFormat {
  kPlain, kBFloat16, kFloat16, kFloat32, kFloat8, kInt8, kInt4, kUint4, kMxfp4, kInt5, kInt6,
  kQ4_0, kQ5_0, kQ8_0, kQ4_1, kQ5_1, kQ4_K, kQ5_K, kQ6_K, kIq4Nl, kIq4Xs,  // GGUF's
};
// clang-format on

// What a format's values are. Formats that differ only in their scales share their inner loops.
enum class Codes { kNone, kBFloat16, kFloat16, kFloat32, kFloat8, kInt8, kInt4, kUint4, kMxfp4, kInt5, kInt6, kIq4 };

// The sizes of a group of inputs that shares a scale, as a set. Each but the first is its own bit.
constexpr int64_t kWholeRow = 1, k8BitGroups = kWholeRow | 128, kLowBitGroups = 32 | 64 | 128;

// GGUF's formats keep their scales as their files do, in several 16-bit lines for each group: an fp16 scale, perhaps an
// fp16 offset, and perhaps a line for each 32 inputs with two int8 multipliers. The first multiplies the scale. The
// second multiplies the offset, or with `halves` takes the place of the first for the last 16 inputs.
struct ScaleLines {
  bool fp16 = false, offsets = false, multipliers = false, halves = false;

  constexpr int per_group(int group) const { return 1 + offsets + (multipliers ? group / 32 : 0); }
};

struct FormatTraits {
  Codes codes = Codes::kNone;
  Dtype dtype = Dtype::kOther;  // Of the values, before they were packed. kInt8 stands for any integer codes.
  int bits = 0;                 // 0 if this is no packed format.
  int cpu_word_bytes = 0;
  int64_t groups = 0;  // Empty if there are no scales.
  bool fp32_scales = false, bf16_scales = false;
  ScaleLines lines = {};

  constexpr bool allows_group(int64_t group) const {
    return group == 0 ? groups & kWholeRow : group > 1 && (group & (group - 1)) == 0 && (groups & group);
  }
  // A GPU holds such a format as nibbles and a plane of their higher bits. See gpu/gemm_planes.h.
  constexpr bool has_planes() const { return lines.fp16 || bits == 5 || bits == 6; }
  constexpr int gpu_bits() const { return codes == Codes::kIq4 ? 8 : bits; }
};

constexpr FormatTraits gguf_traits(Codes codes, int bits, ScaleLines lines = {}) {
  lines.fp16 = true;
  return {codes, Dtype::kInt8, bits, 4, lines.multipliers ? kLowBitGroups | 256 : 32, false, false, lines};
}

constexpr FormatTraits traits_of(WeightFormat format) {
  switch (format) {
    case WeightFormat::kPlain: break;
    case WeightFormat::kBFloat16: return {Codes::kBFloat16, Dtype::kBFloat16, 16, 4};
    case WeightFormat::kFloat16: return {Codes::kFloat16, Dtype::kFloat16, 16, 2};
    case WeightFormat::kFloat32: return {Codes::kFloat32, Dtype::kFloat32, 32, 4};
    case WeightFormat::kFloat8: return {Codes::kFloat8, Dtype::kFloat8, 8, 2, k8BitGroups, true, false};
    case WeightFormat::kInt8: return {Codes::kInt8, Dtype::kInt8, 8, 4, k8BitGroups, true, false};
    case WeightFormat::kInt4: return {Codes::kInt4, Dtype::kInt8, 4, 4, kLowBitGroups, true, true};
    case WeightFormat::kUint4: return {Codes::kUint4, Dtype::kInt8, 4, 4, kLowBitGroups, true, false};
    case WeightFormat::kMxfp4: return {Codes::kMxfp4, Dtype::kInt8, 4, 4, 32, false, true};
    case WeightFormat::kInt5: return {Codes::kInt5, Dtype::kInt8, 5, 4, kLowBitGroups, true, true};
    case WeightFormat::kInt6: return {Codes::kInt6, Dtype::kInt8, 6, 4, kLowBitGroups, true, true};
    case WeightFormat::kQ4_0: return gguf_traits(Codes::kInt4, 4);
    case WeightFormat::kQ5_0: return gguf_traits(Codes::kInt5, 5);
    case WeightFormat::kQ8_0: return gguf_traits(Codes::kInt8, 8);
    // Codes that go with an offset count from 0. The kernels read them as signed ones, and move the offset to match.
    case WeightFormat::kQ4_1: return gguf_traits(Codes::kInt4, 4, {.offsets = true});
    case WeightFormat::kQ5_1: return gguf_traits(Codes::kInt5, 5, {.offsets = true});
    case WeightFormat::kQ4_K: return gguf_traits(Codes::kInt4, 4, {.offsets = true, .multipliers = true});
    case WeightFormat::kQ5_K: return gguf_traits(Codes::kInt5, 5, {.offsets = true, .multipliers = true});
    case WeightFormat::kQ6_K: return gguf_traits(Codes::kInt6, 6, {.multipliers = true, .halves = true});
    case WeightFormat::kIq4Nl: return gguf_traits(Codes::kIq4, 4);
    case WeightFormat::kIq4Xs: return gguf_traits(Codes::kIq4, 4, {.multipliers = true});
  }
  return {};
}

constexpr int kInt4Offset = 8;  // int4 values are stored plus this.
// A uint4 group's zero point takes the place of the lowest bits of its fp32 scale, so one load brings both.
constexpr uint32_t kZeroPointMask = 15;

constexpr int64_t kPanelWidth = 16;      // Outputs that a packed weight interleaves.
constexpr int64_t kDepthAlignment = 32;  // A packed weight's K is padded with zeros to a multiple of this.

}  // namespace fusedops
