// What CPU kernels share whatever their instruction set: the dispatch table and scratch memory.
//
// Every standard header is included here, ahead of any target pragma. Their inline functions are thus
// compiled for the baseline processor, and the linker cannot pick an AVX2 copy for portable code.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "cpu/threads.h"
#include "params.h"

#define FUSEDOPS_INLINE inline __attribute__((always_inline))
#define FUSEDOPS_INLINE_LAMBDA __attribute__((always_inline))
#define FUSEDOPS_UNROLL _Pragma("GCC unroll 16")
#define FUSEDOPS_NO_UNROLL _Pragma("GCC unroll 1")
#define FUSEDOPS_TEAM inline

namespace fusedops::cpu {

// `gemm.out` has a row for each of the inputs [begin, end), and a column for each output of every panel.
struct ExpandWeightParams {
  GemmParams gemm;
  int64_t begin, end;  // Both are multiples of kDepthAlignment.
};

struct Kernels : CpuKernelTable {
  void (*input_grad)(const GemmParams&);
  void (*expand_weight)(const ExpandWeightParams&);
  int64_t (*read_probe)(const std::byte* data, int64_t bytes, int64_t streams);
  int64_t (*multiply_probe)(int64_t rounds);
};

// Further instructions, which replace only some inner tiles of the kernels.
enum class Extension { kNone, kAvxVnni, kAvx512Vnni, kAvx512Bf16, kAmx, kNeonDot, kNeonI8mmBf16 };

struct InstructionSet {
  const char* name;
  const Kernels& kernels;
  Extension extension = Extension::kNone;
};

// The set in use. The first call chooses it.
const InstructionSet& instruction_set();
inline const Kernels& kernels() { return instruction_set().kernels; }

// Chooses again: the set that FUSEDOPS_CPU_ISA names, or else the best that the processor runs.
const InstructionSet& select_instruction_set();

// Those that the processor runs, best first, as "avx2 or portable".
std::string instruction_set_names();

constexpr int64_t kCacheLine = 64;

// Uninitialised floats on a cache line boundary. Kept between calls, since fresh pages cost more than
// most kernels do.
class Scratch {
 public:
  float* reserve(int64_t count) {
    if (count > capacity_) {
      storage_.reset(new Line[ceil_div(count * sizeof(float), kCacheLine)]);
      capacity_ = count;
    }
    return reinterpret_cast<float*>(storage_.get());
  }

 private:
  struct alignas(kCacheLine) Line {
    std::byte bytes[kCacheLine];
  };
  std::unique_ptr<Line[]> storage_;
  int64_t capacity_ = 0;
};

// For one parallel_for body.
inline float* task_scratch(int64_t count) {
  thread_local Scratch scratch;
  return scratch.reserve(count);
}

// For one kernel call: taken by the calling thread and shared with its tasks.
inline float* call_scratch(int64_t count) {
  thread_local Scratch scratch;
  return scratch.reserve(count);
}

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Storage types, which select a conversion by overloading.
enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};
enum class Float8 : uint8_t {};  // e4m3fn

}  // namespace fusedops::cpu
