// Shows Python what only the CPU has: the choice of instruction set and the probes.
#include "cpu/runtime.h"

#include "bindings/checker.h"

namespace fusedops {

namespace {

std::string select_cpu_isa() { return cpu::select_instruction_set().name; }

int64_t read_probe(const Tensor& buffer, int64_t streams) {
  Checker("read_probe", "buffer", buffer)
      .that(buffer.is_cpu() && buffer.is_contiguous() && streams > 0,
            "needs a contiguous CPU buffer and at least one stream");
  return cpu::kernels().read_probe(view_of(buffer).data, buffer.numel() * buffer.element_size(), streams);
}

int64_t multiply_probe(int64_t rounds) { return cpu::kernels().multiply_probe(rounds); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedops_runtime, m) {
  m.def("select_cpu_isa() -> str");
  m.def("cpu_isas() -> str");
  m.def("read_probe(Tensor buffer, int streams) -> int");
  m.def("multiply_probe(int rounds) -> int");
}

STABLE_TORCH_LIBRARY_IMPL(fusedops_runtime, CompositeExplicitAutograd, m) {
  m.impl("select_cpu_isa", TORCH_BOX(&select_cpu_isa));
  m.impl("cpu_isas", TORCH_BOX(&cpu::instruction_set_names));
  m.impl("read_probe", TORCH_BOX(&read_probe));
  m.impl("multiply_probe", TORCH_BOX(&multiply_probe));
}

}  // namespace fusedops
