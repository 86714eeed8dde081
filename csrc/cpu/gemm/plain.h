// The GEMM on a plain [N, K] weight: dot products along K, so that nothing has to be transposed.

// 3 rows x 4 outputs: 12 accumulators, 3 vectors of x and 1 of weights.
constexpr int kDotRows = 3;
// Twice the rows halve the cost of widening the weights, and AVX-512 has the registers for them.
constexpr int kWideningDotRows = kPanelVectors == 1 ? 2 * kDotRows : kDotRows;
constexpr int kDotOutputs = 4;
constexpr int64_t kDotDepth = 1024;  // Four rows of weights this long stay in L1 while the rows of x pass.
constexpr int64_t kDotBlockRows = 48;
constexpr int64_t kDotBlockFloats = 64 << 10;
constexpr int64_t kDotBlockUnits = 16;

// sums[row][output] += dot(x[row], weights[output])
struct DotTile {
  const float* x;
  int64_t x_stride;
  const std::byte* weights;
  int64_t weight_bytes;  // From one output's weights to the next's.
  int64_t depth;
  Quad* sums;
  const std::byte* upcoming;  // Where to prefetch the first row, advancing by upcoming_step for each line read.
  int64_t upcoming_step;
};

template <typename T, int Rows>
void dot_tile(const DotTile& t) {
  constexpr int kLineDepth = kCacheLine / sizeof(T);
  const int64_t x_stride = t.x_stride, weight_bytes = t.weight_bytes;
  const int64_t upcoming_step = t.upcoming_step;
  const std::byte *weights = t.weights, *upcoming = t.upcoming;
  const float* x = t.x;
  Vec sums[Rows][kDotOutputs] = {};

  const auto add_products = [&](int64_t k, int lanes) FUSEDOPS_INLINE_LAMBDA {
    Vec inputs[Rows];
    FUSEDOPS_UNROLL
    for (int r = 0; r < Rows; ++r) inputs[r] = load(x + r * x_stride + k);
    FUSEDOPS_UNROLL
    for (int o = 0; o < kDotOutputs; ++o) {
      const Vec weight = load(reinterpret_cast<const T*>(weights + o * weight_bytes) + k, lanes);
      FUSEDOPS_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r][o] = fma(weight, inputs[r], sums[r][o]);
    }
  };
  for (const float* end = x + t.depth / kLineDepth * kLineDepth; x < end; x += kLineDepth) {
    FUSEDOPS_UNROLL
    for (int o = 0; o < kDotOutputs; ++o) prefetch(upcoming + o * weight_bytes);
#pragma GCC unroll 1  // Unrolled, a full tile spills.
    for (int k = 0; k < kLineDepth; k += kLanes) add_products(k, kLanes);
    weights += kCacheLine;
    upcoming += upcoming_step;
  }
  for_each_vector(t.depth % kLineDepth, add_products);

  FUSEDOPS_UNROLL
  for (int r = 0; r < Rows; ++r) t.sums[r] += sum_each(sums[r][0], sums[r][1], sums[r][2], sums[r][3]);
}

template <int... I>
void run_dot_tile(const DotTile& tile, Dtype dtype, int64_t rows, std::integer_sequence<int, I...>) {
  visit_floats({nullptr, dtype}, [&]<typename T>(T*) {
    constexpr DotTileFunction kByRows[] = {dot_tile<T, I + 1>...};
    kByRows[rows - 1](tile);
  });
}

// The tiles that multiply bf16 values without widening them, or null. They take x as narrow_inputs leaves it.
inline const DotTileFunction* bf16_dot_tiles(const GemmParams& p) {
  const bool is_bf16 = p.x.dtype == Dtype::kBFloat16 && p.weight.dtype == Dtype::kBFloat16;
  return is_bf16 && p.weight.byte_strides[1] == sizeof(BFloat16) ? extended_tiles().bf16_dot_tiles : nullptr;
}

// Widens `depth` weights of one output from a tensor whose K is not contiguous.
inline void gather_weights(float* target, const View& weight, int64_t output, int64_t k, int64_t depth) {
  visit_floats(weight.at(output, k), [&]<typename T>(T* source) {
    const int64_t stride = weight.byte_strides[1] / sizeof(T);
    for_each_vector(depth, [&](int64_t i, int lanes) FUSEDOPS_INLINE_LAMBDA {
      T gathered[kLanes] = {};
      for (int lane = 0; lane < lanes; ++lane) gathered[lane] = source[(i + lane) * stride];
      store(target + i, load(gathered), lanes);
    });
  });
}

// Adds one segment of K to the sums of the rows of x with four outputs that lie `run` apart.
inline void dot_segment(const GemmParams& p, const WideRows& x, const DotTileFunction* bf16_tiles, int64_t output,
                        int64_t run, int64_t k, Quad* sums) {
  const int64_t rows = x.count, tiles = ceil_div(rows, bf16_tiles ? kDotRows : kWideningDotRows);
  DotTile tile = {};
  tile.x_stride = x.stride;
  tile.depth = std::min(kDotDepth, p.k - k);
  tile.weights = p.weight.at(output, k).data;
  tile.weight_bytes = run * p.weight.byte_strides[0];
  Dtype dtype = p.weight.dtype;
  alignas(kCacheLine) float gathered[kDotOutputs][kDotDepth];
  if (p.weight.byte_strides[1] != size_of(dtype)) {
    for (int o = 0; o < kDotOutputs; ++o) gather_weights(gathered[o], p.weight, output + o * run, k, tile.depth);
    tile.weights = reinterpret_cast<const std::byte*>(gathered);
    tile.weight_bytes = sizeof gathered[0];
    dtype = Dtype::kFloat32;
  }

  // Several tiles each prefetch their share of the next segment.
  const int64_t segment_bytes = tile.depth * size_of(dtype);
  const std::byte* next = tile.weights + (tiles == 1 ? kBytesInFlight / kDotOutputs : segment_bytes);
  tile.upcoming_step = ceil_div(kCacheLine, tiles);
  for (int64_t i = 0, row = 0; i < tiles; ++i, next += segment_bytes / kCacheLine * tile.upcoming_step) {
    const int64_t height = Share(rows, tiles, i).size;
    tile.x = x.row(row) + (bf16_tiles ? k / 2 : k);
    tile.sums = sums + row;
    tile.upcoming = next;
    bf16_tiles ? bf16_tiles[height - 1](tile)
               : run_dot_tile(tile, dtype, height, std::make_integer_sequence<int, kWideningDotRows>());
    row += height;
  }
}

// Computes a multiple of four outputs, cut into four runs that are read side by side, or else one output,
// which is read four times over.
inline void dot_outputs(const GemmParams& p, const WideRows& x, int64_t first_output, int64_t outputs) {
  const int64_t rows = x.count, quads = ceil_div(outputs, kDotOutputs), width = quads * kDotOutputs;
  float* const row = task_scratch((rows + 1) * width);
  Quad* const sums = reinterpret_cast<Quad*>(row + width);  // [quads][rows]
  std::fill_n(sums, quads * rows, Quad{});
  const DotTileFunction* const bf16_tiles = bf16_dot_tiles(p);

  // As much of K as lets these rows of x stay in L2.
  const int64_t block_depth = kDotDepth * std::max<int64_t>(kDotBlockFloats / (kDotDepth * rows), 1);
  for (int64_t block = 0; block < p.k; block += block_depth) {
    for (int64_t quad = 0; quad < quads; ++quad) {
      for (int64_t k = block; k < std::min(p.k, block + block_depth); k += kDotDepth) {
        dot_segment(p, x, bf16_tiles, first_output + quad, outputs / kDotOutputs, k, sums + quad * rows);
      }
    }
  }
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t quad = 0; quad < quads; ++quad) {
      for (int o = 0; o < kDotOutputs; ++o) row[o * quads + quad] = sums[quad * rows + r][o];
    }
    finish_outputs(p, x.first + r, first_output, row, outputs);
  }
}

// For at most kDotBlockRows rows. A unit is as wide as a panel.
inline void multiply_plain(const GemmParams& p, const WideRows& x, int64_t first_unit, int64_t units) {
  const int64_t step = kDotBlockUnits * (kDotBlockRows / x.count) * kPanelWidth;
  const int64_t last = std::min(p.n, (first_unit + units) * kPanelWidth);
  for (int64_t first = first_unit * kPanelWidth; first < last; first += step) {
    const int64_t end = std::min(last, first + step), in_quads = (end - first) / kDotOutputs * kDotOutputs;
    if (in_quads > 0) dot_outputs(p, x, first, in_quads);
    for (int64_t output = first + in_quads; output < end; ++output) dot_outputs(p, x, output, 1);
  }
}
