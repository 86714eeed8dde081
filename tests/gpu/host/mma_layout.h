// Where each lane's values lie in the operands of mma.sync.m16n8k16. cute_layouts.cpp holds this to CuTe's.
#pragma once

namespace emulator {

struct Place {
  int row, column;
};

// A is M x K, B is N x K and C is M x N.
constexpr Place place_in_a(int lane, int i) { return {lane / 4 + i / 2 % 2 * 8, lane % 4 * 2 + i % 2 + i / 4 * 8}; }
constexpr Place place_in_b(int lane, int i) { return {lane / 4, lane % 4 * 2 + i % 2 + i / 2 * 8}; }
constexpr Place place_in_c(int lane, int i) { return {lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2}; }

// For wgmma, a warp's 16 rows of A lie as above, and its sums as one C after another along N.
constexpr Place place_in_wgmma_sums(int lane, int i) {
  return {place_in_c(lane, i % 4).row, i / 4 * 8 + place_in_c(lane, i % 4).column};
}

}  // namespace emulator
