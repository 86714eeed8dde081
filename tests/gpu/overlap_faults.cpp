// Three small kernels in a row. The last overlaps the others, correctly or with the fault that the argument names.
#include "kernels_cuda/launch.h"
#include "kernels_cuda/tiles.h"

#include <cstdio>
#include <string_view>
#include <vector>

#include "gpu/lean_launch.h"

using namespace fusedops::gpu;

// Adds `early`, which it loads before its wait, to `late`.
struct Add {
  static constexpr int kThreads = 64, kBlocksPerSm = 1;

  std::string_view fault;
  const float *early, *late;
  float* out;

  void run(auto) const {
    const int i = thread_index();
    let_next_kernel_start();
    const float addend = early[i];
    if (fault == "early write") out[i] = 0;
    if (fault == "no wait") return;
    if (fault != "one thread writes without waiting" || i != 37) wait_for_previous_kernel();
    out[i] = addend + (i == 37 ? 0 : late[i]);
  }
};

int main(int, char** arguments) {
  const std::string_view fault = arguments[1];
  std::vector<float> memory(4 * Add::kThreads, 1);
  float *const frozen = memory.data(), *const first = frozen + Add::kThreads, *const second = first + Add::kThreads;
  float* const third = second + Add::kThreads;
  const float* const early = fault == "early read"                     ? second
                             : fault == "early read from further back" ? first
                             : fault == "early read of one element"    ? frozen + 1
                                                                       : frozen;
  const Queue queue = {};
  try {
    launch(queue, Add{"", frozen, frozen, first}, 1);
    launch_lean(queue, Add{"", frozen, first, second}, 1);
    launch_lean(queue, Add{fault, early, second, third}, 1);
  } catch (const std::runtime_error& error) {
    return std::puts(error.what());
  }
  std::puts(third[0] == 4 ? "right" : "wrong");
}
