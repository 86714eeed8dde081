// Takes the place of the CPU's backend.h. Each launch goes to emulator.py, which has another process run it.
#pragma once

#include "bindings/cpu/packed_rows.h"
#include "bindings/tensors.h"

// The CPU's own key is taken.
#define FUSEDOPS_KERNELS(m) STABLE_TORCH_LIBRARY_IMPL(fusedops, XPU, m)
#define FUSEDOPS_TABLE_KERNELS(m) FUSEDOPS_KERNELS(m)

extern "C" {
// Python sets these.
inline __attribute__((visibility("default"))) void (*note_memory)(const void* start, int64_t bytes);
inline __attribute__((visibility("default"))) void (*run_kernel)(int64_t number, const void* params, int64_t bytes);
}

namespace fusedops {

constexpr bool kChecksIndices = true;

// Each kernel's "address" is its place in the table.
inline CpuKernelTable kernels() {
  CpuKernelTable table;
  for (size_t i = 0; i < sizeof table / sizeof(int64_t); ++i) reinterpret_cast<int64_t*>(&table)[i] = i;
  return table;
}

template <typename Params>
void launch(void (*kernel)(const Params&), const std::type_identity_t<Params>& params, const Tensor&) {
  run_kernel(reinterpret_cast<int64_t>(kernel), &params, sizeof params);
}

inline void note_viewed(const Tensor& tensor) {
  note_memory(tensor.data_ptr(), extent_of(tensor.sizes(), tensor.strides()) * tensor.element_size());
}

inline std::byte* recorded_memory(int64_t) { return nullptr; }
inline void note_copied() {}

}  // namespace fusedops
