// Stands in for CUDA's runtime. Types and number formats are NVIDIA's own, compiled for the host.
#pragma once

#include <cuda_runtime_api.h>

#include <cmath>
#include <utility>

#include "device.h"

#define threadIdx (uint3{emulator::thread(), 0, 0})
#define blockIdx (emulator::block())
#undef __forceinline__
#define __forceinline__ inline

inline uint32_t __shfl_sync(uint32_t, uint32_t value, int lane) { return emulator::shuffle(value, lane); }
inline void atomicAdd(unsigned long long* total, unsigned long long count) { *total += count; }
inline int atomicAdd(int* total, int count) { return std::exchange(*total, *total + count); }
inline void __threadfence() {}
inline float __ldcg(const float* source) { return *source; }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
#define __expf expf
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

#define cudaFuncGetAttributes(attributes, entry) ((attributes)->ptxVersion = emulator::ptx_version(), cudaSuccess)

template <typename Kernel>
size_t allowed_shared_bytes = 48 << 10;

template <typename Kernel>
cudaError_t cudaFuncSetAttribute(void (*)(Kernel), cudaFuncAttribute attribute, int bytes) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize || bytes > 227 << 10) return cudaErrorInvalidValue;
  allowed_shared_bytes<Kernel> = bytes;
  return cudaSuccess;
}

template <typename Kernel>
cudaError_t emulate_launch(const cudaLaunchConfig_t& config, const std::function<void()>& kernel) {
  static_assert(sizeof(Kernel) <= 4096, "the limit on a kernel's arguments");
  const dim3 grid = config.gridDim;
  const bool overlaps = config.numAttrs == 1 &&
                        config.attrs->id == cudaLaunchAttributeProgrammaticStreamSerialization &&
                        config.attrs->val.programmaticStreamSerializationAllowed;
  const emulator::Launch launch = {typeid(Kernel),
                                   32,
                                   {grid.x, grid.y, grid.z},
                                   INT32_MAX,
                                   config.blockDim.x,
                                   config.dynamicSmemBytes,
                                   allowed_shared_bytes<Kernel>,
                                   config.stream,
                                   overlaps};
  return emulator::run(launch, kernel) ? cudaSuccess : cudaErrorLaunchFailure;
}

template <typename Kernel>
cudaError_t cudaLaunchKernel(void (*entry)(Kernel, int64_t), dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  const auto run = [&] { entry(*static_cast<Kernel*>(arguments[0]), *static_cast<int64_t*>(arguments[1])); };
  return emulate_launch<Kernel>({grid, block, shared_bytes, stream}, run);
}

template <typename Kernel>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*entry)(Kernel), const Kernel& kernel) {
  return emulate_launch<Kernel>(*config, [&] { entry(kernel); });
}
