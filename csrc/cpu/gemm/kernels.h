// The tiles that each packed format has, as a table.

using TilesByRows = std::array<TileFunction, kTileRows>;  // Indexed by the number of rows, less one.

struct PackedKernel {
  // Set where the tiles do not take x in fp32. It fills one of the rows from `wide`, which it may change.
  void (*prepare_inputs)(const GemmParams&, float* wide, const WideRows&, int64_t row);
  int64_t segment_depth = kSegmentDepth, block_rows = 96;

  // Tiles that read the weights where they lie: of one panel, and of as many as `streams_for` gives.
  int64_t tile_rows = kTileRows, accumulators;
  TilesByRows one_panel, streams;

  // The tile of kWidePanels adjacent panels, for up to `wide_rows` rows.
  TileFunction wide;
  int64_t wide_rows = kWideRows;
  // Set where the wide tile takes weights that were unpacked once for all the rows, to `unpacked_bits` each.
  void (*unpack)(std::byte* target, const std::byte* packed, int64_t bytes);
  int64_t unpacked_bits;

  // For integer products.
  int64_t input_group_words;
  int64_t (*run_depth)(const GemmParams&);
  void (*add_kept_inputs)(const Tile&, int64_t panels);
  TileFunction add_kept_inputs_to_wide_tile;  // Set where that tile is wide enough to repay finding a row's inputs.
  void (*add_offsets)(const Tile&, const SegmentScales*, int64_t panels);

  // Set by a matrix unit, which takes the place of `multiply_panels_by_tiles` or prepares for it.
  void (*multiply)(const GemmParams&, const WideRows&, int64_t first_panel, int64_t panels);
};

template <TileFunction... Tiles>
void tile_by_rows(const Tile& tile) {
  static constexpr TileFunction kTiles[] = {Tiles...};
  kTiles[tile.rows - 1](tile);
}

template <int Count>
using Range = std::make_integer_sequence<int, Count>;

template <typename Step, int... I, int... W>
constexpr PackedKernel float_kernel(std::integer_sequence<int, I...>, std::integer_sequence<int, W...>) {
  PackedKernel kernel = {.accumulators = kAccumulators,
                         .one_panel = {multiply_tile<Step, I + 1, 1>...},
                         .streams = {multiply_tile<Step, I + 1, streams_for(I + 1, kAccumulators)>...}};
  if constexpr (std::is_same_v<Step, FmaStep<Float8>>) {  // Widening FP8 is too dear to repeat in every tile.
    kernel.wide = tile_by_rows<multiply_tile<FmaStep<float>, W + 1, kWidePanels>...>;
    kernel.unpack = widen_panel<Float8>, kernel.unpacked_bits = 32;
  } else {
    kernel.wide = tile_by_rows<multiply_tile<Step, W + 1, kWidePanels>...>;
  }
  return kernel;
}

template <typename Step>
constexpr PackedKernel kStepKernel = float_kernel<Step>(Range<kTileRows>(), Range<kWideRows>());
template <typename T>
constexpr PackedKernel kFloatKernel = kStepKernel<FmaStep<T>>;

// Unpacking in the tile takes registers, so these tiles are shorter.
constexpr int kUnpackingAccumulators = kRegisters == 16 ? 8 : 24;
constexpr int kUnpackingRows = std::min(kTileRows, kUnpackingAccumulators / kPanelVectors);

template <typename Format, typename Unit>
constexpr TileFunction kept_inputs_of_wide_tile() {
  if constexpr (kWidePanels > 1 && Unit::kDepth == 4) {
    return add_kept_inputs_to_wide_tile<Format::kHasZeroPoints, Format::kOffset, Format::kIsCrossed, Unit>;
  }
  return nullptr;
}

template <typename Format, typename Unit, int... I, int... W>
constexpr PackedKernel integer_kernel(std::integer_sequence<int, I...>, std::integer_sequence<int, W...>) {
  return {.prepare_inputs = quantize_inputs<Format, Unit>,
          .segment_depth = kIntegerSegmentDepth,
          .block_rows = 192,
          .tile_rows = sizeof...(I),
          .accumulators = kUnpackingAccumulators,
          .one_panel = {multiply_integer_tile<Format, Unit, I + 1, 1>...},
          .streams = {multiply_integer_tile<Format, Unit, I + 1, streams_for(I + 1, kUnpackingAccumulators)>...},
          .wide = tile_by_rows<multiply_integer_tile<Unpacked<Format::kHasZeroPoints>, Unit, W + 1, kWidePanels>...>,
          .unpack = unpack_operands<Format>,
          .unpacked_bits = 32 / Unit::kDepth,
          .input_group_words = sizeof(InputGroup<Unit>) / 4,
          .run_depth = run_depth<Unit>,
          .add_kept_inputs = add_kept_inputs<Format, Unit>,
          .add_kept_inputs_to_wide_tile = kept_inputs_of_wide_tile<Format, Unit>(),
          .add_offsets = add_offsets<Unit>};
}

template <typename Format, typename Unit>
constexpr PackedKernel kIntegerKernel =
    integer_kernel<Format, Unit>(Range<std::min(kUnpackingRows, Format::kMostTileRows)>(), Range<kWideRows>());

inline const PackedKernel& packed_kernel(const GemmParams& p) {
  const auto choose = extended_tiles().packed_kernel;
  if (const PackedKernel* extended = choose ? choose(p) : nullptr) return *extended;
  switch (traits_of(p.format).codes) {
    case Codes::kNone: break;
    case Codes::kBFloat16: return kFloatKernel<BFloat16>;
    case Codes::kFloat16: return kFloatKernel<Float16>;
    case Codes::kFloat32: return kFloatKernel<float>;
    case Codes::kFloat8: return kFloatKernel<Float8>;
    case Codes::kInt8: return kIntegerKernel<Int8AsShorts, ShortPairs>;
    case Codes::kInt4: return kIntegerKernel<Int4Format, BytePairs>;
    case Codes::kUint4: return kIntegerKernel<Uint4Format, BytePairs>;
    case Codes::kMxfp4: return kIntegerKernel<Mxfp4Format, BytePairs>;
    case Codes::kInt5: return kIntegerKernel<Int5Format, BytePairs>;
    case Codes::kInt6: return kIntegerKernel<Int6Format, InRunsOf16<BytePairs>>;
    case Codes::kIq4: return kIntegerKernel<Iq4AsShorts, ShortPairs>;
  }
  std::abort();  // The bindings let only packed formats come here.
}

// For the gradients, which multiply fp32 panels of their own. Returns how many of the remaining panels it took.
inline int64_t multiply_fp32_panels(Tile tile, int64_t rows, int64_t panels) {
  const bool is_wide = panels >= kWidePanels;
  for (int64_t row = 0; row < rows; row += kWideRows) {
    tile.rows = std::min<int64_t>(kWideRows, rows - row);
    (is_wide ? kFloatKernel<float>.wide : kFloatKernel<float>.one_panel[tile.rows - 1])(tile);
    tile.x += kWideRows * tile.x_stride, tile.sums += kWideRows * tile.sums_stride;
  }
  return is_wide ? kWidePanels : 1;
}
