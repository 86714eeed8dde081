// The weight formats, each described once. fusedops/weights/formats.py has the same table, and layout.py the layouts.
//
// No switch over WeightFormat has a default, so the compiler names each place that a new format needs.
#pragma once

#include "views.h"

namespace fusedops {

enum class WeightFormat { kPlain, kBFloat16, kFloat16, kFloat32, kFloat8, kInt8, kInt4, kUint4, kMxfp4 };

// The sizes of a group of inputs that shares a scale, as a set. Each but the first is its own bit.
constexpr int64_t kWholeRow = 1, k8BitGroups = kWholeRow | 128, k4BitGroups = 32 | 64 | 128;

struct FormatTraits {
  Dtype dtype = Dtype::kOther;  // Of the values, before they were packed. kInt8 stands for any integer codes.
  int bits = 0;                 // 0 if this is no packed format.
  int cpu_word_bytes = 0;
  int64_t groups = 0;  // Empty if there are no scales.
  bool fp32_scales = false, bf16_scales = false;

  constexpr bool allows_group(int64_t group) const {
    return group == 0 ? groups & kWholeRow : group > 1 && (group & (group - 1)) == 0 && (groups & group);
  }
};

constexpr FormatTraits traits_of(WeightFormat format) {
  switch (format) {
    case WeightFormat::kPlain: break;
    case WeightFormat::kBFloat16: return {Dtype::kBFloat16, 16, 4};
    case WeightFormat::kFloat16: return {Dtype::kFloat16, 16, 2};
    case WeightFormat::kFloat32: return {Dtype::kFloat32, 32, 4};
    case WeightFormat::kFloat8: return {Dtype::kFloat8, 8, 2, k8BitGroups, true, false};
    case WeightFormat::kInt8: return {Dtype::kInt8, 8, 4, k8BitGroups, true, false};
    case WeightFormat::kInt4: return {Dtype::kInt8, 4, 4, k4BitGroups, true, true};
    case WeightFormat::kUint4: return {Dtype::kInt8, 4, 4, k4BitGroups, true, false};
    case WeightFormat::kMxfp4: return {Dtype::kInt8, 4, 4, 32, false, true};
  }
  return {};
}

constexpr int kInt4Offset = 8;  // int4 values are stored plus this.
// A uint4 group's zero point takes the place of the lowest bits of its fp32 scale, so one load brings both.
constexpr uint32_t kZeroPointMask = 15;

constexpr int64_t kPanelWidth = 16;      // Outputs that a packed weight interleaves.
constexpr int64_t kDepthAlignment = 32;  // A packed weight's K is padded with zeros to a multiple of this.

}  // namespace fusedops
