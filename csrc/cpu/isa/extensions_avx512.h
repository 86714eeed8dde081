// VNNI, AVX512-BF16 and AMX. A processor with either of the last two has the first.

#include "cpu/isa/x86_instructions.h"
#include "cpu/gemm/dot.h"
#include "cpu/attention/pairs.h"
#include "cpu/isa/amx.h"
#include "cpu/gemm/amx.h"
#include "cpu/gemm/amx_integer.h"
#include "cpu/attention/amx.h"

inline const PackedKernel* bf16_kernel(const GemmParams& p) {
  return is_bf16_by_bf16(p) ? &kPairKernel<Avx512Bf16> : byte_dot_kernel<Vnni>(p);
}

inline const PackedKernel* amx_kernel(const GemmParams& p) {
  return suits_amx(p) ? &kAmxKernel : amx_integer_kernel(p);
}

inline ExtendedTiles extended_tiles() {
  switch (instruction_set().extension) {
    case Extension::kAvx512Vnni: return {byte_dot_kernel<Vnni>};
    case Extension::kAvx512Bf16: return pair_tiles<Avx512Bf16>(bf16_kernel);
    case Extension::kAmx: return {amx_kernel, attend_panels<AmxProducts>, amx_probe};
    default: return {};
  }
}
