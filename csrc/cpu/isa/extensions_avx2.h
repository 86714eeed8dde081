// AVX-VNNI, as on Intel's desktop processors since Alder Lake.

#include "cpu/isa/x86_instructions.h"
#include "cpu/gemm/dot.h"

inline ExtendedTiles extended_tiles() {
  if (instruction_set().extension != Extension::kAvxVnni) return {};
  return {byte_dot_kernel<Vnni>};
}
