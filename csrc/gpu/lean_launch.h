// Lean kernels serve the common inputs, and above all a decode step. Its kernels are so small that the length of a
// warp's own path sets their time, so their dtypes are template arguments, their indices are 32-bit, and their grids
// have a dimension for each coordinate. A lean kernel is a struct as in gpu/launch.h, but with:
//
//   kBlocksPerSm       how many blocks must fit on an SM, which limits its registers
//   run(Grid block)    what each thread does
//
// Each lean kernel's header has a function that launches its kernel and returns true, or returns false if the inputs
// are for the general kernel. It looks only at shapes, dtypes and addresses, so a graph stays valid.
//
// From sm_90 on, a lean kernel may start while the kernels before it still run (programmatic dependent launch). It
// calls let_next_kernel_start() first, and wait_for_previous_kernel() before it writes anything or reads what they may
// write. That leaves frozen weights, and a decode step's indices and old keys, for it to load early.
#pragma once

#include "gpu/lanes.h"
#include "gpu/octet.h"

namespace fusedops::gpu {

constexpr int64_t kMaxGridHeight = 65535;  // CUDA's limit on y and z.

template <typename Kernel>
void launch_lean(const Queue& queue, const Kernel& kernel, int64_t x, int64_t y = 1, int64_t z = 1,
                 int threads = Kernel::kThreads) {
  static_assert(kSharedBytes<Kernel> <= 48 << 10, "CUDA gives no more without being asked");
  const Grid grid = {static_cast<uint32_t>(x), static_cast<uint32_t>(y), static_cast<uint32_t>(z)};
  launch_lean_grid(queue, kernel, grid, threads, kSharedBytes<Kernel>);
}

}  // namespace fusedops::gpu
