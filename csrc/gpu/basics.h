// The types that both vendors' primitives are written in. Include the vendor's runtime header first.
#pragma once

#include <climits>
#include <type_traits>

#include "gpu/runtime.h"

#define FUSEDOPS_DEVICE __device__ __forceinline__
#define FUSEDOPS_UNROLL _Pragma("unroll")
#define FUSEDOPS_NO_UNROLL _Pragma("unroll 1")

namespace fusedops::gpu {

// The two 16-bit formats that matrix instructions take. Two values share a uint32_t, with the first in its low half.
struct BFloat16 {};
struct Float16 {};

template <typename T>
constexpr bool kIsBFloat16 = std::is_same_v<T, BFloat16>;

// What a lane loads in one instruction.
struct alignas(16) Word {
  uint32_t at[4];
};

struct alignas(8) HalfWord {
  uint32_t at[2];
};

// The size of a lean kernel's grid, or a block's place in it.
struct Grid {
  uint32_t x, y = 1, z = 1;
};

constexpr float kInfinity = __builtin_huge_valf();

template <typename To, typename From>
FUSEDOPS_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

// The right shift that turns an input's index into its scale group's, for groups of 32, 64 or 128. A size of 0 stands
// for the whole row.
constexpr int shift_for(int64_t group) { return group == 32 ? 5 : group == 64 ? 6 : group == 128 ? 7 : 63; }

// Matrix instructions, as the shared kernels see them. Each vendor's tiles.h spreads a 16 x 32 operand and a
// 16 x 16 result over a warp, so that a lane has `Rows` of their rows:
//
//   Fragment  rows[i]   inputs 8 * fragment_slice() and the next seven, of row fragment_row(i)
//   Tile      at[i][j]  row fragment_row(i), column tile_column(j)
//
// multiply_add<T>(tile, own, spread) adds own * spread^T. A lane's rows of the result are thus its rows of `own`.
//
// A kernel may use only the first 8 rows or columns of a tile. holds_row<8>(i) and holds_column<8>(j) then say whether
// a lane's row or column is among them, and multiply_add<T, 8> may leave the other columns out.
template <int Rows>
struct BasicFragment {
  Word rows[Rows];
};

template <int Rows>
struct BasicTile {
  float at[Rows][4];
};

constexpr int kTileSize = 16;
constexpr int kFragmentDepth = 32;

}  // namespace fusedops::gpu
