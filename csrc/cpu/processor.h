// What this processor and its operating system can run.
#pragma once

namespace fusedops::cpu {

struct Processor {
  bool is_amd, avx2, avx_vnni, avx512, avx512_vnni, avx512_bf16, amx;
  bool neon_dot, neon_i8mm, neon_bf16;
};

Processor detect_processor();

// Linux gives a process AMX's registers only if it asks, and may refuse.
bool request_amx();

}  // namespace fusedops::cpu
