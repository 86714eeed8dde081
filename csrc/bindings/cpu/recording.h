// Records CPU kernel launches for replay, as a CUDA graph does a device's. A decode step is some 250 short
// ops, each run with caches that the weights have just flushed, so Python and dispatch would take a fifth of
// it.
#pragma once

#include <functional>
#include <map>
#include <memory>

#include "bindings/tensors.h"

namespace fusedops {

// Memory for the ops' results. Recordings that share it each start from its beginning, so together they take no more
// than the largest of them. The system commits a block's pages only as they are written.
struct ActivationBlock {
  std::unique_ptr<std::byte[]> bytes;
  int64_t size;
};

class Recording {
 public:
  explicit Recording(const Recording* shares_with);

  std::byte* allocate(int64_t bytes);
  // Keeps the memory that the launches point into.
  void keep(const Tensor& tensor);
  // Returns false, and does nothing, if a tensor no longer lies where it was recorded.
  bool replay() const;

  std::vector<std::function<void()>> launches;
  bool complete = true;  // False once an op has done work that is not a launch.

 private:
  std::shared_ptr<std::vector<ActivationBlock>> blocks_;
  size_t block_ = 0;
  int64_t used_ = 0;                       // Of that block.
  std::map<const void*, Tensor> tensors_;  // By the address that was recorded.
};

// The recording that this thread is making, if any.
Recording* current_recording();

}  // namespace fusedops
