// What the GEMMs on packed and on plain weights share.
//
// Both sum each output over K in an order that depends on K alone. A row's result is therefore the same
// bits whatever rows surround it and however many threads run.

// Rows of x as a kernel takes them, padded with zeros to a multiple of kDepthAlignment. That is fp32 unless the kernel
// says otherwise, and strides count 32-bit words.
struct WideRows {
  float* data;
  int64_t stride;
  int64_t first, count;  // Which rows of x these are.
  int64_t group_stride;  // For integer products: from one InputGroup of a row to its next.

  float* row(int64_t i) const { return data + i * stride; }
  WideRows slice(int64_t begin, int64_t size) const { return {row(begin), stride, first + begin, size, group_stride}; }
};

// Fills the start of row `i` with the bf16 values that `wide` was widened from.
inline void narrow_inputs(const GemmParams& p, float* wide, const WideRows& x, int64_t i) {
  for (int64_t k = 0; k < round_up(p.k, kDepthAlignment); k += kLanes) {
    store_16_bits(reinterpret_cast<BFloat16*>(x.row(i)) + k, (Words)load(wide + k) >> 16);
  }
}

// Part `index` of `count` items dealt into `parts` runs that differ by at most one.
struct Share {
  int64_t begin, size;

  Share(int64_t count, int64_t parts, int64_t index)
      : begin(count * index / parts), size(count * (index + 1) / parts - begin) {}
};

// The epilogue: adds bias and residual to the sums of a row's outputs from `column` on, and rounds once.
inline void finish_outputs(const GemmParams& p, int64_t row, int64_t column, float* sums, int64_t count) {
  count = std::min(count, p.n - column);
  if (p.bias) add_row(sums, p.bias.at() + column, count);
  if (p.residual) add_row(sums, p.residual.at(row) + column, count);
  store_row(p.out.at(row) + column, sums, count);
}

// The epilogue touches a few lines of each row, too few for the processor to see a stream in them.
constexpr int64_t kRowsAhead = 4;

inline void prefetch_outputs(const GemmParams& p, int64_t row, int64_t column, int64_t count) {
  prefetch_to_write((p.out.at(row) + column).data, count * size_of(p.out.dtype));
  if (p.residual) prefetch_bytes((p.residual.at(row) + column).data, count * size_of(p.residual.dtype));
}
