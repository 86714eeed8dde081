// Picks the instruction set at run time.
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "cpu/processor.h"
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

std::atomic<const InstructionSet*> selected_set = nullptr;

std::vector<const InstructionSet*> runnable_sets_best_first() {
  [[maybe_unused]] const Processor processor = detect_processor();
  std::vector<const InstructionSet*> runnable;
  const auto add = [&](bool runs, const InstructionSet& set) {
    if (runs) runnable.push_back(&set);
  };
  using enum Extension;
#if defined(__x86_64__)
  static const InstructionSet amx = {"amx", avx512::kKernels, kAmx},
                              avx512_bf16 = {"avx512_bf16", avx512::kKernels, kAvx512Bf16},
                              avx512_vnni = {"avx512_vnni", avx512::kKernels, kAvx512Vnni},
                              plain_avx512 = {"avx512", avx512::kKernels},
                              avx_vnni = {"avx_vnni", avx2::kKernels, kAvxVnni}, plain_avx2 = {"avx2", avx2::kKernels};
  add(processor.amx, amx);
  // On Intel's cores the bf16 dot product does no more in a cycle than the FMA, so there it is not the first choice.
  add(processor.avx512_bf16 && processor.is_amd, avx512_bf16);
  add(processor.avx512_vnni, avx512_vnni);
  add(processor.avx512_bf16 && !processor.is_amd, avx512_bf16);
  add(processor.avx512, plain_avx512);
  add(processor.avx_vnni, avx_vnni);
  add(processor.avx2, plain_avx2);
#elif defined(__aarch64__)
  static const InstructionSet neon_i8mm_bf16 = {"neon_i8mm_bf16", portable::kKernels, kNeonI8mmBf16},
                              neon_dot = {"neon_dot", portable::kKernels, kNeonDot};
  add(processor.neon_dot && processor.neon_i8mm && processor.neon_bf16, neon_i8mm_bf16);
  add(processor.neon_dot, neon_dot);
#endif
  static const InstructionSet plain = {"portable", portable::kKernels};
  add(true, plain);
  return runnable;
}

bool is_permitted(const InstructionSet& set) { return set.extension != Extension::kAmx || request_amx(); }

}  // namespace

std::string instruction_set_names() {
  std::string names;
  for (const InstructionSet* set : runnable_sets_best_first()) {
    if (is_permitted(*set)) names += (names.empty() ? "" : " or ") + std::string(set->name);
  }
  return names;
}

const InstructionSet& select_instruction_set() {
  const char* variable = std::getenv("FUSEDOPS_CPU_ISA");
  const std::string requested = variable ? variable : "";
  for (const InstructionSet* set : runnable_sets_best_first()) {
    if ((requested.empty() || requested == set->name) && is_permitted(*set)) return *(selected_set = set);
  }
  throw std::invalid_argument("FUSEDOPS_CPU_ISA must be " + instruction_set_names() +
                              " with this build and processor, got '" + requested + "'");
}

const InstructionSet& instruction_set() {
  const InstructionSet* selected = selected_set;
  return selected ? *selected : select_instruction_set();
}

}  // namespace fusedops::cpu
