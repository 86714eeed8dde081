// The instructions that CUDA C++ has no function for. The tests' emulator stands in for this file alone.
#pragma once

#include "gpu/basics.h"

// They need sm_80. Older targets in TORCH_CUDA_ARCH_LIST must still compile, and Python never loads the library there.
#if __CUDA_ARCH__ >= 800
#define FUSEDOPS_PTX(...) asm volatile(__VA_ARGS__)
#else
#define FUSEDOPS_PTX(...) __trap()
#endif

namespace fusedops::gpu::ptx {

#define FUSEDOPS_MMA(type)                                                                   \
  FUSEDOPS_PTX("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                        \
               ".f32 "                                                                       \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : "+f"(c0), \
               "+f"(c1), "+f"(c2), "+f"(c3) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

template <typename T>
FUSEDOPS_DEVICE void mma_m16n8k16(float& c0, float& c1, float& c2, float& c3, const uint32_t (&a)[4],
                                  const uint32_t (&b)[2]) {
  if constexpr (kIsBFloat16<T>) {
    FUSEDOPS_MMA("bf16");
  } else {
    FUSEDOPS_MMA("f16");
  }
}

FUSEDOPS_DEVICE void cp_async(Word* shared, const void* global) {
  const auto target = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  FUSEDOPS_PTX("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"(target),
               "l"(__cvta_generic_to_global(global)) : "memory");
}

FUSEDOPS_DEVICE void cp_async_wait_all() { FUSEDOPS_PTX("cp.async.wait_all;" : : : "memory"); }

}  // namespace fusedops::gpu::ptx
