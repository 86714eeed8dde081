#include "cpu/processor.h"

#include <cstddef>

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace fusedops::cpu {

Processor detect_processor() {
  Processor processor = {};
#if defined(__x86_64__)
  // These also check that the operating system saves the registers. Every processor with AVX2 and FMA has F16C.
  processor.avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  processor.avx512 =
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  processor.is_amd = __builtin_cpu_is("amd");
  // Not every compiler has a name for the rest.
  struct {
    unsigned eax, ebx, ecx, edx;
  } leaves[2] = {};
  for (int i = 0; i < 2; ++i) __get_cpuid_count(7, i, &leaves[i].eax, &leaves[i].ebx, &leaves[i].ecx, &leaves[i].edx);
  processor.avx_vnni = processor.avx2 && leaves[1].eax >> 4 & 1;
  processor.avx512_vnni = processor.avx512 && leaves[0].ecx >> 11 & 1;
  processor.avx512_bf16 = processor.avx512_vnni && leaves[1].eax >> 5 & 1;
  processor.amx = processor.avx512_vnni && leaves[0].edx >> 22 & 1 && leaves[0].edx >> 24 & 1;
#elif defined(__aarch64__) && defined(__linux__)
  // HWCAP_ASIMDDP, HWCAP2_I8MM and HWCAP2_BF16, which older headers lack.
  processor.neon_dot = getauxval(AT_HWCAP) >> 20 & 1;
  processor.neon_i8mm = getauxval(AT_HWCAP2) >> 13 & 1;
  processor.neon_bf16 = getauxval(AT_HWCAP2) >> 14 & 1;
#elif defined(__aarch64__) && defined(__APPLE__)
  const auto has = [](const char* name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value != 0;
  };
  processor.neon_dot = has("hw.optional.arm.FEAT_DotProd");
  processor.neon_i8mm = has("hw.optional.arm.FEAT_I8MM");
  processor.neon_bf16 = has("hw.optional.arm.FEAT_BF16");
#endif
  return processor;
}

bool request_amx() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;  // ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

}  // namespace fusedops::cpu
