// Stands in for HIP's runtime and for the compiler's AMDGPU builtins.
#pragma once

#include <bit>

#include "device.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __builtin_nontemporal_load(...) (*(__VA_ARGS__))

inline void __builtin_amdgcn_s_barrier() { emulator::barrier(); }
inline void __builtin_amdgcn_fence(int, const char*) {}
inline void __builtin_amdgcn_sched_barrier(int) {}
inline uint32_t __builtin_amdgcn_workitem_id_x() { return emulator::thread(); }
inline uint32_t __builtin_amdgcn_workgroup_id_x() { return emulator::block().x; }
inline uint32_t __builtin_amdgcn_workgroup_id_y() { return emulator::block().y; }
inline uint32_t __builtin_amdgcn_workgroup_id_z() { return emulator::block().z; }
inline float __builtin_amdgcn_exp2f(float x) { return __builtin_exp2f(x); }
inline float __builtin_amdgcn_rcpf(float x) { return 1 / x; }
inline uint32_t __builtin_amdgcn_ds_bpermute(int address, uint32_t value) {
  return emulator::shuffle(value, address / 4);
}

inline uint32_t __builtin_amdgcn_perm(uint32_t high, uint32_t low, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= emulator::byte_of(low, high, selector >> 8 * i & 7) << 8 * i;
  return result;
}

namespace emulator {

using Floats [[gnu::vector_size(16)]] = float;

// The 16x16x16 MFMA. Lane l has A[l % 16][k], B[k][l % 16] and C[k][l % 16], for the four k from 4 * (l / 16).
template <bool IsBFloat16>
struct Mfma {
  uint64_t a, b;
  Floats c;

  static void combine(Mfma* const* all, int lanes) {
    float a[16][16], b[16][16];
    for (int e = 0; e < 4 * lanes; ++e) {
      const int lane = e / 4, k = lane / 16 * 4 + e % 4;
      a[lane % 16][k] = widen_16_bits(all[lane]->a >> e % 4 * 16, IsBFloat16);
      b[lane % 16][k] = widen_16_bits(all[lane]->b >> e % 4 * 16, IsBFloat16);
    }
    for (int e = 0; e < 4 * lanes; ++e) {
      const int lane = e / 4;
      float sum = 0;
      for (int k = 0; k < 16; ++k) sum += a[lane / 16 * 4 + e % 4][k] * b[lane % 16][k];
      all[lane]->c[e % 4] += sum;
    }
  }

  template <typename Operand>
  static Floats run(Operand a, Operand b, Floats c, int, int, int) {
    Mfma record = {std::bit_cast<uint64_t>(a), std::bit_cast<uint64_t>(b), c};
    meet(record);
    return record.c;
  }
};

inline bool launched = true;

}  // namespace emulator

#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k emulator::Mfma<true>::run
#define __builtin_amdgcn_mfma_f32_16x16x16f16 emulator::Mfma<false>::run

enum hipError_t { hipSuccess, hipErrorLaunchFailure };
using hipStream_t = void*;

using dim3 = emulator::Dim;

#define hipGetErrorString(status) emulator::error()
#define hipDeviceGetAttribute(count, attribute, device) (*(count) = emulator::multiprocessors(), hipSuccess)

inline hipError_t hipGetLastError() { return emulator::launched ? hipSuccess : hipErrorLaunchFailure; }

template <typename Kernel, typename... Others>
void hipLaunchKernelGGL(void (*entry)(Kernel, Others...), dim3 grid, dim3 block, size_t shared_bytes,
                        hipStream_t stream, const Kernel& kernel, Others... others) {
  static_assert(sizeof(Kernel) <= 4096, "the limit on a kernel's arguments");
  const emulator::Launch launch = {typeid(Kernel), 64,           grid,     UINT32_MAX / block.x,
                                   block.x,        shared_bytes, 64 << 10, stream};
  emulator::launched = emulator::run(launch, [&] { entry(kernel, others...); });
}
