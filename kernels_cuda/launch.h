// Puts a kernel on a CUDA stream.
#pragma once

#include <stdexcept>
#include <string>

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

}  // namespace fusedops::gpu
