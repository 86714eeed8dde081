// One small kernel, run correctly or with the fault that the argument names. It prints what came of it.
#ifdef FOR_HIP
#include "kernels_hip/launch.h"
#include "kernels_hip/tiles.h"
#else
#include "kernels_cuda/launch.h"
#include "kernels_cuda/tiles.h"
#endif

#include <cstdio>
#include <string_view>
#include <vector>

#include "gpu/lanes.h"

using namespace fusedops::gpu;

// Reverses words through shared memory.
struct Reverse {
  static constexpr int kThreads = 128;

  struct Shared {
    Word words[kThreads];
  };

  std::string_view fault;
  const Word* in;
  Word* out;

  void run(int64_t) const {
    const int thread = thread_index();
    Word* const shared = shared_memory<Shared>().words;
    StagedWord copy;
    copy.start(shared + thread, reinterpret_cast<const std::byte*>(in + thread) + 4 * (fault == "misaligned load"));
    if (fault != "missing wait") copy.finish(shared + thread);
    if (fault != "missing barrier") sync_block();
    if (fault == "divergent shuffle" && thread % 2) shuffle(thread, 0);
    if (fault == "shared overrun") shared[kThreads + thread] = {};
    out[thread + (fault == "global overrun")] = shared[kThreads - 1 - thread];
  }
};

int main(int, char** arguments) {
  const std::string_view fault = arguments[1];
  std::vector<Word> in(Reverse::kThreads + 1), out(Reverse::kThreads);
  for (uint32_t i = 0; i < in.size(); ++i) in[i] = {{i}};
  const Queue queue = {0, fault == "wrong stream" ? &in : nullptr};
  try {
    launch_grid(queue, Reverse{fault, in.data(), out.data()}, 0, fault == "huge grid" ? 1u << 31 : 1,
                fault == "huge block" ? 2048 : Reverse::kThreads,
                sizeof(Reverse::Shared) << (fault == "huge shared memory" ? 6 : 0));
  } catch (const std::runtime_error& error) {
    return std::puts(error.what());
  }
  int poisoned = 0, wrong = 0;
  for (uint32_t i = 0; i < out.size(); ++i) {
    poisoned += out[i].at[0] == ~0u;
    wrong += out[i].at[0] != out.size() - 1 - i;
  }
  std::puts(poisoned ? "read poison" : wrong ? "wrong" : "right");
}
