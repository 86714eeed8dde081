// Stands in for CUDA's runtime. Types and number formats are NVIDIA's own, compiled for the host.
#pragma once

#include <cuda_runtime_api.h>

#include <cmath>

#include "device.h"

#define threadIdx (uint3{emulator::thread(), 0, 0})
#define blockIdx (uint3{emulator::block(), 0, 0})
#undef __forceinline__
#define __forceinline__ inline

inline uint32_t __shfl_sync(uint32_t, uint32_t value, int lane) { return emulator::shuffle(value, lane); }
inline void atomicAdd(unsigned long long* total, unsigned long long count) { *total += count; }
inline void __syncthreads() { emulator::barrier(); }
inline void __syncwarp() {}
inline uint4 __ldcs(const uint4* source) { return *source; }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= emulator::byte_of(low, high, selector >> 4 * i & 7) << 8 * i;
  return result;
}

#define cudaGetErrorString(status) emulator::error()
#define cudaDeviceGetAttribute(count, attribute, device) (*(count) = emulator::multiprocessors(), cudaSuccess)

template <typename Kernel>
cudaError_t cudaLaunchKernel(void (*entry)(Kernel, int64_t), dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  static_assert(sizeof(Kernel) <= 4096, "the limit on a kernel's arguments");
  const auto run = [&] { entry(*static_cast<Kernel*>(arguments[0]), *static_cast<int64_t*>(arguments[1])); };
  return emulator::run({32, grid.x, INT32_MAX, block.x, shared_bytes, 48 << 10, stream}, run) ? cudaSuccess
                                                                                              : cudaErrorLaunchFailure;
}
