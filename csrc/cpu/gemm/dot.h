// The GEMM's inner loops for a `Unit` that multiplies narrow values and adds their products in one instruction.

template <typename Instructions>
struct ByteDots {
  static constexpr int kDepth = 4, kLongestRun = kInputGroup;
  static constexpr bool kPairsRows = requires { &Instructions::add_byte_matrices; };

  static FUSEDOPS_INLINE uint32_t start(int32_t low, int32_t high) { return low + high; }
  static FUSEDOPS_INLINE Ints add(Ints products, Words weights, Words x) {
    return Instructions::add_byte_dots(products, weights, x);
  }
  static FUSEDOPS_INLINE Ints add_matrices(Ints products, Words x, Words weights) {
    return Instructions::add_byte_matrices(products, x, weights);
  }
  static FUSEDOPS_INLINE Ints total(Ints products) { return products; }
};

// Calls choose(format) for an integer format, in the form that the instructions take. Gives null for any other.
template <typename Instructions, typename Choose>
const PackedKernel* kernel_for_bytes(const GemmParams& p, const Choose& choose) {
  switch (traits_of(p.format).codes) {
    case Codes::kNone:
    case Codes::kBFloat16:
    case Codes::kFloat16:
    case Codes::kFloat32:
    case Codes::kFloat8: break;
    case Codes::kInt8: return choose(Int8AsBytes<Instructions::kByteOffset>{});
    case Codes::kInt4: return choose(Int4Format{});
    case Codes::kUint4: return choose(Uint4Format{});
    case Codes::kMxfp4: return choose(Mxfp4Format{});
    case Codes::kInt5: return choose(Int5Format{});
    case Codes::kIq4: return choose(Iq4AsBytes<Instructions::kByteOffset>{});
    // Its runs are too short for a matrix unit, so there is nothing to choose.
    case Codes::kInt6: return &kIntegerKernel<Int6Format, InRunsOf16<ByteDots<Instructions>>>;
  }
  return nullptr;
}

template <typename Instructions>
const PackedKernel* byte_dot_kernel(const GemmParams& p) {
  return kernel_for_bytes<Instructions>(
      p, []<typename Format>(Format) { return &kIntegerKernel<Format, ByteDots<Instructions>>; });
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
  PackedKernel kernel = kStepKernel<PairStep<Unit>>;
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
