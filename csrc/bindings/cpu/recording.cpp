// Python owns a recording by its address; see fusedops/native/recording.py.
#include "bindings/cpu/recording.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "bindings/cpu/threads.h"

namespace fusedops {

namespace {

thread_local Recording* recording_in_progress = nullptr;

int64_t start_recording(int64_t shares_with) {
  return reinterpret_cast<int64_t>(recording_in_progress = new Recording(reinterpret_cast<Recording*>(shares_with)));
}

void stop_recording() { recording_in_progress = nullptr; }

bool replay_recording(int64_t address) { return reinterpret_cast<Recording*>(address)->replay(); }

void free_recording(int64_t address) { delete reinterpret_cast<Recording*>(address); }

}  // namespace

Recording::Recording(const Recording* shares_with)
    : blocks_(shares_with ? shares_with->blocks_ : std::make_shared<std::vector<ActivationBlock>>()) {}

std::byte* Recording::allocate(int64_t bytes) {
  constexpr int64_t kAlignment = 64, kLeastBlock = 64 << 20;
  const int64_t needed = bytes + kAlignment;
  for (; block_ < blocks_->size() && used_ + needed > (*blocks_)[block_].size; ++block_) used_ = 0;
  if (block_ == blocks_->size()) {
    const int64_t size = std::max(needed, kLeastBlock);
    blocks_->push_back({std::unique_ptr<std::byte[]>(new std::byte[size]), size});
  }
  std::byte* const start = (*blocks_)[block_].bytes.get() + std::exchange(used_, used_ + needed);
  return start + -reinterpret_cast<uintptr_t>(start) % kAlignment;
}

void Recording::keep(const Tensor& tensor) {
  const auto* const data = static_cast<const std::byte*>(tensor.data_ptr());
  const auto holds = [&](const ActivationBlock& block) {
    return data >= block.bytes.get() && data < block.bytes.get() + block.size;
  };
  if (tensor.numel() > 0 && std::ranges::none_of(*blocks_, holds)) tensors_.try_emplace(data, tensor);
}

bool Recording::replay() const {
  if (!complete) throw std::logic_error("a recorded op copied a tensor, so it cannot be replayed");
  for (const auto& [address, tensor] : tensors_) {
    if (tensor.data_ptr() != address) return false;
  }
  run_in_one_region([&] {
    for (const auto& recorded_launch : launches) recorded_launch();
  });
  return true;
}

Recording* current_recording() { return recording_in_progress; }

STABLE_TORCH_LIBRARY(fusedops_recording, m) {
  m.def("start(int shares_with) -> int");
  m.def("stop() -> ()");
  m.def("replay(int address) -> bool");
  m.def("free(int address) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(fusedops_recording, CompositeExplicitAutograd, m) {
  m.impl("start", TORCH_BOX(&start_recording));
  m.impl("stop", TORCH_BOX(&stop_recording));
  m.impl("replay", TORCH_BOX(&replay_recording));
  m.impl("free", TORCH_BOX(&free_recording));
}

}  // namespace fusedops
