// Prints how many places of the emulator's mma.sync and wgmma fragments agree with CuTe's, and how many there are.
#include <cstdio>
#include <cute/atom/mma_traits_sm80.hpp>
#include <cute/atom/mma_traits_sm90_gmma.hpp>

#include "mma_layout.h"

int agreeing, total;

// CuTe maps a lane and a value to a column-major index.
template <typename Layout>
void compare(Layout layout, int rows, emulator::Place (*place)(int, int)) {
  for (int lane = 0; lane < cute::size<0>(layout); ++lane) {
    for (int i = 0; i < cute::size<1>(layout); ++i, ++total) {
      agreeing += layout(lane, i) == place(lane, i).row + rows * place(lane, i).column;
    }
  }
}

template <typename Instruction>
void compare_operands() {
  using Traits = cute::MMA_Traits<Instruction>;
  compare(typename Traits::ALayout{}, 16, emulator::place_in_a);
  compare(typename Traits::BLayout{}, 8, emulator::place_in_b);
  compare(typename Traits::CLayout{}, 16, emulator::place_in_c);
}

// A warpgroup's four warps have 16 rows each.
template <emulator::Place (*InWarp)(int, int)>
emulator::Place in_warpgroup(int thread, int i) {
  return {thread / 32 * 16 + InWarp(thread % 32, i).row, InWarp(thread % 32, i).column};
}

int main() {
  compare(cute::GMMA::ALayout_64x16{}, 64, in_warpgroup<emulator::place_in_a>);
  compare(cute::GMMA::CLayout_64x256{}, 64, in_warpgroup<emulator::place_in_wgmma_sums>);
  compare_operands<cute::SM80_16x8x16_F32BF16BF16F32_TN>();
  compare_operands<cute::SM80_16x8x16_F32F16F16F32_TN>();
  std::printf("%d of %d\n", agreeing, total);
}
