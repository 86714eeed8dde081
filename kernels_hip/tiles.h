// The tiles of gpu/basics.h on the 16x16x16 MFMA. A row's four slices lie 16 lanes apart.
#pragma once

#include "kernels_hip/primitives.h"

namespace fusedops::gpu {

constexpr int kFragmentRows = 1;
constexpr int kSliceStride = 16;  // From a lane to the one with the next slice of its row.

using Fragment = BasicFragment<kFragmentRows>;
using Tile = BasicTile<kFragmentRows>;

FUSEDOPS_DEVICE int fragment_row(int) { return thread_index() % 16; }
FUSEDOPS_DEVICE int fragment_slice() { return thread_index() % kLanes / 16; }
FUSEDOPS_DEVICE int tile_column(int j) { return 4 * fragment_slice() + j; }

template <int Rows>
FUSEDOPS_DEVICE bool holds_row(int i) {
  return Rows == kTileSize || fragment_row(i) < Rows;
}

template <int Columns>
FUSEDOPS_DEVICE bool holds_column(int j) {
  return Columns == kTileSize || tile_column(j) < Columns;
}

// A lane keeps its row of the instruction's second operand, so that one is `own`.
template <typename T, int Columns = kTileSize>
FUSEDOPS_DEVICE void multiply_add(Tile& tile, const Fragment& own, const Fragment& spread) {
#if !defined(__HIP_DEVICE_COMPILE__) || defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
  using Operand = Vector<std::conditional_t<kIsBFloat16<T>, short, _Float16>, 4>;
  auto sums = bit_cast<Vector<float, 4>>(tile);
  FUSEDOPS_UNROLL
  for (int k = 0; k < 4; k += 2) {
    const auto a = bit_cast<Operand>(HalfWord{{spread.rows[0].at[k], spread.rows[0].at[k + 1]}});
    const auto b = bit_cast<Operand>(HalfWord{{own.rows[0].at[k], own.rows[0].at[k + 1]}});
    if constexpr (kIsBFloat16<T>) {
      sums = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, sums, 0, 0, 0);
    } else {
      sums = __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, sums, 0, 0, 0);
    }
  }
  tile = bit_cast<Tile>(sums);
#else
  // Other targets in PYTORCH_ROCM_ARCH must still compile, and Python never loads the library there.
  __builtin_trap();
#endif
}

}  // namespace fusedops::gpu
