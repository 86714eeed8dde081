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

}  // namespace emulator
