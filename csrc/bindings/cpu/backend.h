// See bindings/backend.h.
#pragma once

#include "bindings/cpu/packed_rows.h"
#include "bindings/cpu/recording.h"
#include "cpu/runtime.h"

#define FUSEDOPS_KERNELS(m) STABLE_TORCH_LIBRARY_IMPL(fusedops, CPU, m)
#define FUSEDOPS_TABLE_KERNELS(m) FUSEDOPS_KERNELS(m)

namespace fusedops {

constexpr bool kChecksIndices = true;

using cpu::kernels;

template <typename Params>
void launch(void (*kernel)(const Params&), const std::type_identity_t<Params>& params, const Tensor&) {
  kernel(params);
  if (Recording* recording = current_recording()) recording->launches.emplace_back([=] { kernel(params); });
}

inline void note_viewed(const Tensor& tensor) {
  if (Recording* recording = current_recording()) recording->keep(tensor);
}

inline std::byte* recorded_memory(int64_t bytes) {
  Recording* const recording = current_recording();
  return recording && bytes > 0 ? recording->allocate(bytes) : nullptr;
}

// torch does the copying, so a replay would leave it out.
inline void note_copied() {
  if (Recording* recording = current_recording()) recording->complete = false;
}

}  // namespace fusedops
