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

// Reads `bytes` of the 16, and fills the rest with zeros.
FUSEDOPS_DEVICE void cp_async(Word* shared, const void* global, uint32_t bytes) {
  const auto target = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  FUSEDOPS_PTX("cp.async.cg.shared.global [%0], [%1], 16, %2;" : : "r"(target), "l"(__cvta_generic_to_global(global)),
               "r"(bytes) : "memory");
}

FUSEDOPS_DEVICE void cp_async_wait_all() { FUSEDOPS_PTX("cp.async.wait_all;" : : : "memory"); }

FUSEDOPS_DEVICE Word ld_no_allocate(const Word* global) {
  Word word = {};
  FUSEDOPS_PTX("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(word.at[0]), "=r"(word.at[1]),
               "=r"(word.at[2]), "=r"(word.at[3]) : "l"(global));
  return word;
}

FUSEDOPS_DEVICE void prefetch_l2(const void* global) { FUSEDOPS_PTX("prefetch.global.L2 [%0];" : : "l"(global)); }

// Before sm_90 these two compile to nothing, and launch.h then asks for no overlap.
FUSEDOPS_DEVICE void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

FUSEDOPS_DEVICE void wait_for_prerequisites() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" : : : "memory");
#endif
}

}  // namespace fusedops::gpu::ptx
