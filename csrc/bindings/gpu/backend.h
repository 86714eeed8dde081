// See bindings/backend.h. A ROCm build of torch calls its devices CUDA too.
#pragma once

#include <cmath>
#include <memory>
#include <utility>

#include "bindings/tensors.h"
#include "gpu/runtime.h"

// These kernels are registered only once they have passed the first-use check. See runtime.cpp.
#define FUSEDOPS_KERNELS(m) FUSEDOPS_KERNELS_NAMED(m, C10_ANONYMOUS_VARIABLE(register_kernels_))
#define FUSEDOPS_KERNELS_NAMED(m, name)                                               \
  static void name(KernelLibrary&);                                                   \
  static const auto C10_CONCATENATE(name, _noted) = registrations.emplace_back(name); \
  static void name(KernelLibrary& m)

#define FUSEDOPS_TABLE_KERNELS(m) STABLE_TORCH_LIBRARY_IMPL(fusedops_gpu, CUDA, m)

namespace fusedops {

using KernelLibrary = torch::stable::detail::StableLibrary;
inline std::vector<void (*)(KernelLibrary&)> registrations;
inline gpu::LeanKernels allowed_lean_kernels;

constexpr bool kChecksIndices = false;  // It would have to wait for the device. The kernels clamp instead.

constexpr int64_t word_bytes(WeightFormat) { return 16; }

// The words in a packed row of `k` inputs, which is padded to whole steps: of four words, and any plane of high bits.
constexpr int64_t words_in_row(WeightFormat format, int64_t k) {
  const FormatTraits traits = traits_of(format);
  const int64_t step = traits.has_planes() ? 128 : std::max<int64_t>(kDepthAlignment, 4 * 128 / traits.bits);
  return round_up(k, step) * traits.gpu_bits() / 128;
}

using gpu::kernels;

template <typename Params>
void launch(void (*kernel)(const Params&, const gpu::Queue&), const std::type_identity_t<Params>& params,
            const Tensor& like) {
  // torch's allocator reuses a freed block only later on the same stream, so these need not outlive the kernels.
  std::vector<Tensor> workspaces;
  gpu::Queue queue = {
      like.get_device_index(), nullptr,
      [&](int64_t bytes) { return view_of(workspaces.emplace_back(allocate(like, {bytes}, Dtype::kInt8))).data; },
      allowed_lean_kernels};
  CUDAGuardHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_create_cuda_guard(queue.device, &handle));
  const std::unique_ptr<CUDAGuardOpaque, decltype(&aoti_torch_delete_cuda_guard)> guard(handle,
                                                                                        aoti_torch_delete_cuda_guard);
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(queue.device, &queue.stream));
  kernel(params, queue);
}

inline void note_viewed(const Tensor&) {}
inline void note_copied() {}
inline std::byte* recorded_memory(int64_t) { return nullptr; }

}  // namespace fusedops
