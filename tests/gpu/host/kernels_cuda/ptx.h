// Stands in for the real kernels_cuda/ptx.h, by coming first on the include path.
#pragma once

#include "gpu/basics.h"
#include "mma_layout.h"

namespace fusedops::gpu::ptx {

template <typename T>
struct Mma {
  const uint32_t *a, *b;
  float* c[4];

  EMULATOR_UNTRACED static void combine(Mma* const* all, int lanes) {
    float a[16][16], b[8][16];
    const auto value = [](const uint32_t* pairs, int i) EMULATOR_UNTRACED {
      return emulator::widen_16_bits(pairs[i / 2] >> i % 2 * 16, kIsBFloat16<T>);
    };
    for (int lane = 0; lane < lanes; ++lane) {
      for (int i = 0; i < 8; ++i) {
        const auto [m, k] = emulator::place_in_a(lane, i);
        a[m][k] = value(all[lane]->a, i);
      }
      for (int i = 0; i < 4; ++i) {
        const auto [n, k] = emulator::place_in_b(lane, i);
        b[n][k] = value(all[lane]->b, i);
      }
    }
    for (int lane = 0; lane < lanes; ++lane) {
      for (int i = 0; i < 4; ++i) {
        const auto [m, n] = emulator::place_in_c(lane, i);
        float sum = 0;
        for (int k = 0; k < 16; ++k) sum += a[m][k] * b[n][k];
        *all[lane]->c[i] += sum;
      }
    }
  }
};

template <typename T>
void mma_m16n8k16(float& c0, float& c1, float& c2, float& c3, const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  Mma<T> record = {a, b, {&c0, &c1, &c2, &c3}};
  emulator::meet(record);
}

inline void cp_async(Word* shared, const void* global, uint32_t bytes) { emulator::start_copy(shared, global, bytes); }
inline void cp_async_wait_all() { emulator::wait_for_copies(); }
inline Word ld_no_allocate(const Word* global) { return *global; }
inline void prefetch_l2(const void*) {}
inline void launch_dependents() {}
inline void wait_for_prerequisites() { emulator::wait_for_previous_kernel(); }

}  // namespace fusedops::gpu::ptx
