// Between the bindings, which see torch, and the GPU kernels, which see the vendor's headers.
#pragma once

#include <functional>

#include "params.h"

namespace fusedops::gpu {

// Where an op's kernels run. Its device is the current one.
struct Queue {
  int device;
  void* stream;
  // Uninitialised memory, aligned for any load, for the kernels that this op puts on the stream.
  std::function<std::byte*(int64_t bytes)> workspace;
};

using Kernels = KernelTable<const Queue&>;

const Kernels& kernels();

}  // namespace fusedops::gpu
