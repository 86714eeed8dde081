// The lean GEMM for the formats that have planes, on up to 8 rows. gpu/gemm/planes.h describes their steps and scales.
//
// Its tile and its epilogue are those of the lean GEMM on int4. The number of high bits and the terms
// of a product are fixed at compile time, which leaves no loop or shift to decide at run time.
#pragma once

#include "gpu/gemm/lean_kernel.h"
#include "gpu/gemm/planes.h"

namespace fusedops::gpu {

// The products that 32 inputs take: of the codes; also of ones, for an offset; or of 16 codes each, with a scale
// apiece.
enum class Terms { kCodes, kCodesAndOffset, kHalves };

constexpr int kLeanPlanesRows = 8;  // With 16, a product of two terms would spill.

template <typename T, int HighBits, Terms Form>
struct LeanPlanesGemm : LeanGemm<T, Weights::kInt4, true, kTileSize, kLeanPlanesRows> {
  using Base = LeanGemm<T, Weights::kInt4, true, kTileSize, kLeanPlanesRows>;
  using typename Base::Shared, typename Base::WeightAddresses;
  static constexpr int kPieces = 4, kStepWords = 4 + HighBits, kTerms = Form == Terms::kCodes ? 1 : 2;

  int steps, last_fragment;
  int group_lines;  // The lines of scales that a group has.
  ScaleLines lines;

  // Each of a row's four lanes loads the scale of one piece, and shares it by shuffle.
  struct Loaded {
    Fragment nibbles, high;
    StoredScale scales[kFragmentRows];
  };

  FUSEDOPS_DEVICE void run(Grid block) const {
    let_next_kernel_start();
    // The kernels before this one may be writing the sizes that choose a group's weight.
    if (!this->frozen || this->grouped) wait_for_previous_kernel();
    const RowTile<int> rows = this->grouped ? find_row_tile<int>(true, this->groups, this->m, block.y, kLeanPlanesRows)
                                            : RowTile<int>{0, 0, this->m};
    if (rows.count == 0) return;
    const WeightAddresses matrix = this->addresses_of(rows);
    const int end_step = rows.weight < 0 ? 0 : steps;
    Loaded upcoming = load_step(matrix, block.x, warp_index(), end_step);
    this->share_epilogue(rows);
    wait_for_previous_kernel();

    FUSEDOPS_NO_UNROLL
    for (int tile = block.x, parity = 0; tile < this->tiles; tile += this->blocks, parity ^= 1) {
      Tile sums[1] = {};
      FUSEDOPS_NO_UNROLL
      for (int step = 0; step < end_step; step += kLeanGemmWarps) {
        Fragment inputs[kPieces] = {};
        load_inputs(rows, step + warp_index(), inputs);
        const Loaded current = upcoming;
        const bool last = step + kLeanGemmWarps >= end_step;
        const int next_tile = last ? tile + this->blocks : tile, next_step = last ? 0 : step + kLeanGemmWarps;
        upcoming = load_step(matrix, next_tile, next_step + warp_index(), next_tile < this->tiles ? end_step : 0);
        multiply(current, inputs, sums[0]);
      }
      auto& shared = shared_memory<Shared>().sums[parity];
      Base::share(sums, shared);
      sync_block();
      this->finish(matrix, rows, tile, shared);
    }
  }

  FUSEDOPS_DEVICE void load_inputs(const RowTile<int>& rows, int step, Fragment (&inputs)[kPieces]) const {
    const Word* const row = this->x + (rows.first + fragment_row(0)) * this->x_stride;
    const int end = fragment_row(0) < rows.count ? this->octets : 0;
    FUSEDOPS_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) {
      const int octet = Base::Words::octet(step, piece);
      if (octet < end) inputs[piece].rows[0] = row[octet];
    }
  }

  // From `end_step` on, the scales are zeros.
  FUSEDOPS_DEVICE Loaded load_step(const WeightAddresses& matrix, int tile, int step, int end_step) const {
    Loaded loaded = {};
    if (step >= end_step) return loaded;
    FUSEDOPS_UNROLL
    for (int i = 0; i < kFragmentRows; ++i) {
      const uint32_t row = weight_row(tile * kTileSize + fragment_row(i), this->n, this->swiglu);
      const uint32_t panel = row / kPanelWidth, within = row % kPanelWidth;
      const Word* const words =
          matrix.words + (panel * this->panel_stride + step * uint32_t{kStepWords * kPanelWidth} + within);
      loaded.nibbles.rows[i] = load_past_l1(words + fragment_slice() * kPanelWidth);
      FUSEDOPS_UNROLL
      for (int word = 0; word < HighBits; ++word) {
        loaded.high.rows[i].at[word] = words[(4 + word) * kPanelWidth].at[fragment_slice()];
      }
      loaded.scales[i] = load_scale(matrix.scales, panel * this->scale_panel_stride + within, step);
    }
    return loaded;
  }

  // Of the formats that are not GGUF's, none has four or eight bits, an offset or halves.
  FUSEDOPS_DEVICE bool is_gguf() const { return kTerms == 2 || HighBits % 4 == 0 || lines.fp16; }

  FUSEDOPS_DEVICE StoredScale load_scale(const uint32_t* scales, uint32_t row, int step) const {
    constexpr uint32_t kLine = kPanelWidth, kOffsets = Form == Terms::kCodesAndOffset;
    const int fragment = smaller(step * kPieces + fragment_slice(), last_fragment),
              group = fragment >> this->group_shift;
    const uint32_t at = row + group * group_lines * kLine;
    if (!is_gguf() && !this->bf16_scales) return {scales[at]};
    const uint16_t* const line = reinterpret_cast<const uint16_t*>(scales) + at;
    const uint32_t scale = line[0], pair = 1 + kOffsets + fragment - (group << this->group_shift);
    return {scale, kOffsets ? line[kLine] : scale, lines.multipliers ? line[pair * kLine] : 0x0101u};
  }

  FUSEDOPS_DEVICE TermFactors factors_of(const StoredScale& stored) const {
    if (is_gguf()) return gguf_factors(stored, Form == Terms::kCodesAndOffset, HighBits);
    return {bit_cast<float>(stored.scale << 16 * this->bf16_scales), 0};
  }

  // Eight signed codes.
  static FUSEDOPS_DEVICE Word codes_of(const Word& nibbles, const Word& high_words, int piece) {
    const uint32_t high =
        high_words.at[piece * HighBits / 4] >> (piece * HighBits & 3) & ((1 << HighBits) - 1) * 0x11111111u;
    const uint32_t first = (nibbles.at[piece] & 0x0f0f0f0f) | (high << 4 & 0xf0f0f0f0);
    const uint32_t second = (nibbles.at[piece] >> 4 & 0x0f0f0f0f) | (high & 0xf0f0f0f0);
    return HighBits == 4 ? widen_int8<T>(first ^ 0x80808080, second ^ 0x80808080)
                         : widen_uint7<T>(first, second, 8 << HighBits);
  }

  // Factors multiply the fp32 product, so nothing is rounded on the way.
  FUSEDOPS_DEVICE void multiply(const Loaded& loaded, const Fragment (&inputs)[kPieces], Tile& sums) const {
    constexpr uint32_t kFiller = Form == Terms::kHalves ? 0
                                 : kIsBFloat16<T>       ? 0x3f803f80
                                                        : 0x3c003c00;  // Zeros or ones.
    TermFactors own[kFragmentRows];
    FUSEDOPS_UNROLL
    for (int i = 0; i < kFragmentRows; ++i) own[i] = factors_of(loaded.scales[i]);
    FUSEDOPS_UNROLL
    for (int at = 0; at < kPieces * kTerms; ++at) {
      const int piece = at / kTerms, term = at % kTerms;
      const bool takes_codes = Form == Terms::kHalves ? fragment_slice() / 2 == term : term == 0;
      Fragment weights;
      FUSEDOPS_UNROLL
      for (int i = 0; i < kFragmentRows; ++i) {
        const Word codes = codes_of(loaded.nibbles.rows[i], loaded.high.rows[i], piece);
        FUSEDOPS_UNROLL
        for (int pair = 0; pair < 4; ++pair) weights.rows[i].at[pair] = takes_codes ? codes.at[pair] : kFiller;
      }
      Tile product = {};
      multiply_add<T, kLeanPlanesRows>(product, weights, inputs[piece]);
      FUSEDOPS_UNROLL
      for (int i = 0; i < kFragmentRows; ++i) {
        const float factor =
            shuffle(term ? own[i].second : own[i].first, lane_index() + (piece - fragment_slice()) * kSliceStride);
        FUSEDOPS_UNROLL
        for (int j = 0; j < 4; ++j) sums.at[i][j] += product.at[i][j] * factor;
      }
    }
  }
};

}  // namespace fusedops::gpu
