// Decides whether the lean GEMM takes the operands, and chooses its tile and grid.
#pragma once

#include <bit>

#include "gpu/gemm/lean_kernel.h"
#include "gpu/gemm/lean_planes.h"

namespace fusedops::gpu {

constexpr int64_t kLeanGemmRows = kTileSize;  // For one weight, on average.

// A weight of 16-bit values whose rows, if it is plain, are aligned words.
inline bool has_words(const GemmParams& p) {
  return p.format != WeightFormat::kPlain || (p.weight.byte_strides[1] == 2 && has_whole_octets(p.weight, 1, p.k) &&
                                              p.groups.weight_bytes % sizeof(Word) == 0);
}

inline bool fits_lean_gemm(const GemmParams& p) {
  constexpr int64_t kMaxSize = 1 << 24;  // Leaves room to count past the end.
  const auto fits_epilogue = [&](const View& view, int64_t rows) {
    const bool typed = view.dtype == Dtype::kFloat32 || view.dtype == p.x.dtype;
    return !view || (typed && view.offset(rows - 1, 0, 0) + p.n * sizeof(float) <= UINT32_MAX);
  };
  const int64_t weight_rows = p.has_rows() ? p.n : ceil_div(p.n, kPanelWidth);
  return size_of(p.x.dtype) == 2 && p.k > 0 && p.weight && larger(p.n, p.k) <= kMaxSize &&
         p.m <= kLeanGemmRows * (p.grouped ? p.groups.count : 1) && p.m <= kMaxGridHeight &&
         p.groups.count <= kMaxGridHeight && has_lean_rows(p.x, {p.m}, p.k) && has_words(p) &&
         weight_rows * p.weight.byte_strides[0] / sizeof(Word) <= INT_MAX &&
         fits_epilogue(p.bias, p.grouped ? p.groups.weights : 1) && fits_epilogue(p.residual, p.m) &&
         fits_epilogue(p.out, p.m);
}

// Whether tiles of 8 rows will do. Groups differ in size, so their tiles have room for twice the average.
inline bool has_few_rows(const GemmParams& p) { return p.grouped ? 2 * p.m <= 8 * p.groups.count : p.m <= 8; }

inline LeanGemmArguments lean_gemm_arguments(const GemmParams& p) {
  const bool plain = p.has_rows();
  const auto in_words = [](int64_t bytes) { return static_cast<uint32_t>(bytes / sizeof(Word)); };
  return {
      .weights = reinterpret_cast<const Word*>(p.weight.data),
      .panel_stride = in_words(p.weight.byte_strides[0] * (plain ? kPanelWidth : 1)),
      .row_stride = plain ? in_words(p.weight.byte_strides[0]) : 1,
      .word_stride = static_cast<uint32_t>(plain ? 1 : kPanelWidth),
      .words = static_cast<int>(plain ? in_words(p.k * size_of(p.weight.dtype))
                                      : p.weight.byte_strides[0] / p.weight.byte_strides[1]),
      .frozen = p.frozen,
      .scales = reinterpret_cast<const uint32_t*>(p.weight_scale.data),
      .scale_panel_stride = static_cast<uint32_t>(p.weight_scale.byte_strides[0] / size_of(p.weight_scale.dtype)),
      .group_shift = shift_for(p.weight_group) - shift_for(kFragmentDepth),
      .last_group = static_cast<int>((p.k - 1) >> shift_for(p.weight_group)),
      .bf16_scales = p.weight_scale.dtype == Dtype::kBFloat16,
      .x = reinterpret_cast<const Word*>(p.x.data),
      .x_stride = in_words(p.x.byte_strides[0]),
      .m = static_cast<int>(p.m),
      .n = static_cast<int>(p.n),
      .octets = static_cast<int>(p.k / kOctet),
      .bias = EpilogueRows::of(p.bias),
      .residual = EpilogueRows::of(p.residual),
      .out = EpilogueRows::of(p.out),
      .swiglu = p.swiglu,
      .gating = p.gating,
      .grouped = p.grouped,
      .groups = p.groups,
  };
}

template <int Width, int Height, typename Kernel>
void launch_lean_grid_of_tiles(Kernel kernel, const GemmParams& p, const Queue& queue) {
  const int64_t row_tiles = row_tile_bound(p, Height);
  // A dense GEMM's blocks are all resident at once. A grouped one has more, since some find no rows and end at once.
  const int64_t blocks = kernel.kBlocksPerSm * multiprocessors(queue) * (p.grouped ? 4 : 1);
  kernel.tiles = ceil_div(column_count(p), Width);
  kernel.blocks = smaller(ceil_div(blocks, row_tiles), kernel.tiles);
  launch_lean(queue, kernel, kernel.blocks, row_tiles);
}

template <typename T, Weights Kind, bool ScalesAlongK, int Width, int Height>
void launch_lean_gemm_tiles(const GemmParams& p, const Queue& queue) {
  const LeanGemm<T, Kind, ScalesAlongK, Width, Height> kernel = {lean_gemm_arguments(p)};
  launch_lean_grid_of_tiles<Width, Height>(kernel, p, queue);
}

template <typename T, Weights Kind, bool ScalesAlongK, int Height>
void launch_lean_gemm_rows(const GemmParams& p, const Queue& queue) {
  // A low-bit weight has few bytes for each load of x, so gate and up, the widest, share those loads more widely. With
  // 16 rows, a 4-bit weight has no registers left for that.
  if constexpr (constexpr int kBits = traits_of(Kind).bits; kBits == 8 || (kBits == 4 && Height == 8)) {
    if (p.swiglu) return launch_lean_gemm_tiles<T, Kind, ScalesAlongK, 32, Height>(p, queue);
  }
  // Tiles of 16 columns would leave half of the SMs idle.
  if (Height == 8 && !p.swiglu && !p.grouped && p.n <= 8 * multiprocessors(queue)) {
    return launch_lean_gemm_tiles<T, Kind, ScalesAlongK, 8, 8>(p, queue);
  }
  launch_lean_gemm_tiles<T, Kind, ScalesAlongK, 16, Height>(p, queue);
}

template <typename T, Weights Kind, bool ScalesAlongK>
void launch_lean_gemm(const GemmParams& p, const Queue& queue) {
  has_few_rows(p) ? launch_lean_gemm_rows<T, Kind, ScalesAlongK, 8>(p, queue)
                  : launch_lean_gemm_rows<T, Kind, ScalesAlongK, 16>(p, queue);
}

template <typename T, Weights Kind>
void launch_lean_gemm_scales(const GemmParams& p, const Queue& queue) {
  constexpr int64_t kGroups = traits_of(Kind).groups;
  if constexpr (kGroups > kWholeRow) {
    if (p.weight_group) return launch_lean_gemm<T, Kind, true>(p, queue);
  }
  if constexpr (kGroups == 0 || kGroups & kWholeRow) launch_lean_gemm<T, Kind, false>(p, queue);
}

template <typename T, int HighBits, Terms Form>
void launch_lean_planes_of(const GemmParams& p, const Queue& queue) {
  LeanPlanesGemm<T, HighBits, Form> kernel = {{lean_gemm_arguments(p)}};
  kernel.steps = ceil_div(p.k, WeightWords<T, Weights::kInt4>::kDepth);
  kernel.group_shift = std::countr_zero<uint64_t>(p.weight_group / kFragmentDepth);
  kernel.last_fragment = (p.k - 1) / kFragmentDepth;
  kernel.group_lines = p.scale_lines.per_group(p.weight_group);
  kernel.lines = p.scale_lines;
  launch_lean_grid_of_tiles<kTileSize, kLeanPlanesRows>(kernel, p, queue);
}

// Only formats of four and five bits have offsets, and only one of six has halves.
template <typename T>
void launch_lean_planes(const GemmParams& p, const Queue& queue) {
  if (p.scale_lines.halves) return launch_lean_planes_of<T, 2, Terms::kHalves>(p, queue);
  if (p.scale_lines.offsets) {
    return p.plane_bits == 4 ? launch_lean_planes_of<T, 0, Terms::kCodesAndOffset>(p, queue)
                             : launch_lean_planes_of<T, 1, Terms::kCodesAndOffset>(p, queue);
  }
  if (p.plane_bits == 4) return launch_lean_planes_of<T, 0, Terms::kCodes>(p, queue);
  if (p.plane_bits == 5) return launch_lean_planes_of<T, 1, Terms::kCodes>(p, queue);
  if (p.plane_bits == 6) return launch_lean_planes_of<T, 2, Terms::kCodes>(p, queue);
  launch_lean_planes_of<T, 4, Terms::kCodes>(p, queue);
}

inline bool try_lean_gemm(const GemmParams& p, const Queue& queue) {
  if (!queue.lean.any) return false;
  if (!fits_lean_gemm(p) || (p.plane_bits && !(queue.lean.planes && has_few_rows(p)))) return false;
  visit_16_bit(p.x.dtype, [&]<typename T>() {
    if (p.plane_bits) return launch_lean_planes<T>(p, queue);
    visit_weights(p.format, [&](auto kind) { launch_lean_gemm_scales<T, kind.value>(p, queue); });
  });
  return true;
}

}  // namespace fusedops::gpu
