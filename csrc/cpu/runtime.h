// What CPU kernels share whatever their instruction set: the dispatch table, threads and scratch memory.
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
#include <type_traits>
#include <utility>
#include <vector>

#include "params.h"

#define FUSEDOPS_INLINE inline __attribute__((always_inline))
#define FUSEDOPS_INLINE_LAMBDA __attribute__((always_inline))
#define FUSEDOPS_UNROLL _Pragma("GCC unroll 16")
#define FUSEDOPS_NO_UNROLL _Pragma("GCC unroll 1")
#define FUSEDOPS_TEAM inline

namespace fusedops::cpu {

// One row's settings, and its random number. A top_k of 0 keeps all tokens.
struct SampleFilters {
  float temperature, top_k, top_p, min_p, uniform;
};

struct SampleParams {
  int64_t rows, vocab;
  const float* logits;
  const SampleFilters* filters;
  int32_t* tokens;
};

struct Kernels : KernelTable<> {
  void (*sample)(const SampleParams&);
  const char* isa;
  int64_t (*read_probe)(const std::byte* data, int64_t bytes, int64_t streams);
  int64_t (*fma_probe)(int64_t rounds);
};

// The kernels in use. The first call chooses them.
const Kernels& kernels();

// Chooses again: the set that FUSEDOPS_CPU_ISA names, or else the best that the processor runs.
const Kernels& select_kernels();

// The bindings implement these two on torch's thread pool.
int64_t thread_count();
void run_on_threads(int64_t threads, void (*work)(void*), void* context);

// Calls body(begin, end) on ranges that cover [0, count) and start at multiples of `grain`.
// Ranges shrink as the work runs out: long ones keep the prefetchers busy, and the short ones at the end
// let a fast core make up for a slow one.
template <typename Body>
void parallel_for(int64_t count, int64_t grain, const Body& body) {
  if (count <= 0) return;
  const int64_t threads = count <= grain ? 1 : std::min(thread_count(), ceil_div(count, grain));
  if (threads == 1) return body(int64_t{0}, count);

  std::atomic<int64_t> next = 0;
  auto work = [&] {
    for (int64_t begin = next.load(); begin < count;) {
      const int64_t end = std::min(count, begin + round_up(ceil_div(count - begin, 2 * threads), grain));
      if (!next.compare_exchange_weak(begin, end)) continue;
      body(begin, end);
      begin = next.load();
    }
  };
  run_on_threads(threads, [](void* context) { (*static_cast<decltype(work)*>(context))(); }, &work);
}

// The fewest items worth waking a thread for, when each holds `elements` values.
constexpr int64_t grain_for(int64_t elements) { return ceil_div(16384, std::max<int64_t>(elements, 1)); }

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
