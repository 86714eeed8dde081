// The GEMM on a plain [N, K] weight: dot products along K, so that nothing has to be transposed.

// 3 rows x 4 outputs: 12 accumulators, 3 vectors of x and 1 of weights.
constexpr int kDotRows = 3;
constexpr int kDotOutputs = 4;
constexpr int64_t kDotDepth = 512;  // Four widened weight rows and three of x then fill half of a 32 KiB L1.
constexpr int64_t kDotBlockRows = 48;
constexpr int64_t kDotBlockUnits = 16;

// sums[row][output] += dot(x[row], weights[output])
struct DotTile {
  const float* x;
  int64_t x_stride;
  const std::byte* weights;
  int64_t weight_bytes;  // From one output's weights to the next's.
  int64_t depth;
  Quad* sums;
  const std::byte* upcoming;  // Four rows to prefetch, advancing by upcoming_step for each line read.
  int64_t upcoming_bytes, upcoming_step;
};

template <typename T, int Rows>
void dot_tile(const DotTile& t) {
  constexpr int kLineDepth = kCacheLine / sizeof(T);
  const int64_t x_stride = t.x_stride, weight_bytes = t.weight_bytes;
  const int64_t upcoming_bytes = t.upcoming_bytes, upcoming_step = t.upcoming_step;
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
    for (int o = 0; o < kDotOutputs; ++o) prefetch(upcoming + o * upcoming_bytes);
    FUSEDOPS_UNROLL
    for (int k = 0; k < kLineDepth; k += kLanes) add_products(k, kLanes);
    weights += kCacheLine;
    upcoming += upcoming_step;
  }
  for_each_vector(t.depth % kLineDepth, add_products);

  FUSEDOPS_UNROLL
  for (int r = 0; r < Rows; ++r) t.sums[r] += sum_each(sums[r][0], sums[r][1], sums[r][2], sums[r][3]);
}

inline void run_dot_tile(const DotTile& tile, Dtype dtype, int64_t rows) {
  visit_floats({nullptr, dtype}, [&]<typename T>(T*) {
    constexpr void (*kByRows[])(const DotTile&) = {dot_tile<T, 1>, dot_tile<T, 2>, dot_tile<T, 3>};
    kByRows[rows - 1](tile);
  });
}

// Widens `depth` weights of one output, whatever their stride.
inline void gather_weights(float* target, const View& weight, int64_t output, int64_t k, int64_t depth) {
  if (weight.byte_strides[1] == size_of(weight.dtype)) return load_row(target, weight.at(output, k), depth);
  visit_floats(weight.at(output, k), [&]<typename T>(T* source) {
    const int64_t stride = weight.byte_strides[1] / sizeof(T);
    for_each_vector(depth, [&](int64_t i, int lanes) FUSEDOPS_INLINE_LAMBDA {
      T gathered[kLanes] = {};
      for (int lane = 0; lane < lanes; ++lane) gathered[lane] = source[(i + lane) * stride];
      store(target + i, load(gathered), lanes);
    });
  });
}

// A block of outputs, cut into four runs that are read side by side. Quad q is the q-th of each run.
struct DotBlock {
  int64_t first_row, rows, first_output, quads;
  int64_t run;  // Equals quads, or is 0 to read a lone output four times over.
  Quad* sums;   // [quads][rows]
};

// Few rows: each weight is read once, straight from memory.
inline void dot_in_place(const GemmParams& p, const WideRows& x, const DotBlock& block) {
  const int64_t run_bytes = block.run * p.weight.byte_strides[0];
  for (int64_t quad = 0; quad < block.quads; ++quad) {
    for (int64_t k = 0; k < p.k; k += kDotDepth) {
      const std::byte* weights = p.weight.at(block.first_output + quad, k).data;
      run_dot_tile({x.row(block.first_row) + k, x.stride, weights, run_bytes, std::min(kDotDepth, p.k - k),
                    block.sums + quad * block.rows, weights + kStreamLookahead, run_bytes, kCacheLine},
                   p.weight.dtype, block.rows);
    }
  }
}

// Many rows, or a strided weight: a quad is widened into L1 once, and the rows pass over it.
inline void dot_widened(const GemmParams& p, const WideRows& x, const DotBlock& block, float* widened) {
  const int64_t tiles = ceil_div(block.rows, kDotRows);
  const int64_t upcoming_step = ceil_div(kCacheLine * size_of(p.weight.dtype), sizeof(float) * tiles);
  for (int64_t k = 0; k < p.k; k += kDotDepth) {
    const int64_t depth = std::min(kDotDepth, p.k - k);
    for (int64_t quad = 0; quad < block.quads; ++quad) {
      const int64_t output = block.first_output + quad;
      for (int o = 0; o < kDotOutputs; ++o) {
        gather_weights(widened + o * kDotDepth, p.weight, output + o * block.run, k, depth);
      }
      const std::byte* next = p.weight.at(output + 1, k).data;
      for (int64_t i = 0; i < tiles; ++i) {
        const Share share(block.rows, tiles, i);
        run_dot_tile({x.row(block.first_row + share.begin) + k, x.stride, reinterpret_cast<const std::byte*>(widened),
                      kDotDepth * sizeof(float), depth, block.sums + quad * block.rows + share.begin,
                      next + i * (depth * sizeof(float) / kCacheLine) * upcoming_step,
                      block.run * p.weight.byte_strides[0], upcoming_step},
                     Dtype::kFloat32, share.size);
      }
    }
  }
}

// Computes either a multiple of four outputs, or one.
inline void dot_outputs(const GemmParams& p, const WideRows& x, int64_t first_row, int64_t rows, int64_t first_output,
                        int64_t outputs) {
  const int64_t quads = ceil_div(outputs, kDotOutputs), width = quads * kDotOutputs;
  float* const widened = task_scratch(kDotOutputs * kDotDepth + (rows + 1) * width);
  float* const sums = widened + kDotOutputs * kDotDepth;
  float* const row = sums + rows * width;
  std::fill_n(sums, rows * width, 0.0f);

  const DotBlock block = {first_row, rows, first_output, quads, outputs / kDotOutputs, reinterpret_cast<Quad*>(sums)};
  if (rows <= kDotRows && p.weight.byte_strides[1] == size_of(p.weight.dtype)) {
    dot_in_place(p, x, block);
  } else {
    dot_widened(p, x, block, widened);
  }
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t quad = 0; quad < quads; ++quad) {
      for (int o = 0; o < kDotOutputs; ++o) row[o * quads + quad] = block.sums[quad * rows + r][o];
    }
    finish_outputs(p, x.first + first_row + r, first_output, row, outputs);
  }
}

inline void multiply_plain(const GemmParams& p, const WideRows& x) {
  const int64_t max_units = kDotBlockUnits * (kDotBlockRows / std::min(x.count, kDotBlockRows));
  for_each_block(p, x, kDotBlockRows, max_units, [&](int64_t row, int64_t rows, int64_t unit, int64_t units) {
    const int64_t first = unit * kPanelWidth, end = std::min(p.n, first + units * kPanelWidth);
    const int64_t in_quads = (end - first) / kDotOutputs * kDotOutputs;
    if (in_quads > 0) dot_outputs(p, x, row, rows, first, in_quads);
    for (int64_t output = first + in_quads; output < end; ++output) dot_outputs(p, x, row, rows, output, 1);
  });
}
