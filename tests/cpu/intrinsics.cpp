// Each of our x86 instructions beside the compiler's intrinsic for it. Both must give the same machine code.
#include <immintrin.h>

#include "cpu/runtime.h"

using namespace fusedops;

constexpr int kLanes = FUSEDOPS_VECTOR_BITS / 32;
#include "cpu/isa/simd_types.h"
#include "cpu/isa/x86_instructions.h"

#define PAIR(name, Result, parameters, ours, theirs)                \
  extern "C" Result ours_##name parameters { return (Result)ours; } \
  extern "C" Result theirs_##name parameters { return (Result)theirs; }

#if FUSEDOPS_VECTOR_BITS == 256
PAIR(bytes, Ints, (Ints s, Words a, Words b), Vnni::add_byte_dots(s, a, b),
     _mm256_dpbusd_avx_epi32((__m256i)s, (__m256i)a, (__m256i)b))
#else
PAIR(bytes, Ints, (Ints s, Words a, Words b), Vnni::add_byte_dots(s, a, b),
     _mm512_dpbusd_epi32((__m512i)s, (__m512i)a, (__m512i)b))
PAIR(pairs, Vec, (Vec s, Words a, Words b), Avx512Bf16::add_pair_dots(s, a, b),
     _mm512_dpbf16_ps(s, (__m512bh)a, (__m512bh)b))
PAIR(config, void, (void* p), Amx::load_config(p), _tile_loadconfig(p))
PAIR(release, void, (), Amx::release(), _tile_release())
PAIR(zero, void, (), Amx::zero<3>(), _tile_zero(3))
PAIR(load, void, (void* p, int64_t stride), Amx::load<3>(p, stride), _tile_loadd(3, p, stride))
PAIR(store, void, (void* p, int64_t stride), Amx::store<3>(p, stride), _tile_stored(3, p, stride))
PAIR(multiply, void, (), (Amx::multiply_add<1, 4, 7>()), _tile_dpbf16ps(1, 4, 7))
PAIR(multiply_bytes, void, (), (Amx::multiply_add_bytes<1, 4, 7>()), _tile_dpbsud(1, 4, 7))
#endif
