// Shows Python what only the CPU has: the choice of instruction set, the sampler and the probes.
#include "cpu/runtime.h"

#include "bindings/checker.h"

namespace fusedops {

namespace {

std::string select_cpu_isa() { return cpu::select_instruction_set().name; }

Tensor sample(const Tensor& logits, const Tensor& filters) {
  const Checker check("sample", "logits", logits);
  check.rank("logits", logits, 2, "[R, vocab]");
  check.dtype("logits", logits, {Dtype::kFloat32});
  check.tensor("filters", filters, {logits.size(0), 5}, "the rows of logits", {Dtype::kFloat32});
  check.that(logits.is_cpu() && logits.is_contiguous() && filters.is_contiguous(), "needs contiguous CPU tensors");
  const Tensor tokens = allocate(logits, {logits.size(0)}, Dtype::kInt32);
  cpu::kernels().sample({logits.size(0), logits.size(1), static_cast<const float*>(logits.data_ptr()),
                         static_cast<const cpu::SampleFilters*>(filters.data_ptr()),
                         static_cast<int32_t*>(tokens.data_ptr())});
  return tokens;
}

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
  m.def("sample(Tensor logits, Tensor filters) -> Tensor");
  m.def("read_probe(Tensor buffer, int streams) -> int");
  m.def("multiply_probe(int rounds) -> int");
}

STABLE_TORCH_LIBRARY_IMPL(fusedops_runtime, CompositeExplicitAutograd, m) {
  m.impl("select_cpu_isa", TORCH_BOX(&select_cpu_isa));
  m.impl("cpu_isas", TORCH_BOX(&cpu::instruction_set_names));
  m.impl("sample", TORCH_BOX(&sample));
  m.impl("read_probe", TORCH_BOX(&read_probe));
  m.impl("multiply_probe", TORCH_BOX(&multiply_probe));
}

}  // namespace fusedops
