// Prints how many places of the emulator's mma.sync fragments agree with CuTe's, and how many there are.
#include <cstdio>
#include <cute/atom/mma_traits_sm80.hpp>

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

int main() {
  compare_operands<cute::SM80_16x8x16_F32BF16BF16F32_TN>();
  compare_operands<cute::SM80_16x8x16_F32F16F16F32_TN>();
  std::printf("%d of %d\n", agreeing, total);
}
