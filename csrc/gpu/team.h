// The `Team` and `Matrix` of delta_chunk.h. On a GPU a team is a block, and its matrices lie in global memory, since
// those of one head are larger than shared memory.
#pragma once

#include "gpu/lanes.h"
#include "gpu/octet.h"

#define FUSEDOPS_TEAM FUSEDOPS_DEVICE

namespace fusedops::gpu {

// Its rows start on 16-byte boundaries.
struct Matrix {
  float* data;
  int row_stride, column_stride = 1;

  FUSEDOPS_DEVICE float& operator()(int row, int column) const {
    return data[row * row_stride + column * column_stride];
  }
  FUSEDOPS_DEVICE float& lanes(int row, int column) const { return data[row * row_stride + column]; }
  FUSEDOPS_DEVICE Octet& octet(int row, int column) const { return *reinterpret_cast<Octet*>(&lanes(row, column)); }
  FUSEDOPS_DEVICE Matrix from_row(int row) const { return {data + row * row_stride, row_stride, column_stride}; }
  FUSEDOPS_DEVICE Matrix transposed() const { return {data, column_stride, row_stride}; }
};

struct Team {
  using Lanes = float;
  static constexpr int kWidth = 1, kRowPadding = 0;

  static FUSEDOPS_DEVICE float exp(float x) { return gpu::exp(x); }
  static FUSEDOPS_DEVICE float log(float x) { return gpu::log(x); }
  static FUSEDOPS_DEVICE float sqrt(float x) { return gpu::sqrt(x); }
  static FUSEDOPS_DEVICE float total(float value) { return value; }
  static FUSEDOPS_DEVICE float load_one(Span source) { return load(source, 1).at[0]; }
  static FUSEDOPS_DEVICE void store_one(Span target, float value) { store(target, Octet{{value}}, 1); }

  template <typename Body>
  static FUSEDOPS_DEVICE void each(int count, const Body& body) {
    FUSEDOPS_NO_UNROLL
    for (int i = thread_index(); i < count; i += kBlockThreads) body(i);
    sync_block();
  }

  template <typename Body>
  static FUSEDOPS_DEVICE void each_element(int rows, int columns, const Body& body) {
    each(rows * columns, [&](int i) { body(i / columns, i % columns); });
  }

  template <typename Body>
  static FUSEDOPS_DEVICE void each_lanes(int rows, int columns, const Body& body) {
    each_element(rows, columns, body);
  }

  // Fills a matrix with `count` rows of `width` values, and zeros around them.
  template <typename RowOf>
  static FUSEDOPS_DEVICE void load_rows(Matrix target, int rows, int columns, int count, int width,
                                        const RowOf& row_of) {
    each_element(rows, columns / kOctet, [&](int row, int octet) {
      const int column = octet * kOctet;
      target.octet(row, column) = row < count ? load(row_of(row) + column, width - column) : Octet{};
    });
  }

  template <typename RowOf>
  static FUSEDOPS_DEVICE void store_rows(Matrix source, int count, int width, const RowOf& row_of) {
    each_element(count, ceil_div(width, kOctet), [&](int row, int octet) {
      const int column = octet * kOctet;
      store(row_of(row) + column, source.octet(row, column), width - column);
    });
  }

  // out = keep * out + a b. With a `keep` of 0, out is not read. Only `a` may be transposed, and the rows and the
  // columns are multiples of 16. A thread has two rows of eight.
  static FUSEDOPS_DEVICE void multiply(Matrix out, float keep, Matrix a, Matrix b, int rows, int depth, int columns) {
    each_element(rows / 2, columns / kOctet, [&](int pair, int octet) {
      const int row = 2 * pair, column = octet * kOctet;
      Octet first = {}, second = {};
#pragma unroll 4
      for (int i = 0; i < depth; ++i) {
        const Octet right = b.octet(i, column);
        first = first + right * a(row, i), second = second + right * a(row + 1, i);
      }
      if (keep != 0) first = first + out.octet(row, column) * keep, second = second + out.octet(row + 1, column) * keep;
      out.octet(row, column) = first, out.octet(row + 1, column) = second;
    });
  }
};

#include "delta_chunk.h"
#include "delta_backward.h"

}  // namespace fusedops::gpu
