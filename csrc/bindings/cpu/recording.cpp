// Python owns a recording by its address; see fusedops/native/recording.py.
#include "bindings/cpu/recording.h"

#include <stdexcept>

namespace fusedops {

namespace {

thread_local Recording* recording_in_progress = nullptr;

int64_t start_recording() { return reinterpret_cast<int64_t>(recording_in_progress = new Recording); }

void stop_recording() { recording_in_progress = nullptr; }

void replay_recording(int64_t address) {
  const Recording& recording = *reinterpret_cast<Recording*>(address);
  if (!recording.complete) throw std::logic_error("a recorded op copied a tensor, so it cannot be replayed");
  for (const auto& recorded_launch : recording.launches) recorded_launch();
}

void free_recording(int64_t address) { delete reinterpret_cast<Recording*>(address); }

}  // namespace

Recording* current_recording() { return recording_in_progress; }

STABLE_TORCH_LIBRARY(fusedops_recording, m) {
  m.def("start() -> int");
  m.def("stop() -> ()");
  m.def("replay(int address) -> ()");
  m.def("free(int address) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(fusedops_recording, CompositeExplicitAutograd, m) {
  m.impl("start", TORCH_BOX(&start_recording));
  m.impl("stop", TORCH_BOX(&stop_recording));
  m.impl("replay", TORCH_BOX(&replay_recording));
  m.impl("free", TORCH_BOX(&free_recording));
}

}  // namespace fusedops
