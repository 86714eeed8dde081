// Puts a kernel on a HIP stream.
#pragma once

#include <stdexcept>
#include <string>

#include "kernels_hip/primitives.h"

namespace fusedops::gpu {

inline void check(hipError_t status) {
  if (status != hipSuccess) throw std::runtime_error(std::string("fusedops: HIP error: ") + hipGetErrorString(status));
}

inline int multiprocessors(const Queue& queue) {
  int count;
  check(hipDeviceGetAttribute(&count, hipDeviceAttributeMultiprocessorCount, queue.device));
  return count;
}

// HIP's __launch_bounds__ is this attribute.
template <typename Kernel>
__global__ __attribute__((amdgpu_flat_work_group_size(1, Kernel::kThreads))) void enter(const Kernel kernel,
                                                                                        int64_t first_block) {
  kernel.run(first_block + __builtin_amdgcn_workgroup_id_x());
}

template <typename Kernel>
void launch_grid(const Queue& queue, Kernel kernel, int64_t first_block, uint32_t blocks, uint32_t threads,
                 size_t shared_bytes) {
  hipLaunchKernelGGL(enter<Kernel>, dim3{blocks}, dim3{threads}, shared_bytes, static_cast<hipStream_t>(queue.stream),
                     kernel, first_block);
  check(hipGetLastError());
}

template <typename Kernel>
__global__ __attribute__((amdgpu_flat_work_group_size(1, Kernel::kThreads))) void enter_lean(const Kernel kernel) {
  kernel.run(
      Grid{__builtin_amdgcn_workgroup_id_x(), __builtin_amdgcn_workgroup_id_y(), __builtin_amdgcn_workgroup_id_z()});
}

template <typename Kernel>
void launch_lean_grid(const Queue& queue, const Kernel& kernel, Grid grid, uint32_t threads, size_t shared_bytes) {
  const dim3 blocks = {grid.x, grid.y, grid.z};
  hipLaunchKernelGGL(enter_lean<Kernel>, blocks, dim3{threads}, shared_bytes, static_cast<hipStream_t>(queue.stream),
                     kernel);
  check(hipGetLastError());
}

}  // namespace fusedops::gpu
