// What the GEMMs on packed and on plain weights share.
//
// Both sum each output over K in an order that depends on K alone. A row's result is therefore the same
// bits whatever rows surround it and however many threads run.

// Rows of x in fp32, padded with zeros to a multiple of kDepthAlignment.
struct WideRows {
  float* data;
  int64_t stride;
  int64_t first, count;  // Which rows of x these are.

  float* row(int64_t i) const { return data + i * stride; }
};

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

// Calls body(first_row, rows, first_unit, units) on blocks of at most max_rows rows of x by max_units units
// of output columns, a unit being kPanelWidth wide.
template <typename Body>
void for_each_block(const GemmParams& p, const WideRows& x, int64_t max_rows, int64_t max_units, const Body& body) {
  const int64_t units = ceil_div(p.n, kPanelWidth), row_blocks = ceil_div(x.count, max_rows);
  const int64_t threads = thread_count();
  const int64_t grain = std::max(grain_for(kPanelWidth * p.k), std::min<int64_t>(4, units / (4 * threads)));
  parallel_for(row_blocks * units, grain, [&](int64_t begin, int64_t end) {
    while (begin < end) {
      const Share rows(x.count, row_blocks, begin / units);
      const int64_t unit = begin % units, count = std::min({max_units, end - begin, units - unit});
      body(rows.begin, rows.size, unit, count);
      begin += count;
    }
  });
}
