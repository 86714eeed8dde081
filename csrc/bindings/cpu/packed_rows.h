// The sizes of a packed weight's rows on a CPU.
#pragma once

#include "bindings/tensors.h"

namespace fusedops {

constexpr int64_t word_bytes(WeightFormat format) { return traits_of(format).cpu_word_bytes; }

// The words in a packed row of `k` inputs.
constexpr int64_t words_in_row(WeightFormat format, int64_t k) {
  return round_up(k, kDepthAlignment) * traits_of(format).bits / 8 / word_bytes(format);
}

}  // namespace fusedops
