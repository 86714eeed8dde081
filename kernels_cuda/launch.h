// Puts a kernel on a CUDA stream.
#pragma once

#include <cstdlib>
#include <stdexcept>
#include <string>
#include <string_view>

#include "kernels_cuda/primitives.h"

namespace fusedops::gpu {

inline void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("fusedops: CUDA error: ") + cudaGetErrorString(status));
  }
}

inline int multiprocessors(const Queue& queue) {
  int count;
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, queue.device));
  return count;
}

// Without the 1, the compiler spills a little to fit more blocks.
template <typename Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 1)
    enter(const __grid_constant__ Kernel kernel, int64_t first_block) {
  kernel.run(first_block + blockIdx.x);
}

template <typename Kernel>
void launch_grid(const Queue& queue, Kernel kernel, int64_t first_block, uint32_t blocks, uint32_t threads,
                 size_t shared_bytes) {
  void* arguments[] = {&kernel, &first_block};
  check(cudaLaunchKernel(enter<Kernel>, dim3(blocks), dim3(threads), arguments, shared_bytes,
                         static_cast<cudaStream_t>(queue.stream)));
}

template <typename Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kBlocksPerSm)
    enter_lean(const __grid_constant__ Kernel kernel) {
  kernel.run(Grid{blockIdx.x, blockIdx.y, blockIdx.z});
}

// Whether a kernel may start before the one ahead of it has ended. It is the code that must be for sm_90 or later, and
// not only the device: an H100 also runs PTX that was made for sm_80, and that has no wait in it.
template <typename Kernel>
bool may_overlap() {
  const char* const setting = std::getenv("FUSEDOPS_PDL");
  if (setting && std::string_view(setting) == "0") return false;
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, enter_lean<Kernel>));
  return attributes.ptxVersion >= 90;
}

template <typename Kernel>
void launch_lean_grid(const Queue& queue, const Kernel& kernel, Grid grid, uint32_t threads, size_t shared_bytes) {
  cudaLaunchAttribute overlap = {cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {.gridDim = dim3(grid.x, grid.y, grid.z),
                                     .blockDim = dim3(threads),
                                     .dynamicSmemBytes = shared_bytes,
                                     .stream = static_cast<cudaStream_t>(queue.stream),
                                     .attrs = &overlap,
                                     .numAttrs = may_overlap<Kernel>() ? 1u : 0u};
  check(cudaLaunchKernelEx(&config, enter_lean<Kernel>, kernel));
}

}  // namespace fusedops::gpu
