// Records CPU kernel launches for replay, as a CUDA graph does a device's. A decode step is some 250 short
// ops, each run with caches that the weights have just flushed, so Python and dispatch would take a fifth of
// it.
#pragma once

#include <functional>

#include "bindings/tensors.h"

namespace fusedops {

struct Recording {
  std::vector<std::function<void()>> launches;
  std::vector<Tensor> tensors;  // Keeps the memory that the launches point into.
  bool complete = true;         // False once an op has done work that is not a launch.
};

// The recording that this thread is making, if any.
Recording* current_recording();

}  // namespace fusedops
