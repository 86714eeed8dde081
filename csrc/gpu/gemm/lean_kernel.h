// The GEMM for up to 16 rows a weight, where memory sets the pace.
//
// A tile has only 8, 16 or 32 columns, so that even N = 1024 fills the chip and K is never split across blocks. A
// block's warps share K. It walks tiles a grid apart, and loads its next weights before it multiplies the current ones.
#pragma once

#include "gpu/gemm/block.h"
#include "gpu/typed_rows.h"
#include "gpu/gemm/weight_words.h"

namespace fusedops::gpu {

// The bias, the residual or the result. Each is fp32 or has the dtype of x, and needs no alignment.
struct EpilogueRows {
  std::byte* data;
  uint32_t stride;  // In elements.
  bool is_fp32;

  static EpilogueRows of(const View& view) {
    return {view.data, static_cast<uint32_t>(view.byte_strides[0] / size_of(view.dtype)),
            view.dtype == Dtype::kFloat32};
  }

  FUSEDOPS_DEVICE EpilogueRows from_row(uint32_t row) const {
    return {data + row * stride * (is_fp32 ? 4 : 2), stride, is_fp32};
  }

  template <typename T>
  FUSEDOPS_DEVICE float load(uint32_t row, uint32_t column) const {
    const uint32_t at = row * stride + column;
    if (is_fp32) return reinterpret_cast<const float*>(data)[at];
    return widen_word<T>({{reinterpret_cast<const uint16_t*>(data)[at]}}).at[0];
  }

  template <typename T>
  FUSEDOPS_DEVICE void store(uint32_t row, uint32_t column, float value) const {
    const uint32_t at = row * stride + column;
    if (is_fp32) {
      reinterpret_cast<float*>(data)[at] = value;
    } else {
      reinterpret_cast<uint16_t*>(data)[at] = round_pair<T>(value, 0);
    }
  }
};

struct LeanGemmArguments {
  // Word w of row n is at n / 16 * panel_stride + n % 16 * row_stride + w * word_stride, in panels or in plain rows.
  const Word* weights;
  uint32_t panel_stride, row_stride, word_stride;
  int words;
  bool frozen;
  // Scale g of row n is number n / 16 * scale_panel_stride + g * 16 + n % 16.
  const uint32_t* scales;
  uint32_t scale_panel_stride;
  int group_shift;  // From the number of a fragment along K to that of its scale.
  int last_group;
  bool bf16_scales;

  const Word* x;
  uint32_t x_stride;
  int m, n, octets;  // The last is of a row of x.
  EpilogueRows bias, residual, out;
  bool swiglu;
  Gating gating;
  int tiles, blocks;  // Along N.
  bool grouped;
  RowGroups groups;
};

constexpr int kLeanGemmWarps = 8;

// `ScalesAlongK` is for weights with a scale for each group of inputs. A scale for a whole row waits for the epilogue.
template <typename T, Weights Kind, bool ScalesAlongK, int Width, int Height>
struct LeanGemm : LeanGemmArguments {
  using Words = WeightWords<T, Kind>;
  static constexpr int kThreads = kLeanGemmWarps * kLanes, kBlocksPerSm = 2;
  static constexpr int kPanelRows = smaller(Width, kTileSize), kPanels = Width / kPanelRows;
  // A tile of 8 columns by 8 rows would leave half of each fragment empty, so the other half takes the next step along
  // K. The product's two diagonal blocks are then two partial sums.
  static constexpr int kFolds = kTileSize / kPanelRows, kInputRows = kFolds * Height;
  // The fragments that a warp loads at a time for each panel. On NVIDIA's GPUs they come to 8 words a lane, or 4 with
  // scales to hold, and fewer where their x would take more than 8.
  static constexpr int kInFlight =
      larger(smaller((ScalesAlongK ? 2 : 4) / kPanels, 64 / (Words::kPieces * kInputRows)), 1);
  static constexpr int kWarpSteps = kFolds * kInFlight, kBlockSteps = kLeanGemmWarps * kWarpSteps;
  static_assert(kInputRows <= kTileSize);

  using PartialSums = float[kLeanGemmWarps * kFolds][Height][Width + kSumsPadding];

  // Two buffers in turn, so that a tile needs only one barrier.
  struct Shared {
    PartialSums sums[2];
    // Only the epilogue needs these. Read from here, they take no registers from the main loop, which has none spare.
    EpilogueRows own_bias;
    Gating gating;
  };

  // Where the weight lies that this block multiplies by.
  struct WeightAddresses {
    const Word* words;
    const uint32_t* scales;
  };

  struct Loaded {
    Fragment words[kInFlight][kPanels];
    uint32_t scales[kInFlight][kPanels][kFragmentRows];
  };

  using Inputs = Fragment[kInFlight][Words::kPieces];

  // A lane's row `i` of a fragment stands for this row of the weight or of x, and for this step of fragment `s`.
  static FUSEDOPS_DEVICE int own_row(int i) { return fragment_row(i) % kPanelRows; }
  static FUSEDOPS_DEVICE int own_step(int i, int s) {
    return warp_index() * kWarpSteps + s * kFolds + (kFolds > 1 && fragment_row(i) >= kPanelRows);
  }

  FUSEDOPS_DEVICE void run(Grid block) const {
    let_next_kernel_start();
    // The kernels before this one may be writing a caller's own weight, or the sizes that choose a group's.
    if (!frozen || is_grouped()) wait_for_previous_kernel();
    const RowTile<int> rows =
        is_grouped() ? find_row_tile<int>(true, groups, m, block.y, Height) : RowTile<int>{0, 0, m};
    if (rows.count == 0) return;
    const WeightAddresses matrix = addresses_of(rows);
    const int end_word = rows.weight < 0 ? 0 : words;
    Loaded upcoming = load_weights(matrix, block.x, 0, end_word);
    share_epilogue(rows);
    wait_for_previous_kernel();

    FUSEDOPS_NO_UNROLL
    for (int tile = block.x, parity = 0; tile < tiles; tile += blocks, parity ^= 1) {
      Tile sums[kPanels] = {};
      FUSEDOPS_NO_UNROLL
      for (int step = 0; 4 * step < end_word; step += kBlockSteps) {
        Inputs inputs = {};
        load_inputs(rows, step, inputs);
        const Loaded current = upcoming;
        const bool last = 4 * (step + kBlockSteps) >= end_word;
        const int next_tile = last ? tile + blocks : tile;
        upcoming = load_weights(matrix, next_tile, last ? 0 : step + kBlockSteps, next_tile < tiles ? end_word : 0);
        FUSEDOPS_UNROLL
        for (int i = 0; i < kInFlight * kPanels; ++i) {
          const int s = i / kPanels, panel = i % kPanels;
          multiply_step(current.words[s][panel], current.scales[s][panel], inputs[s], sums[panel]);
        }
      }
      PartialSums& shared = shared_memory<Shared>().sums[parity];
      share(sums, shared);
      sync_block();
      finish(matrix, rows, tile, shared);
    }
  }

  FUSEDOPS_DEVICE WeightAddresses addresses_of(const RowTile<int>& rows) const {
    const int64_t which = larger(rows.weight, 0);
    return {weights + which * (groups.weight_bytes >> 4), scales + which * (groups.weight_scale_bytes >> 2)};
  }

  FUSEDOPS_DEVICE void share_epilogue(const RowTile<int>& rows) const {
    if (thread_index() != 0) return;
    shared_memory<Shared>().own_bias = bias.data && rows.weight >= 0 ? bias.from_row(rows.weight) : EpilogueRows{};
    shared_memory<Shared>().gating = gating;
  }

  // The words from `end_word` on are zeros.
  FUSEDOPS_DEVICE Loaded load_weights(const WeightAddresses& matrix, int tile, int first_step, int end_word) const {
    Loaded loaded = {};
    FUSEDOPS_UNROLL
    for (int r = 0; r < kPanels * kFragmentRows; ++r) {
      const int panel = r / kFragmentRows, i = r % kFragmentRows;
      const uint32_t row = weight_row(tile * Width + panel * kPanelRows + own_row(i), n, has_swiglu());
      const uint32_t start = row / kPanelWidth * panel_stride + row % kPanelWidth * row_stride;
      FUSEDOPS_UNROLL
      for (int s = 0; s < kInFlight; ++s) {
        const int step = first_step + own_step(i, s), word = 4 * step + fragment_slice();
        if (word >= end_word) continue;
        loaded.words[s][panel].rows[i] = load_past_l1(matrix.words + (start + word * word_stride));
        if constexpr (ScalesAlongK) {
          const int group = smaller(Words::scale_fragment(step) >> group_shift, last_group);
          const uint32_t at = row / kPanelWidth * scale_panel_stride + group * kPanelWidth + row % kPanelWidth;
          loaded.scales[s][panel][i] = matrix.scales[at >> has_bf16_scales()];
        }
      }
    }
    return loaded;
  }

  FUSEDOPS_DEVICE bool has_bf16_scales() const { return Words::has_bf16_scales(bf16_scales); }

  // The launcher gives tiles of 32 columns only to SwiGLU, and tiles of 8 only to a dense GEMM without it.
  FUSEDOPS_DEVICE bool is_grouped() const { return Width == 16 && grouped; }
  FUSEDOPS_DEVICE bool has_swiglu() const { return Width == 32 || (Width == 16 && swiglu); }

  FUSEDOPS_DEVICE void load_inputs(const RowTile<int>& rows, int first_step, Inputs& inputs) const {
    FUSEDOPS_UNROLL
    for (int i = 0; i < kFragmentRows; ++i) {
      if (!holds_row<kInputRows>(i)) continue;
      const Word* const row = x + (rows.first + own_row(i)) * x_stride;
      const int end = own_row(i) < rows.count ? octets : 0;
      FUSEDOPS_UNROLL
      for (int at = 0; at < kInFlight * Words::kPieces; ++at) {
        const int s = at / Words::kPieces, piece = at % Words::kPieces;
        const int octet = Words::octet(first_step + own_step(i, s), piece);
        if (octet < end) inputs[s][piece].rows[i] = row[octet];
      }
    }
  }

  // Scales multiply the fp32 product, so nothing is rounded on the way.
  FUSEDOPS_DEVICE void multiply_step(const Fragment& words, const uint32_t (&scale_bits)[kFragmentRows],
                                     const Fragment (&inputs)[Words::kPieces], Tile& sums) const {
    FUSEDOPS_UNROLL
    for (int run = 0; run < Words::kRuns; ++run) {
      const auto scale_of = [&](int i) {
        // Every tile has rows of the same parities as the first.
        const bool odd_row = weight_row(own_row(i), n, has_swiglu()) & 1;
        return Words::scale_of_run(Words::scale_from(scale_bits[i], has_bf16_scales(), odd_row), run);
      };
      // Only a zero point is needed before the product. Other scales would take registers for nothing.
      GroupScale scales[kFragmentRows] = {};
      FUSEDOPS_UNROLL
      for (int i = 0; i < kFragmentRows * Words::kHasZeroPoints; ++i) scales[i] = scale_of(i);
      Tile product = ScalesAlongK ? Tile{} : sums;
      FUSEDOPS_UNROLL
      for (int piece = run * Words::kRunPieces; piece < (run + 1) * Words::kRunPieces; ++piece) {
        multiply_add<T, kInputRows>(product, Words::widened(words, piece, scales), inputs[piece]);
      }
      FUSEDOPS_UNROLL
      for (int i = 0; i < kFragmentRows; ++i) {
        if constexpr (ScalesAlongK && !Words::kHasZeroPoints) scales[i] = scale_of(i);
        const float scale = Words::factor(scales[i]);
        FUSEDOPS_UNROLL
        for (int j = 0; j < 4; ++j) {
          sums.at[i][j] = ScalesAlongK ? sums.at[i][j] + product.at[i][j] * scale : product.at[i][j];
        }
      }
    }
  }

  // Stores this warp's sums by rows of x.
  static FUSEDOPS_DEVICE void share(const Tile (&sums)[kPanels], PartialSums& shared) {
    FUSEDOPS_UNROLL
    for (int at = 0; at < kPanels * kFragmentRows * 4; ++at) {
      const int panel = at / (kFragmentRows * 4), i = at / 4 % kFragmentRows, j = at % 4;
      const bool second_fold = kFolds > 1 && !holds_row<kOctet>(i);
      if (Height == kTileSize || holds_column<kOctet>(j) != second_fold) {
        shared[warp_index() * kFolds + second_fold][tile_column(j) % Height][panel * kPanelRows + own_row(i)] =
            sums[panel].at[i][j];
      }
    }
  }

  // Adds up the partial sums in order, a thread to an output, and applies the epilogue.
  FUSEDOPS_DEVICE void finish(const WeightAddresses& matrix, const RowTile<int>& rows, int tile,
                              const PartialSums& sums) const {
    const EpilogueRows& own_bias = shared_memory<Shared>().own_bias;
    FUSEDOPS_NO_UNROLL
    for (uint32_t index = thread_index(); index < rows.count * Width; index += kThreads) {
      const int r = index / Width, c = index % Width, column = tile * Width + c;
      const int output = has_swiglu() ? (column >> 4) * kOctet + c % kOctet : column, outputs = n >> has_swiglu();
      if (output >= outputs || (has_swiglu() && c & kOctet)) continue;
      const auto total = [&](int within_tile, int row_of_weight) {
        float sum = 0;
        FUSEDOPS_UNROLL
        for (const auto& part : sums) sum += part[r][within_tile];
        if (Words::kQuantized && !ScalesAlongK && rows.weight >= 0)
          sum *= bit_cast<float>(matrix.scales[row_of_weight]);
        return own_bias.data ? sum + own_bias.load<T>(0, row_of_weight) : sum;
      };
      float value = residual.data ? residual.load<T>(rows.first + r, output) : 0;
      value += total(c, output);
      if (has_swiglu()) value = fast_gated(shared_memory<Shared>().gating, value, total(c + kOctet, outputs + output));
      out.store<T>(rows.first + r, output, value);
    }
  }
};

}  // namespace fusedops::gpu
