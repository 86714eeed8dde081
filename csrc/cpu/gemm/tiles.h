// The inner loops on packed weights. A panel holds 16 outputs side by side for each k, so a tile
// broadcasts x and needs no horizontal sums.

// On AVX2, 6 rows x 16 columns: 12 accumulators, 2 weight vectors and 1 broadcast take 15 of 16 registers.
constexpr int kAccumulators = kRegisters * 3 / 4;
// Each row also takes an address register, and eight chains already hide the latency of the FMA.
constexpr int kTileRows = std::min(8, kAccumulators / kPanelVectors);
// The tile for many rows. On AVX-512 a panel is one vector, so it has four, which share each load of x.
constexpr int kWidePanels = kPanelVectors == 1 ? 4 : 1;
constexpr int kWideRows = kAccumulators / (kWidePanels * kPanelVectors);

// With few rows, the spare accumulators go to more panels: each is a stream for the memory system. Zen 3 needs
// four to fill the bus, and Zen 5 reads quantised weights a tenth faster from two.
constexpr int kMaxStreams = kLanes == 16 ? 2 : 4;
constexpr int streams_for(int rows, int accumulators) {
  return std::min(kMaxStreams, accumulators / (rows * kPanelVectors));
}

// sums[row][panel * 16 + column] += x[row][k] * weight[panel][k][column], for k_begin <= k < k_end.
struct Tile {
  const float* x;
  int64_t x_stride;
  const std::byte* weights;  // The first panel, at k_begin.
  int64_t panel_bytes;       // From one panel of the tile to the next.
  Span scales;               // The first panel's, for all of K. Null for unquantised weights.
  int64_t scale_panel_bytes;
  int64_t group;  // Inputs that share a scale.
  int64_t k_begin, k_end;
  float* sums;
  int64_t sums_stride;
  int64_t rows;
  // For integer products: the inputs that are summed before they are scaled, all of K, and x's `group_stride`.
  int64_t run, depth, x_group_stride;
  const std::byte* upcoming;  // Weights to prefetch, advancing by upcoming_step for each line read.
  int64_t upcoming_step, upcoming_panel_bytes;

  // Groups are a power of two, or all of K.
  int group_shift() const { return std::bit_width<uint64_t>(group - 1); }
};

using TileFunction = void (*)(const Tile&);

// Reads a panel of T: widen(line, k, panel) gives the 16 weights for the k-th input of a cache line.
template <typename T>
struct Panel {
  static constexpr int kLineDepth = kCacheLine / (kPanelWidth * sizeof(T));
  static constexpr float kUnit = std::is_same_v<T, Float8> ? 256.0f : 1.0f;  // What a widened 1 stands for.

  static FUSEDOPS_INLINE void widen(const std::byte* line, int k, Vec (&panel)[kPanelVectors]) {
    const T* values = reinterpret_cast<const T*>(line) + k * kPanelWidth;
    if constexpr (std::is_same_v<T, Float8>) return load_panel_over_256(values - k % 2 * kPanelWidth, k % 2, panel);
    FUSEDOPS_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      if constexpr (std::is_same_v<T, BFloat16>) {
        // Two inputs share a lane: a shift widens the first and a mask the second.
        const Words pairs = load_bits<Words>(line + v * sizeof(Vec));
        panel[v] = (Vec)(k == 0 ? pairs << 16 : pairs & unkept_constant<0xffff0000>());
      } else {
        panel[v] = load(values + v * kLanes);
      }
    }
  }
};

// Partial sums restart at multiples of this, which keeps the rounding error of a long K small.
constexpr int64_t kSegmentDepth = 512;

// Multiplies one cache line of each panel by x, which is in fp32.
template <typename T>
struct FmaStep : Panel<T> {
  using Input = float;

  template <int Rows, int Panels>
  static FUSEDOPS_INLINE void multiply(Vec (&sums)[Rows][Panels][kPanelVectors], const Input*& x, int64_t x_stride,
                                       const std::byte*& line, int64_t panel_bytes) {
    // Only AVX-512 has the registers to hold every panel's weights while the rows pass.
    constexpr int kHeld = kPanelVectors == 1 && Rows > 1 ? Panels : 1;
    FUSEDOPS_UNROLL
    for (int i = 0; i < Panel<T>::kLineDepth; ++i) {
      if constexpr (Rows * Panels > 4) forget(line);
      FUSEDOPS_UNROLL
      for (int first = 0; first < Panels; first += kHeld) {
        if constexpr (Rows > 1 && Panels > kHeld) forget(x);
        Vec weights[kHeld][kPanelVectors];
        FUSEDOPS_UNROLL
        for (int p = 0; p < kHeld; ++p) Panel<T>::widen(line + (first + p) * panel_bytes, i, weights[p]);
        FUSEDOPS_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const Vec input = splat(x[r * x_stride + i]);
          FUSEDOPS_UNROLL
          for (int at = 0; at < kHeld * kPanelVectors; ++at) {
            const int p = at / kPanelVectors, v = at % kPanelVectors;
            sums[r][first + p][v] = fma(weights[p][v], input, sums[r][first + p][v]);
          }
        }
      }
    }
  }
};

template <typename Step, int Rows, int Panels>
void multiply_tile(const Tile& t) {
  using Input = typename Step::Input;
  const auto* const inputs = reinterpret_cast<const Input*>(t.x);
  const std::byte *line = t.weights, *upcoming = t.upcoming;
  const int64_t x_stride = t.x_stride * (sizeof(float) / sizeof(Input));
  const int64_t panel_bytes = t.panel_bytes, upcoming_step = t.upcoming_step,
                upcoming_panel_bytes = t.upcoming_panel_bytes;
  for (int64_t k = t.k_begin; k < t.k_end;) {
    const int64_t group = k / t.group;
    const int64_t segment_end = std::min({t.k_end, (group + 1) * t.group, round_up(k + 1, kSegmentDepth)});
    Vec sums[Rows][Panels][kPanelVectors] = {};
    for (const Input *x = inputs + k, *x_end = inputs + segment_end; x < x_end; x += Step::kLineDepth) {
      FUSEDOPS_UNROLL
      for (int p = 0; p < Panels; ++p) prefetch(upcoming + p * upcoming_panel_bytes);
      Step::multiply(sums, x, x_stride, line, panel_bytes);
      line += kCacheLine;
      upcoming += upcoming_step;
    }
    k = segment_end;

    FUSEDOPS_UNROLL
    for (int p = 0; p < Panels; ++p) {
      FUSEDOPS_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        Vec scale = splat(Step::kUnit);
        if (t.scales.data) {
          const auto* scales = reinterpret_cast<const float*>(t.scales.data + p * t.scale_panel_bytes);
          scale *= load(scales + group * kPanelWidth + v * kLanes);
        }
        FUSEDOPS_UNROLL
        for (int r = 0; r < Rows; ++r) {
          float* total = t.sums + r * t.sums_stride + p * kPanelWidth + v * kLanes;
          store(total, fma(sums[r][p][v], scale, load(total)));
        }
      }
    }
  }
}

// Rewrites so many bytes of a panel as an fp32 panel.
template <typename T>
void widen_panel(std::byte* target, const std::byte* line, int64_t bytes) {
  for (const std::byte* end = line + bytes; line < end; line += kCacheLine) {
    FUSEDOPS_UNROLL
    for (int i = 0; i < Panel<T>::kLineDepth; ++i) {
      Vec weights[kPanelVectors];
      Panel<T>::widen(line, i, weights);
      FUSEDOPS_UNROLL
      for (int v = 0; v < kPanelVectors; ++v, target += sizeof(Vec)) store_bits(target, weights[v] * Panel<T>::kUnit);
    }
  }
}
