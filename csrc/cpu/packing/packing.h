// Packs rows of a weight for the CPU's kernels. fusedops/weights/ has the same steps in PyTorch, with the same bits.
#pragma once

#include "weight_formats.h"

namespace fusedops::cpu::packing {

struct Params {
  WeightFormat format;
  int64_t n, k;
  int64_t group;  // The inputs that share a scale, or 0 for the whole row.
  View rows;      // [n, ...], with adjacent elements.
  View panels;    // [panels, words, 16 * word bytes]
  View scales;    // [panels, lines, 16]
};

// `rows` holds the format's own values, one to an element. The scales are left to the caller.
void pack_values(const Params& p);

// `rows` holds floats. Returns false if one of them is not finite.
bool quantize(const Params& p);

// `rows` holds the blocks of a GGUF file. Returns false if one of their scales is not finite.
bool pack_blocks(const Params& p);

// The bytes of a block of one of GGUF's formats, which has one group.
int64_t block_bytes(WeightFormat format);

}  // namespace fusedops::cpu::packing
