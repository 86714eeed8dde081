// Picks the instruction set at run time.
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "cpu/runtime.h"

namespace fusedops::cpu {

namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

namespace {

std::atomic<const Kernels*> selected_kernels = nullptr;

std::vector<const Kernels*> runnable_kernels_best_first() {
  std::vector<const Kernels*> runnable;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    runnable.push_back(&avx512::kKernels);
  }
  // Every processor with these two has F16C as well.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) runnable.push_back(&avx2::kKernels);
#endif
  runnable.push_back(&portable::kKernels);
  return runnable;
}

}  // namespace

const Kernels& select_kernels() {
  const char* variable = std::getenv("FUSEDOPS_CPU_ISA");
  const std::string requested = variable ? variable : "";
  std::string choices;
  for (const Kernels* candidate : runnable_kernels_best_first()) {
    if (requested.empty() || requested == candidate->isa) {
      selected_kernels = candidate;
      return *candidate;
    }
    choices += (choices.empty() ? "" : " or ") + std::string(candidate->isa);
  }
  throw std::invalid_argument("FUSEDOPS_CPU_ISA must be " + choices + " with this build and processor, got '" +
                              requested + "'");
}

const Kernels& kernels() {
  const Kernels* selected = selected_kernels;
  return selected ? *selected : select_kernels();
}

}  // namespace fusedops::cpu
