// The checks that the attention ops share.
#pragma once

#include "bindings/checker.h"

namespace fusedops {

// Fills in the block table and the capacity, from the batch size and the cache. `why` says where the batch size is
// from.
void check_block_table(const Checker& check, AttentionParams& p, const Tensor& k_cache,
                       const OptionalTensor& block_table, const char* why);

// Fills in the window, and lowers the capacity to `max_keys`.
void check_key_limits(const Checker& check, AttentionParams& p, std::optional<int64_t> window,
                      std::optional<int64_t> max_keys);

// Fills in the scale of the scores, and the sinks.
void check_softmax(const Checker& check, AttentionParams& p, std::optional<double> scale, const OptionalTensor& sinks);

// The lengths, and the pages that are read. Only the CPU can look at them.
void check_ranges(const Checker& check, const AttentionParams& p);

}  // namespace fusedops
