// Packing is compiled once, in the vectors that every processor has. Memory sets most of its pace, and a weight then
// has the same bits whichever processor packed it.
#include "cpu/packing/packing.h"

#include "cpu/runtime.h"

#ifdef __aarch64__
#include <arm_neon.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace fusedops::cpu::packing {

constexpr int kLanes = 4;

#include "cpu/isa/simd_types.h"
#include "cpu/isa/simd_portable.h"
#include "cpu/isa/simd.h"
#include "cpu/isa/convert.h"

#include "cpu/packing/strip.h"
#include "cpu/packing/quantizers.h"
#include "cpu/packing/gguf_blocks.h"

namespace {

// Returns whether `pack_strip` gave true for every strip, those that pad the last panel included.
bool for_each_strip(const Params& p, bool (*pack_strip)(const Params&, int64_t first_row)) {
  std::atomic<bool> is_sound = true;
  parallel_for(ceil_div(p.n, kPanelWidth), grain_for(kPanelWidth * p.k), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin * kPanelWidth; row < end * kPanelWidth; row += kLanes) {
      if (!pack_strip(p, row)) is_sound = false;
    }
  });
  return is_sound;
}

bool pack_strip_of_values(const Params& p, int64_t first_row) {
  using Int8s = int8_t __attribute__((vector_size(sizeof(Words))));
  const FormatTraits traits = traits_of(p.format);
  const Int8s offset = (Int8s)(Words{} + each_byte(code_of_zero(traits)));
  Runs runs(p, first_row);
  LineWriter out(p, p.panels, traits.cpu_word_bytes, first_row);
  for (int64_t input = 0; input < p.k; input += kRun) {
    const StripReader run = runs.at(input);
    Words words[kQuads];
    if (traits.bits <= 8) {
      run.words(kQuads, words);
      for (Words& quad : words) quad = (Words)((Int8s)quad + offset);
      put_codes(out, traits.codes, words);
      continue;
    }
    for (int byte = 0; byte < kRun * traits.bits / 8; byte += kQuads * 4) {
      (run + byte).words(kQuads, words);
      if (traits.cpu_word_bytes == 4) {
        for (const Words& word : words) out.put_32_bits(word);
      } else {
        for (const Words& pair : words) out.put_16_bits(pair), out.put_16_bits(pair >> 16);
      }
    }
  }
  return true;
}

}  // namespace

void pack_values(const Params& p) { for_each_strip(p, pack_strip_of_values); }

bool quantize(const Params& p) {
  switch (p.group) {
    case 32: return for_each_strip(p, quantize_by_group<32>);
    case 64: return for_each_strip(p, quantize_by_group<64>);
    case 128: return for_each_strip(p, quantize_by_group<128>);
    default: return for_each_strip(p, quantize_by_row);
  }
}

bool pack_blocks(const Params& p) { return for_each_strip(p, pack_strip_of_blocks); }

int64_t block_bytes(WeightFormat format) { return block_type(format).bytes; }

}  // namespace fusedops::cpu::packing
