// One step along K of a GEMM on matrix instructions. Weights go from memory to registers and no further: each
// lane loads one word for each of its rows of a panel, and widens it there into one, two or four fragments.
#pragma once

#include "gpu/gemm_block.h"

namespace fusedops::gpu {

enum class Weights {
  k16Bit,    // Packed, or plain with aligned words.
  kStrided,  // Any other plain weight.
  kFloat8,
  kInt8,
  kInt4,
};

// x is aligned and of type T. With GroupedX, its scales change along K.
template <typename T, Weights Kind, bool GroupedX>
struct MatrixStep {
  static constexpr bool kQuantised = Kind != Weights::k16Bit && Kind != Weights::kStrided;
  // How full of scales or addresses the registers get, which limits a kernel's shape.
  static constexpr bool kCrowded = Kind == Weights::kInt4 || Kind == Weights::kStrided || (GroupedX && !kQuantised);
  static constexpr bool kOverfull = Kind == Weights::kInt4 && GroupedX;
  static constexpr int kPieces = !kQuantised ? 1 : Kind == Weights::kInt4 ? 4 : 2;  // Fragments in a word.
  static constexpr int kDepth = kPieces * kFragmentDepth;
  // A run of pieces shares a scale. Those of an 8-bit word interleave, and each of int4's is 32 adjacent inputs.
  static constexpr int kRunPieces = kPieces == 2 ? 2 : 1, kRuns = kPieces / kRunPieces;

  // Which octet of a row of x this lane has in a piece.
  static FUSEDOPS_DEVICE int octet(int step, int piece) {
    return step * (kDepth / kOctet) + (kPieces == 2 ? 2 * fragment_slice() + piece : 4 * piece + fragment_slice());
  }

  static FUSEDOPS_DEVICE int octets(const GemmParams& p) { return ceil_div(p.k, kOctet); }

  // This lane's share of one step of a panel, as it lies in memory.
  struct Loaded {
    Fragment words;
    uint32_t scales[kFragmentRows];  // With four runs, each of a row's four lanes has one's.
  };

  class Panel {
   public:
    // Outputs past the last one read those before it, or padding.
    FUSEDOPS_DEVICE void open(const GemmParams& p, const GemmBlock& block, int64_t first_output) {
      const int64_t weight = larger(block.rows.weight, 0), panel = smaller(first_output, p.n - 1) / kPanelWidth;
      const std::byte* const data = p.weight.data + weight * p.groups.weight_bytes;
      FUSEDOPS_UNROLL
      for (int i = 0; i < kFragmentRows; ++i) {
        rows_[i] = data + (is_plain(p) ? p.weight.offset(smaller(first_output + fragment_row(i), p.n - 1), 0, 0)
                                       : p.weight.offset(panel, 0, 0) + fragment_row(i) * sizeof(Word));
      }
      scales_ = p.weight_scale.at(panel).data + weight * p.groups.weight_scale_bytes;
    }

    // Unless `present`, the weights are zeros.
    template <bool Once>
    FUSEDOPS_DEVICE Loaded load(const GemmParams& p, int step, bool present) const {
      const int word = 4 * step + fragment_slice();
      Loaded loaded;
      FUSEDOPS_UNROLL
      for (int i = 0; i < kFragmentRows; ++i) {
        if constexpr (Kind == Weights::kStrided) {
          const int64_t k = int64_t{word} * kOctet, stride = p.weight.byte_strides[1];
          loaded.words.rows[i] = gather_as<uint16_t>(rows_[i] + k * stride, stride, present ? p.k - k : 0).word();
        } else {
          const int stride = sizeof(Word) * (is_plain(p) ? 1 : kPanelWidth);
          const std::byte* source =
              or_zeros(rows_[i] + int64_t{word} * stride, present && (kQuantised || word < octets(p)));
          loaded.words.rows[i] = Once ? load_once(source) : *reinterpret_cast<const Word*>(source);
        }
        if constexpr (kQuantised) {
          // The aligned 32 bits that hold the scale, so that fp32 and bf16 scales take the same load.
          const int group = group_of(p, step * kPieces + fragment_slice() % kRuns, p.weight_group);
          loaded.scales[i] =
              reinterpret_cast<const uint32_t*>(scales_)[(group * kPanelWidth + fragment_row(i)) >> has_bf16_scales(p)];
        }
      }
      return loaded;
    }

   private:
    const std::byte *rows_[kFragmentRows], *scales_;
  };

  static FUSEDOPS_DEVICE bool is_plain(const GemmParams& p) { return !kQuantised && p.format == WeightFormat::kPlain; }
  static FUSEDOPS_DEVICE bool has_bf16_scales(const GemmParams& p) {
    return Kind == Weights::kInt4 && p.weight_scale.dtype == Dtype::kBFloat16;
  }

  // The group, of `size` inputs, that holds a fragment's 32. Those past the end of K take the last.
  static FUSEDOPS_DEVICE int group_of(const GemmParams& p, int fragment, int64_t size) {
    return smaller<int>(fragment, (p.k - 1) / kFragmentDepth) >>
           smaller(shift_for(size) - shift_for(kFragmentDepth), 31);
  }

  static FUSEDOPS_DEVICE float weight_scale(const GemmParams& p, const Loaded& loaded, int i, int run) {
    if constexpr (!kQuantised) return 1;
    const bool bf16 = has_bf16_scales(p), low_half = bf16 && fragment_row(0) % 2 == 0;
    const float scale = bit_cast<float>(loaded.scales[i] << 16 * low_half & (bf16 ? 0xffff0000 : 0xffffffff));
    return kRuns == 1 ? scale : shuffle(scale, lane_index() + (run - fragment_slice()) * kSliceStride);
  }

  static FUSEDOPS_DEVICE Fragment widened(const Fragment& words, int piece) {
    Fragment fragment = words;
    FUSEDOPS_UNROLL
    for (int i = 0; i < kFragmentRows; ++i) {
      const uint32_t* bits = words.rows[i].at + piece * 4 / kPieces;
      if constexpr (Kind == Weights::kFloat8) fragment.rows[i] = widen_float8<T, false>(bits[0], bits[1]);
      if constexpr (Kind == Weights::kInt8) fragment.rows[i] = widen_int8<T>(bits[0], bits[1]);
      if constexpr (Kind == Weights::kInt4) fragment.rows[i] = widen_int4<T>(bits[0]);
    }
    return fragment;
  }

  // sums[panel][tile] holds outputs by rows of x. inputs_of(tile, piece) gives a fragment of x.
  template <int Panels, int Tiles, typename InputsOf>
  static FUSEDOPS_DEVICE void multiply(const GemmParams& p, const GemmBlock& block, int step,
                                       const Loaded (&loaded)[Panels], InputsOf inputs_of,
                                       Tile (&sums)[Panels][Tiles]) {
    // An 8-bit step covers two groups of 32, in its first two slices and its last two. Each takes a pass of its own.
    const int passes = GroupedX && kRunPieces == 2 && p.x_group == kFragmentDepth ? 2 : 1;
    FUSEDOPS_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      Fragment weights[Panels][kRunPieces];
      float scales[Panels][kFragmentRows];
      FUSEDOPS_UNROLL
      for (int panel = 0; panel < Panels; ++panel) {
        FUSEDOPS_UNROLL
        for (int i = 0; i < kRunPieces; ++i) weights[panel][i] = widened(loaded[panel].words, run * kRunPieces + i);
        FUSEDOPS_UNROLL
        for (int i = 0; i < kFragmentRows; ++i) scales[panel][i] = weight_scale(p, loaded[panel], i, run);
      }
      FUSEDOPS_NO_UNROLL
      for (int pass = 0; pass < passes; ++pass) {
        const int x_group = group_of(p, step * kPieces + run + pass, p.x_group);
        FUSEDOPS_UNROLL
        for (int tile = 0; tile < Tiles; ++tile) {
          Fragment inputs[kRunPieces];
          FUSEDOPS_UNROLL
          for (int i = 0; i < kRunPieces; ++i) {
            inputs[i] = inputs_of(tile, run * kRunPieces + i);
            if (passes == 2 && fragment_slice() / 2 != pass) inputs[i] = {};
          }
          const ColumnScales x_scales = column_scales(p, block, tile, x_group);
          FUSEDOPS_UNROLL
          for (int panel = 0; panel < Panels; ++panel) {
            add_product(sums[panel][tile], weights[panel], inputs, scales[panel], x_scales);
          }
        }
      }
    }
  }

 private:
  struct ColumnScales {
    float at[4];
  };

  static FUSEDOPS_DEVICE ColumnScales column_scales(const GemmParams& p, const GemmBlock& block, int tile, int group) {
    const float* const first = reinterpret_cast<const float*>(p.x_scale.at(block.rows.first).data) + group;
    ColumnScales scales;
    FUSEDOPS_UNROLL
    for (int j = 0; j < 4; ++j) {
      const int row = smaller<int>(tile * kTileSize + tile_column(j), block.rows.count - 1);
      scales.at[j] = GroupedX ? first[row * (p.x_scale.byte_strides[0] / 4)] : 1;
    }
    return scales;
  }

  // Scales multiply the fp32 product, so nothing is rounded on the way.
  static FUSEDOPS_DEVICE void add_product(Tile& sums, const Fragment (&weights)[kRunPieces],
                                          const Fragment (&inputs)[kRunPieces],
                                          const float (&weight_scales)[kFragmentRows], const ColumnScales& x_scales) {
    if constexpr (!kQuantised && !GroupedX) {
      multiply_add<T>(sums, weights[0], inputs[0]);
    } else {
      Tile product = {};
      FUSEDOPS_UNROLL
      for (int i = 0; i < kRunPieces; ++i) multiply_add<T>(product, weights[i], inputs[i]);
      FUSEDOPS_UNROLL
      for (int i = 0; i < 4 * kFragmentRows; ++i) {
        sums.at[i / 4][i % 4] += product.at[i / 4][i % 4] * (weight_scales[i / 4] * x_scales.at[i % 4]);
      }
    }
  }
};

// Stores a tile of outputs by rows of x the other way round, with its corner at sums[row][column].
template <int Height, int Stride>
FUSEDOPS_DEVICE void store_transposed(float (&sums)[Height][Stride], int row, int column, const Tile& tile) {
  FUSEDOPS_UNROLL
  for (int i = 0; i < 4 * kFragmentRows; ++i) {
    sums[row + tile_column(i % 4)][column + fragment_row(i / 4)] = tile.at[i / 4][i % 4];
  }
}

// With four spare floats a row, those stores fall in different banks.
constexpr int kSumsPadding = 4;

}  // namespace fusedops::gpu
