// The GEMM's inner loops for a `Unit` that multiplies narrow values and adds their products in one instruction.

// The integer sums are exact, so these give the same bits as the formats that they extend.
template <typename Nibbles, typename Unit>
struct NibbleDots : Nibbles {
  using Products = Ints;
  using DotUnit = Unit;
  static constexpr bool kPairsRows = requires { &Unit::add_byte_matrices; };

  static FUSEDOPS_INLINE void add_product(Ints& products, int, Words half, Words x) {
    products = Unit::add_byte_dots(products, half, x);
  }
  static FUSEDOPS_INLINE Ints total(Ints products, uint32_t correction, Vec stored_scale) {
    return products + Nibbles::total(typename Nibbles::Products{}, correction, stored_scale);
  }
};

template <typename Unit>
struct Int8ShortDots : Int8Weights {
  static FUSEDOPS_INLINE void add_product(Ints& products, int, Words half, Words x) {
    products = Unit::add_short_dots(products, half, x);
  }
};

template <typename Int8, typename Unit>
const PackedKernel* integer_dot_kernel(const GemmParams& p) {
  switch (p.format) {
    case WeightFormat::kPlain:
    case WeightFormat::kBFloat16:
    case WeightFormat::kFloat16:
    case WeightFormat::kFloat32:
    case WeightFormat::kFloat8: break;
    case WeightFormat::kInt8: return &kIntegerKernel<Int8>;
    case WeightFormat::kInt4: return &kIntegerKernel<NibbleDots<Int4Weights, Unit>>;
    case WeightFormat::kUint4: return &kIntegerKernel<NibbleDots<Uint4Weights, Unit>>;
    case WeightFormat::kMxfp4: return &kIntegerKernel<NibbleDots<Mxfp4Weights, Unit>>;
  }
  return nullptr;
}

// A lane of a bf16 panel holds two inputs, which is just what the instruction takes.
template <typename Unit>
struct PairStep {
  static constexpr int kLineDepth = 2;
  static constexpr float kUnit = 1;
  using Input = BFloat16;

  template <int Rows, int Panels>
  static FUSEDOPS_INLINE void multiply(Vec (&sums)[Rows][Panels][kPanelVectors], const Input* x, int64_t x_stride,
                                       const std::byte* line, int64_t panel_bytes) {
    FUSEDOPS_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Words inputs = Words{} + load_bits<uint32_t>(x + r * x_stride);
      FUSEDOPS_UNROLL
      for (int at = 0; at < Panels * kPanelVectors; ++at) {
        const int p = at / kPanelVectors, v = at % kPanelVectors;
        const Words weights = load_bits<Words>(line + p * panel_bytes + v * sizeof(Vec));
        sums[r][p][v] = Unit::add_pair_dots(sums[r][p][v], weights, inputs);
      }
    }
  }
};

template <typename Unit>
constexpr PackedKernel kPairKernel = [] {
  PackedKernel kernel = float_kernel<PairStep<Unit>>(std::make_integer_sequence<int, kTileRows>());
  kernel.prepare_inputs = narrow_inputs;
  return kernel;
}();

// On a plain bf16 weight, a lane holds two neighbouring inputs of x and of one output.
template <typename Unit, int Rows>
void pair_dot_tile(const DotTile& t) {
  constexpr int kLineDepth = kCacheLine / sizeof(BFloat16);
  const int64_t x_stride = t.x_stride, weight_bytes = t.weight_bytes, upcoming_step = t.upcoming_step;
  const std::byte *weights = t.weights, *upcoming = t.upcoming;
  const float* x = t.x;
  Vec sums[Rows][kDotOutputs] = {};

  const auto add_line = [&](const std::byte* line, int64_t output_bytes) FUSEDOPS_INLINE_LAMBDA {
    FUSEDOPS_UNROLL
    for (int v = 0; v < kPanelVectors; ++v, x += kLanes) {
      Words inputs[Rows];
      FUSEDOPS_UNROLL
      for (int r = 0; r < Rows; ++r) inputs[r] = load_bits<Words>(x + r * x_stride);
      FUSEDOPS_UNROLL
      for (int o = 0; o < kDotOutputs; ++o) {
        const Words pairs = load_bits<Words>(line + o * output_bytes + v * sizeof(Vec));
        FUSEDOPS_UNROLL
        for (int r = 0; r < Rows; ++r) sums[r][o] = Unit::add_pair_dots(sums[r][o], pairs, inputs[r]);
      }
    }
  };
  // x is padded to a whole line with zeros, but the weight is the caller's, so its last values are copied.
  const int64_t lines = t.depth / kLineDepth, tail_bytes = t.depth % kLineDepth * sizeof(BFloat16);
  std::byte tails[kDotOutputs][kCacheLine];
  for (int o = 0; o < kDotOutputs && tail_bytes > 0; ++o) {
    std::memset(tails[o], 0, kCacheLine);
    std::memcpy(tails[o], weights + o * weight_bytes + lines * kCacheLine, tail_bytes);
  }
  for (int64_t line = 0; line < lines; ++line, weights += kCacheLine, upcoming += upcoming_step) {
    FUSEDOPS_UNROLL
    for (int o = 0; o < kDotOutputs; ++o) prefetch(upcoming + o * weight_bytes);
    add_line(weights, weight_bytes);
  }
  if (tail_bytes > 0) add_line(tails[0], kCacheLine);

  FUSEDOPS_UNROLL
  for (int r = 0; r < Rows; ++r) t.sums[r] += sum_each(sums[r][0], sums[r][1], sums[r][2], sums[r][3]);
}

template <typename Unit>
constexpr DotTileFunction kPairDotTiles[kDotRows] = {pair_dot_tile<Unit, 1>, pair_dot_tile<Unit, 2>,
                                                     pair_dot_tile<Unit, 3>};

inline bool is_bf16_by_bf16(const GemmParams& p) {
  return p.format == WeightFormat::kBFloat16 && p.x.dtype == Dtype::kBFloat16;
}

template <typename Unit>
int64_t pair_probe(int64_t rounds) {
  const auto step = [](Vec sums, Vec factor) { return Unit::add_pair_dots(sums, (Words)factor, (Words)factor); };
  return 2 * run_chains(rounds, step);
}
