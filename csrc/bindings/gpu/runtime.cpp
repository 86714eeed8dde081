// Lets Python apply the verdict of the first-use check, which it has only after this library is loaded.
#include "bindings/backend.h"

namespace fusedops {

namespace {

// Until this is called, no public op reaches a kernel of this library.
void register_kernels() {
  static KernelLibrary library(KernelLibrary::Kind::IMPL, "fusedops", "CUDA", __FILE__, __LINE__);
  for (const auto registration : std::exchange(registrations, {})) registration(library);
}

void allow_lean_kernels(bool any, bool planes, bool cache_write) { allowed_lean_kernels = {any, planes, cache_write}; }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedops_gpu_runtime, m) {
  m.def("register_kernels() -> ()");
  m.def("allow_lean_kernels(bool any, bool planes, bool cache_write) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(fusedops_gpu_runtime, CompositeExplicitAutograd, m) {
  m.impl("register_kernels", TORCH_BOX(&register_kernels));
  m.impl("allow_lean_kernels", TORCH_BOX(&allow_lean_kernels));
}

}  // namespace fusedops
