// One step along K of a GEMM on matrix instructions. Weights never pass through shared memory. Each lane loads one word
// for each of its rows of a panel, and widens it there into one, two or four fragments.
#pragma once

#include "gpu/gemm/block.h"
#include "gpu/gemm/weight_words.h"

namespace fusedops::gpu {

// x is aligned and of type T. With GroupedX, its scales change along K.
template <typename T, Weights Kind, bool GroupedX>
struct MatrixStep : WeightWords<T, Kind> {
  using Words = WeightWords<T, Kind>;
  using Words::kQuantized, Words::kPieces, Words::kRunPieces, Words::kRuns, Words::widened;

  // Scales and addresses take registers from the sums, so these operands get smaller tiles or fewer loads in flight.
  static constexpr bool kHeavy = Kind == Weights::kStrided || GroupedX;
  static constexpr int kMaxRowTiles = Words::kBits == 4 && GroupedX ? 1 : kHeavy ? 4 : 8;
  // A streaming warp loads this many steps, or 4 to 8 KiB, before it uses any. An SM needs about 20 KiB in flight to
  // hide memory's latency.
  static constexpr int kStepsInFlight = kMaxRowTiles == 1 ? 1 : kQuantized || kHeavy ? 2 : 4;

  static FUSEDOPS_DEVICE int octets(const GemmParams& p) { return ceil_div(p.k, kOctet); }
  static FUSEDOPS_DEVICE bool exists(const GemmParams& p, int step) {
    return step * (Words::kDepth / kOctet) < octets(p);
  }

  // This lane's share of one step of a panel, as it lies in memory.
  struct Loaded {
    Fragment words;
    uint32_t scales[kFragmentRows];  // See WeightWords::scale_fragment.
  };

  class Panel {
   public:
    FUSEDOPS_DEVICE void open(const GemmParams& p, const GemmBlock& block, int64_t first_column) {
      const int64_t weight = larger(block.rows.weight, 0);
      data_ = p.weight.data + weight * p.groups.weight_bytes;
      FUSEDOPS_UNROLL
      for (int i = 0; i < kFragmentRows; ++i) {
        const int64_t row = weight_row(first_column + fragment_row(i), p.n, p.swiglu);
        const int64_t panel = row / kPanelWidth, within = row % kPanelWidth;
        const int64_t in_panels = p.weight.offset(panel, 0, 0) + within * sizeof(Word);
        rows_[i] = (has_rows(p) ? p.weight.offset(row, 0, 0) : in_panels) / kOffsetUnit;
        scale_offsets_[i] = (p.weight_scale.offset(panel, 0, 0) >> (has_bf16_scales(p) ? 1 : 2)) + within;
      }
      scales_ = reinterpret_cast<const uint32_t*>(p.weight_scale.data + weight * p.groups.weight_scale_bytes);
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
          loaded.words.rows[i] =
              gather_as<uint16_t>(data_ + rows_[i] + k * stride, stride, present ? p.k - k : 0).word();
        } else {
          const Offset stride = sizeof(Word) / kOffsetUnit * (has_rows(p) ? 1 : kPanelWidth);
          const std::byte* source =
              or_zeros(data_ + (rows_[i] + word * stride) * kOffsetUnit, present && (kQuantized || word < octets(p)));
          loaded.words.rows[i] = Once ? load_once(source) : *reinterpret_cast<const Word*>(source);
        }
        if constexpr (kQuantized) {
          const int group = group_of(p, Words::scale_fragment(step), p.weight_group);
          loaded.scales[i] =
              scales_[(scale_offsets_[i] + group * static_cast<uint32_t>(kPanelWidth)) >> has_bf16_scales(p)];
        }
      }
      return loaded;
    }

   private:
    // A quantised weight needs its registers for scales, so its rows' offsets are 32 bits, in words.
    using Offset = std::conditional_t<kQuantized, uint32_t, int64_t>;
    static constexpr int64_t kOffsetUnit = kQuantized ? sizeof(Word) : 1;

    const std::byte* data_;
    Offset rows_[kFragmentRows];
    const uint32_t* scales_;
    uint32_t scale_offsets_[kFragmentRows];
  };

  static FUSEDOPS_DEVICE bool has_rows(const GemmParams& p) {
    return kQuantized ? Kind == Weights::kFloat8 && p.fp8_rows : p.format == WeightFormat::kPlain;
  }
  static FUSEDOPS_DEVICE bool has_bf16_scales(const GemmParams& p) {
    return Words::has_bf16_scales(p.weight_scale.dtype == Dtype::kBFloat16);
  }

  // The group, of `size` inputs, that holds a fragment's 32. Those past the end of K take the last.
  static FUSEDOPS_DEVICE int group_of(const GemmParams& p, int fragment, int64_t size) {
    return smaller<int>(fragment, (p.k - 1) / kFragmentDepth) >>
           smaller(shift_for(size) - shift_for(kFragmentDepth), 31);
  }

  static FUSEDOPS_DEVICE GroupScale weight_scale(const GemmParams& p, const Loaded& loaded, int i, int run) {
    if constexpr (!kQuantized) return {};
    // Tiles start at even rows, so the first tile shows whether this row is odd in all of them.
    const bool odd_row = weight_row<int64_t>(fragment_row(i), p.n, p.swiglu) & 1;
    return Words::scale_of_run(Words::scale_from(loaded.scales[i], has_bf16_scales(p), odd_row), run);
  }

  // Multiplies so many of a step's runs, and uses up their words. sums[panel][tile] holds outputs by rows of x, and
  // inputs_of(tile, piece) gives a fragment of x.
  template <int Runs, int Panels, int Tiles, typename InputsOf>
  static FUSEDOPS_DEVICE void multiply(const GemmParams& p, const GemmBlock& block, int step, int first_run,
                                       Loaded (&loaded)[Panels], InputsOf inputs_of, Tile (&sums)[Panels][Tiles]) {
    // An 8-bit step covers two groups of 32, in its first two slices and its last two. Each takes a pass of its own.
    const int passes = GroupedX && kRunPieces == 2 && p.x_group == kFragmentDepth ? 2 : 1;
    // Unrolled, this loop widens all four runs at once, which leaves too few registers for the sums of several tiles.
    [[maybe_unused]] constexpr int kUnrolled = Tiles > 1 ? 1 : Runs;
#pragma unroll kUnrolled
    for (int run = first_run; run < first_run + Runs; ++run) {
      Fragment weights[Panels][kRunPieces];
      GroupScale scales[Panels][kFragmentRows];
      FUSEDOPS_UNROLL
      for (int panel = 0; panel < Panels; ++panel) {
        FUSEDOPS_UNROLL
        for (int i = 0; i < kFragmentRows; ++i) scales[panel][i] = weight_scale(p, loaded[panel], i, run);
        FUSEDOPS_UNROLL
        for (int i = 0; i < kRunPieces; ++i) {
          weights[panel][i] = widened(loaded[panel].words, i, scales[panel]);
        }
        FUSEDOPS_UNROLL
        for (Word& word : loaded[panel].words.rows) {
          FUSEDOPS_UNROLL
          for (int later = 1; later < kRuns - first_run; ++later) word.at[later - 1] = word.at[later];
        }
      }
      FUSEDOPS_NO_UNROLL
      for (int pass = 0; pass < passes; ++pass) {
        const int x_group = group_of(p, step * kPieces + run + pass, p.x_group);
        FUSEDOPS_UNROLL
        for (int tile = 0; tile < Tiles; ++tile) {
          // A group of experts' rows may fill few of the tiles.
          if (tile > 0 && tile % 2 == 0 && tile * kTileSize >= block.rows.count) break;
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
                                          const GroupScale (&weight_scales)[kFragmentRows],
                                          const ColumnScales& x_scales) {
    if constexpr (!kQuantized && !GroupedX) {
      multiply_add<T>(sums, weights[0], inputs[0]);
    } else {
      Tile product = {};
      FUSEDOPS_UNROLL
      for (int i = 0; i < kRunPieces; ++i) multiply_add<T>(product, weights[i], inputs[i]);
      FUSEDOPS_UNROLL
      for (int i = 0; i < 4 * kFragmentRows; ++i) {
        sums.at[i / 4][i % 4] += product.at[i / 4][i % 4] * (Words::factor(weight_scales[i / 4]) * x_scales.at[i % 4]);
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

}  // namespace fusedops::gpu
