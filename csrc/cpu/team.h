// The `Team` and `Matrix` of delta_chunk.h. On the CPU a team is one thread.

// A matrix in scratch memory, whose rows start on a cache line.
struct Matrix {
  float* data;
  int row_stride, column_stride = 1;

  FUSEDOPS_INLINE float& operator()(int row, int column) const {
    return data[row * row_stride + column * column_stride];
  }
  FUSEDOPS_INLINE Vec& lanes(int row, int column) const {
    return *reinterpret_cast<Vec*>(data + row * row_stride + column);
  }
  FUSEDOPS_INLINE Matrix from_row(int row) const { return {data + row * row_stride, row_stride, column_stride}; }
  FUSEDOPS_INLINE Matrix transposed() const { return {data, column_stride, row_stride}; }
};

struct Team {
  using Lanes = Vec;
  static constexpr int kWidth = kLanes;
  static constexpr int kRowPadding = kCacheLine / sizeof(float);  // Spreads the rows over the sets of the cache.

  static float exp(float x) { return std::exp(x); }
  static float log(float x) { return std::log(x); }
  static float sqrt(float x) { return std::sqrt(x); }
  static FUSEDOPS_INLINE float total(Vec lanes) { return sum_lanes(lanes); }
  static void store_one(Span target, float value) { store_row(target, &value, 1); }
  static float load_one(Span source) {
    float value;
    load_row(&value, source, 1);
    return value;
  }

  template <typename Body>
  static FUSEDOPS_INLINE void each(int count, const Body& body) {
    for (int i = 0; i < count; ++i) body(i);
  }

  template <int Step = 1, typename Body>
  static FUSEDOPS_INLINE void each_element(int rows, int columns, const Body& body) {
    for (int row = 0; row < rows; ++row) {
      for (int column = 0; column < columns; column += Step) body(row, column);
    }
  }

  template <typename Body>
  static FUSEDOPS_INLINE void each_lanes(int rows, int columns, const Body& body) {
    each_element<kLanes>(rows, columns, body);
  }

  // Fills a matrix with `count` rows of `width` values, and zeros around them.
  template <typename RowOf>
  static void load_rows(Matrix target, int rows, int columns, int count, int width, const RowOf& row_of) {
    for (int row = 0; row < rows; ++row) {
      if (row < count) load_row(&target(row, 0), row_of(row), width);
      std::fill(&target(row, row < count ? width : 0), &target(row, columns), 0.0f);
    }
  }

  template <typename RowOf>
  static void store_rows(Matrix source, int count, int width, const RowOf& row_of) {
    for (int row = 0; row < count; ++row) store_row(row_of(row), &source(row, 0), width);
  }

  // out = keep * out + a b. With a `keep` of 0, out is not read. Only `a` may be transposed, and the rows and the
  // columns are multiples of 16.
  static void multiply(Matrix out, float keep, Matrix a, Matrix b, int rows, int depth, int columns) {
    constexpr int kRows = 8 / kPanelVectors;  // Eight sums hide the latency of the FMA.
    for (int column = 0; column < columns; column += kPanelWidth) {
      for (int row = 0; row < rows; row += kRows) {
        Vec sums[kRows][kPanelVectors] = {};
        const int64_t row_stride = a.row_stride;
        const float *left = &a(row, 0), *right = &b(0, column);
#pragma GCC unroll 2
        for (int i = 0; i < depth; ++i, left += a.column_stride, right += b.row_stride) {
          FUSEDOPS_UNROLL
          for (int r = 0; r < kRows; ++r) {
            FUSEDOPS_UNROLL
            for (int v = 0; v < kPanelVectors; ++v)
              sums[r][v] = fma(splat(left[r * row_stride]), load(right + v * kLanes), sums[r][v]);
          }
        }
        FUSEDOPS_UNROLL
        for (int at = 0; at < kRows * kPanelVectors; ++at) {
          const int r = at / kPanelVectors, v = at % kPanelVectors;
          Vec& target = out.lanes(row + r, column + v * kLanes);
          target = keep == 0 ? sums[r][v] : fma(target, splat(keep), sums[r][v]);
        }
      }
    }
  }
};
