// The kernels in compiler vector code: SSE2 on x86-64, NEON on Arm.
#include "cpu/runtime.h"

#ifdef __aarch64__
#include <arm_neon.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace fusedops::cpu::portable {

constexpr int kLanes = 4;
#ifdef __aarch64__
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

#include "cpu/isa/simd_types.h"
#include "cpu/isa/simd_portable.h"
#include "cpu/kernels.h"

#ifdef __aarch64__
#include "cpu/isa/extensions_neon.h"
#else
inline ExtendedTiles extended_tiles() { return {}; }
#endif

}  // namespace fusedops::cpu::portable
