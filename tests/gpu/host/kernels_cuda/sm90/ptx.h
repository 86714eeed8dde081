// Stands in for the real kernels_cuda/sm90/ptx.h, by coming first on the include path. hopper.h has the semantics.
#pragma once

#include "gpu/basics.h"

extern fusedops::gpu::Word fusedops_shared_words[];

namespace fusedops::gpu::ptx {

using emulator::arrive_expecting, emulator::await, emulator::barrier_init, emulator::bulk_copy;
using emulator::wgmma_commit_and_wait, emulator::wgmma_fence;

inline uint32_t shared_address(const void* pointer) {
  return static_cast<const std::byte*>(pointer) - reinterpret_cast<const std::byte*>(fusedops_shared_words);
}

inline void arrive(uint32_t barrier) { arrive_expecting(barrier, 0); }
inline void fence_bulk_copies() {}

inline Word load_matrices(uint32_t row) {
  Word word;
  emulator::load_matrices(row, word.at);
  return word;
}

struct Transpose {
  uint32_t pair, result;

  EMULATOR_UNTRACED static void combine(Transpose* const* all, int lanes) {
    for (int lane = 0; lane < lanes; ++lane) {
      const int g = lane / 4, t = lane % 4;
      const uint32_t first = all[4 * (2 * t) + g / 2]->pair, second = all[4 * (2 * t + 1) + g / 2]->pair;
      all[lane]->result = (first >> g % 2 * 16 & 0xffff) | second >> g % 2 * 16 << 16;
    }
  }
};

inline uint32_t transpose_pairs(uint32_t pair) {
  Transpose record = {pair};
  emulator::meet(record);
  return record.result;
}

inline uint32_t mask_into(uint32_t bits, uint32_t mask, uint32_t rest) { return (bits & mask) | rest; }

template <int Registers>
void release_registers() {}

template <int Registers>
void claim_registers() {}

inline void pin(auto&) {}

template <typename T, int N>
void wgmma(float (&d)[N / 2], const uint32_t (&a)[4], uint64_t b) {
  emulator::start_wgmma({d, a, b, N, kIsBFloat16<T>});
}

}  // namespace fusedops::gpu::ptx
