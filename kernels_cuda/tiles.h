// The tiles of gpu/basics.h on mma.sync.m16n8k16. Four lanes share rows g and g + 8.
#pragma once

#include "kernels_cuda/primitives.h"

namespace fusedops::gpu {

constexpr int kFragmentRows = 2;
constexpr int kSliceStride = 1;  // From a lane to the one with the next slice of its rows.

using Fragment = BasicFragment<kFragmentRows>;
using Tile = BasicTile<kFragmentRows>;

FUSEDOPS_DEVICE int fragment_row(int i) { return thread_index() % kLanes / 4 + 8 * i; }
FUSEDOPS_DEVICE int fragment_slice() { return thread_index() % 4; }
FUSEDOPS_DEVICE int tile_column(int j) { return 2 * fragment_slice() + j % 2 + j / 2 * 8; }

template <int Rows>
FUSEDOPS_DEVICE bool holds_row(int i) {
  return 8 * i < Rows;
}

template <int Columns>
FUSEDOPS_DEVICE bool holds_column(int j) {
  return 4 * j < Columns;
}

// The instruction expects a lane's inputs to lie apart, not side by side. A sum does not mind their order, as
// long as both operands have the same one, so a word goes in as it was loaded.
template <typename T, int Columns = kTileSize>
FUSEDOPS_DEVICE void multiply_add(Tile& tile, const Fragment& own, const Fragment& spread) {
  FUSEDOPS_UNROLL
  for (int k = 0; k < 4; k += 2) {
    const uint32_t a[4] = {own.rows[0].at[k], own.rows[1].at[k], own.rows[0].at[k + 1], own.rows[1].at[k + 1]};
    FUSEDOPS_UNROLL
    for (int j = 0; j < Columns / 4; j += 2) {
      const uint32_t b[2] = {spread.rows[j / 2].at[k], spread.rows[j / 2].at[k + 1]};
      ptx::mma_m16n8k16<T>(tile.at[0][j], tile.at[0][j + 1], tile.at[1][j], tile.at[1][j + 1], a, b);
    }
  }
}

}  // namespace fusedops::gpu
