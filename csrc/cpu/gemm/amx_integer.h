// The wide tile of the integer formats on AMX. Its products are those of VNNI, which takes the few rows of a decode
// step, and the two share all the rest. So a row's bits do not depend on which of them it meets.
//
// Registers 0 to 3 hold the products of a panel each, 4 holds rows of x, and 6 and 7 take turns with the weights.

using AmxInputs = ByteDots<Vnni>;

// The inputs of one instruction. Every run must be a whole number of them.
inline int64_t amx_byte_depth(int64_t run, int64_t depth) { return run % 64 == 0 && depth % 64 == 0 ? 64 : 32; }

template <bool HasZeroPoints>
void multiply_amx_integer_tile(const Tile& tile) {
  static_assert(kWidePanels == 4);
  const Tile t = tile;
  const int64_t depth = amx_byte_depth(t.run, t.depth), step_bytes = depth * kPanelWidth;
  const std::byte *step = t.weights, *upcoming = t.upcoming;
  for (int64_t k = t.k_begin; k < t.k_end; k += t.run) {
    Amx::zero<0>(), Amx::zero<1>(), Amx::zero<2>(), Amx::zero<3>();
    for (int64_t i = k; i < std::min(t.k_end, k + t.run); i += depth, step += step_bytes) {
      Amx::load<4>(input_group<AmxInputs>(t, 0, i).words + i % kInputGroup / 4, sizeof(InputGroup<AmxInputs>));
      Amx::load<6>(step, kCacheLine), Amx::multiply_add_bytes<0, 4, 6>();
      Amx::load<7>(step + t.panel_bytes, kCacheLine), Amx::multiply_add_bytes<1, 4, 7>();
      Amx::load<6>(step + 2 * t.panel_bytes, kCacheLine), Amx::multiply_add_bytes<2, 4, 6>();
      Amx::load<7>(step + 3 * t.panel_bytes, kCacheLine), Amx::multiply_add_bytes<3, 4, 7>();
      const int64_t share = step_bytes / kCacheLine * t.upcoming_step;
      for (int p = 0; p < kWidePanels; ++p) prefetch_bytes(upcoming + p * t.upcoming_panel_bytes, share);
      upcoming += share;
    }
    Ints products[kWidePanels][kAmxRows];
    Amx::store<0>(products[0], kCacheLine), Amx::store<1>(products[1], kCacheLine);
    Amx::store<2>(products[2], kCacheLine), Amx::store<3>(products[3], kCacheLine);

    Vec stored[kWidePanels];
    load_tile_scales(t, k >> t.group_shift(), stored);
    for (int64_t r = 0; r < t.rows; ++r) {
      const InputRun& run = input_group<AmxInputs>(t, r, k).runs[k % kInputGroup / kDepthAlignment];
      FUSEDOPS_UNROLL
      for (int p = 0; p < kWidePanels; ++p) {
        add_run<Unpacked<HasZeroPoints>>(t.sums + r * t.sums_stride + p * kPanelWidth,
                                         products[p][r] + static_cast<int32_t>(run.start), stored[p], run);
      }
    }
  }
}

inline void multiply_integers_with_amx(const GemmParams& p, const WideRows& x, int64_t first_panel, int64_t panels) {
  if (x.count <= packed_kernel(p).tile_rows) return multiply_panels_by_tiles(p, x, first_panel, panels);
  const uint8_t depth = amx_byte_depth(run_depth<AmxInputs>(p), round_up(p.k, kDepthAlignment)), words = depth / 4;
  AmxTiles tiles;
  tiles.shape({kAmxRows, kAmxRows, kAmxRows, kAmxRows, kAmxRows, 0, words, words}, depth);
  multiply_panels_by_tiles(p, x, first_panel, panels);
}

template <typename Format>
constexpr PackedKernel kAmxIntegerKernel = [] {
  PackedKernel kernel = kIntegerKernel<Format, AmxInputs>;
  kernel.wide = multiply_amx_integer_tile<Format::kHasZeroPoints>;
  kernel.wide_rows = kAmxRows;
  kernel.multiply = multiply_integers_with_amx;
  return kernel;
}();

inline const PackedKernel* amx_integer_kernel(const GemmParams& p) {
  return kernel_for_bytes<Vnni>(p, []<typename Format>(Format) { return &kAmxIntegerKernel<Format>; });
}
