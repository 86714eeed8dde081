// One step of a GEMM on the formats of five and six bits, and on GGUF's. They differ only in shifts and masks, so one
// kernel serves them all.
//
// A step of a row has four words with the low four bits of its 128 codes, laid out as those of int4. Then comes a word
// for each further bit. A lane's 32 bits of those words hold the high bits of its own four pieces.
#pragma once

#include "gpu/gemm/step.h"

namespace fusedops::gpu {

// What multiplies the two terms of 32 inputs: the codes and ones, or with `halves` the first 16 codes and the last.
struct TermFactors {
  float first, second;
};

// The lines of a scale as they lie in memory. See ScaleLines.
struct StoredScale {
  uint32_t scale, offset, multipliers;
};

// Codes that go with an offset count from 0 but are widened as signed ones, so the offset is moved to match.
FUSEDOPS_DEVICE TermFactors gguf_factors(const StoredScale& stored, bool has_offset, int high_bits) {
  const Octet pair = widen_word<Float16>({{stored.scale | stored.offset << 16}});
  const float first = pair.at[0] * static_cast<int8_t>(stored.multipliers);
  const float second = pair.at[1] * static_cast<int8_t>(stored.multipliers >> 8);
  return {first, has_offset ? second + first * (8 << high_bits) : second};
}

struct Planes {
  const GemmParams& p;

  FUSEDOPS_DEVICE int high_bits() const { return p.plane_bits - 4; }
  FUSEDOPS_DEVICE int step_words() const { return p.plane_bits; }
  // Which word of a step has a piece's high bits. Without any, this is a word of nibbles, which the mask then drops.
  FUSEDOPS_DEVICE int high_word(int piece) const { return high_bits() ? 4 + piece * high_bits() / 4 : 0; }

  // Eight signed codes.
  template <typename T>
  FUSEDOPS_DEVICE Word widened(uint32_t nibbles, uint32_t high, int piece) const {
    high = high >> (piece * high_bits() & 3) & ((1 << high_bits()) - 1) * 0x11111111u;
    const uint32_t to_128 = (128 - (8 << high_bits())) * 0x01010101u;  // Moves the middle code there.
    const uint32_t first = (nibbles & 0x0f0f0f0f) | (high << 4 & 0xf0f0f0f0);
    const uint32_t second = (nibbles >> 4 & 0x0f0f0f0f) | (high & 0xf0f0f0f0);
    return widen_int8<T>((first + to_128) ^ 0x80808080, (second + to_128) ^ 0x80808080);
  }

  // `row` is the index of the row's first scale, and `fragment` counts 32 inputs along K.
  FUSEDOPS_DEVICE StoredScale load_scale(const std::byte* scales, uint32_t row, int fragment) const {
    const ScaleLines lines = p.scale_lines;
    fragment = smaller<int>(fragment, (p.k - 1) / kFragmentDepth);
    const int shift = p.weight_group == 256 ? 3 : shift_for(p.weight_group) - shift_for(kFragmentDepth);
    const uint32_t at = row + (fragment >> shift) * lines.per_group(p.weight_group) * uint32_t{kPanelWidth};
    if (p.weight_scale.dtype == Dtype::kFloat32) return {reinterpret_cast<const uint32_t*>(scales)[at], 0, 0x0101};
    const uint16_t* const line = reinterpret_cast<const uint16_t*>(scales) + at;
    const int pair = 1 + lines.offsets + (fragment & ((1 << shift) - 1));
    return {line[0], line[lines.offsets * kPanelWidth], lines.multipliers ? line[pair * kPanelWidth] : 0x0101u};
  }

  FUSEDOPS_DEVICE TermFactors factors(const StoredScale& stored) const {
    if (!p.scale_lines.fp16)
      return {bit_cast<float>(stored.scale << 16 * (p.weight_scale.dtype != Dtype::kFloat32)), 0};
    return gguf_factors(stored, p.scale_lines.offsets, high_bits());
  }

  FUSEDOPS_DEVICE uint32_t first_scale_of(int64_t row) const {
    return (p.weight_scale.offset(row / kPanelWidth, 0, 0) >> (p.weight_scale.dtype == Dtype::kFloat32 ? 2 : 1)) +
           row % kPanelWidth;
  }

  // The real values of a row's eight weights from `k` on.
  FUSEDOPS_DEVICE Octet real(int64_t weight, int64_t row, int64_t k) const {
    const int step = k / 128, piece = k / 32 % 4, slice = k / 8 % 4;
    const std::byte* const panel = p.weight.at(row / kPanelWidth).data + weight * p.groups.weight_bytes;
    const Word* const words =
        reinterpret_cast<const Word*>(panel) + step * step_words() * kPanelWidth + row % kPanelWidth;
    const Octet codes = widen_word<Float16>(
        widened<Float16>(words[slice * kPanelWidth].at[piece], words[high_word(piece) * kPanelWidth].at[slice], piece));
    const std::byte* const scales = p.weight_scale.data + weight * p.groups.weight_scale_bytes;
    const TermFactors own = factors(load_scale(scales, first_scale_of(row), k / 32));
    const float scale = p.scale_lines.halves && slice >= 2 ? own.second : own.first;
    const float offset = p.scale_lines.offsets ? own.second : 0;
    return octet_of([&](int i) { return codes.at[i] * scale + offset; });
  }
};

// It has the members of MatrixStep that the streaming and the tiled GEMM use.
template <typename T>
struct PlaneStep {
  using Nibbles = MatrixStep<T, Weights::kInt4, false>;
  static constexpr bool kQuantized = true, kHeavy = true;
  static constexpr int kMaxRowTiles = 4, kStepsInFlight = 1, kPieces = 4, kRuns = 4, kDepth = Nibbles::kDepth;

  static FUSEDOPS_DEVICE int octet(int step, int piece) { return Nibbles::octet(step, piece); }
  static FUSEDOPS_DEVICE int octets(const GemmParams& p) { return Nibbles::octets(p); }
  static FUSEDOPS_DEVICE bool exists(const GemmParams& p, int step) { return Nibbles::exists(p, step); }

  // Each of a row's four lanes loads the scale of one piece, and shares it by shuffle.
  struct Loaded {
    Fragment nibbles, high;
    StoredScale scales[kFragmentRows];
  };

  class Panel {
   public:
    FUSEDOPS_DEVICE void open(const GemmParams& p, const GemmBlock& block, int64_t first_column) {
      const int64_t weight = larger(block.rows.weight, 0);
      words_ = reinterpret_cast<const Word*>(p.weight.data + weight * p.groups.weight_bytes);
      scales_ = p.weight_scale.data + weight * p.groups.weight_scale_bytes;
      FUSEDOPS_UNROLL
      for (int i = 0; i < kFragmentRows; ++i) {
        const int64_t row = weight_row(first_column + fragment_row(i), p.n, p.swiglu);
        rows_[i] = p.weight.offset(row / kPanelWidth, 0, 0) / sizeof(Word) + row % kPanelWidth;
        scale_rows_[i] = Planes{p}.first_scale_of(row);
      }
    }

    // Unless `present`, it reads the first step again, and x is zeros.
    template <bool Once>
    FUSEDOPS_DEVICE Loaded load(const GemmParams& p, int step, bool present) const {
      const Planes planes = {p};
      Loaded loaded;
      FUSEDOPS_UNROLL
      for (int i = 0; i < kFragmentRows; ++i) {
        const Word* const words =
            words_ + (rows_[i] + (present ? step : 0) * planes.step_words() * uint32_t{kPanelWidth});
        const Word* const own = words + fragment_slice() * kPanelWidth;
        loaded.nibbles.rows[i] = Once ? load_once(reinterpret_cast<const std::byte*>(own)) : *own;
        FUSEDOPS_UNROLL
        for (int piece = 0; piece < kPieces; ++piece) {
          loaded.high.rows[i].at[piece] =
              planes.high_bits() ? words[planes.high_word(piece) * kPanelWidth].at[fragment_slice()] : 0;
        }
        loaded.scales[i] = planes.load_scale(scales_, scale_rows_[i], step * kPieces + fragment_slice());
      }
      return loaded;
    }

   private:
    const Word* words_;
    const std::byte* scales_;
    uint32_t rows_[kFragmentRows], scale_rows_[kFragmentRows];
  };

  template <int Runs, int Panels, int Tiles, typename InputsOf>
  static FUSEDOPS_DEVICE void multiply(const GemmParams& p, const GemmBlock& block, int, int, Loaded (&loaded)[Panels],
                                       InputsOf inputs_of, Tile (&sums)[Panels][Tiles]) {
    static_assert(Runs == kRuns);
    const Planes planes = {p};
    const int terms = 1 + (p.scale_lines.offsets || p.scale_lines.halves);
    TermFactors own[Panels][kFragmentRows];
    FUSEDOPS_UNROLL
    for (int at = 0; at < Panels * kFragmentRows; ++at) {
      own[at / kFragmentRows][at % kFragmentRows] =
          planes.factors(loaded[at / kFragmentRows].scales[at % kFragmentRows]);
    }
    FUSEDOPS_NO_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) {
      Fragment codes[Panels], inputs[Tiles];
      FUSEDOPS_UNROLL
      for (int tile = 0; tile < Tiles; ++tile) inputs[tile] = inputs_of(tile, piece);
      FUSEDOPS_UNROLL
      for (int at = 0; at < Panels * kFragmentRows; ++at) {
        const int panel = at / kFragmentRows, i = at % kFragmentRows;
        codes[panel].rows[i] =
            planes.widened<T>(take_first(loaded[panel].nibbles.rows[i]), take_first(loaded[panel].high.rows[i]), piece);
      }
      FUSEDOPS_NO_UNROLL
      for (int term = 0; term < terms; ++term) {
        FUSEDOPS_UNROLL
        for (int panel = 0; panel < Panels; ++panel)
          add_term(p, block, term, piece, codes[panel], own[panel], inputs, sums[panel]);
      }
    }
  }

 private:
  // The later pieces move up, since registers cannot be indexed by a loop's counter.
  static FUSEDOPS_DEVICE uint32_t take_first(Word& word) {
    const uint32_t first = word.at[0];
    word = {{word.at[1], word.at[2], word.at[3]}};
    return first;
  }

  // Factors multiply the fp32 product, so nothing is rounded on the way.
  template <int Tiles>
  static FUSEDOPS_DEVICE void add_term(const GemmParams& p, const GemmBlock& block, int term, int piece,
                                       Fragment weights, const TermFactors (&own)[kFragmentRows],
                                       const Fragment (&inputs)[Tiles], Tile (&sums)[Tiles]) {
    const bool keeps_codes = p.scale_lines.halves ? fragment_slice() / 2 == term : term == 0;
    const uint32_t filler = p.scale_lines.halves ? 0 : kIsBFloat16<T> ? 0x3f803f80 : 0x3c003c00;  // Zeros or ones.
    float factors[kFragmentRows];
    FUSEDOPS_UNROLL
    for (int i = 0; i < kFragmentRows; ++i) {
      if (!keeps_codes) weights.rows[i] = {{filler, filler, filler, filler}};
      const uint32_t bits = bit_cast<uint32_t>(term ? own[i].second : own[i].first);
      factors[i] = bit_cast<float>(shuffle_bits(bits, lane_index() + (piece - fragment_slice()) * kSliceStride));
    }
    FUSEDOPS_UNROLL
    for (int tile = 0; tile < Tiles; ++tile) {
      if (tile > 0 && tile % 2 == 0 && tile * kTileSize >= block.rows.count) break;
      Tile product = {};
      multiply_add<T>(product, weights, inputs[tile]);
      FUSEDOPS_UNROLL
      for (int i = 0; i < 4 * kFragmentRows; ++i)
        sums[tile].at[i / 4][i % 4] += product.at[i / 4][i % 4] * factors[i / 4];
    }
  }
};

}  // namespace fusedops::gpu
