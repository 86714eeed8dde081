// AMD's lanes, memory and conversions, under the names that the shared kernels use. They are compiler builtins
// rather than HIP's wrappers, which differ between ROCm releases and need its device library.
#pragma once

#include <hip/hip_runtime.h>

#include "gpu/basics.h"

extern __shared__ fusedops::gpu::Word fusedops_shared_words[];

namespace fusedops::gpu {

constexpr int kLanes = 64;

template <typename T, int N>
using Vector [[gnu::vector_size(N * sizeof(T))]] = T;

FUSEDOPS_DEVICE int thread_index() { return __builtin_amdgcn_workitem_id_x(); }
FUSEDOPS_DEVICE uint32_t shuffle_bits(uint32_t bits, int lane) { return __builtin_amdgcn_ds_bpermute(4 * lane, bits); }
FUSEDOPS_DEVICE void atomic_add(int64_t* total, int64_t count) { __atomic_fetch_add(total, count, __ATOMIC_RELAXED); }

FUSEDOPS_DEVICE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

// Returns the count before this call.
FUSEDOPS_DEVICE int atomic_increment(int* count) { return __atomic_fetch_add(count, 1, __ATOMIC_RELAXED); }

// Orders this thread's earlier accesses before its later ones, as every block of the grid sees them.
FUSEDOPS_DEVICE void fence_device() { __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "agent"); }

// Reads what another block of this grid has written. The fence before it has emptied the caches that could be stale.
FUSEDOPS_DEVICE float load_from_other_block(const float* source) { return *source; }

FUSEDOPS_DEVICE Word load_word(const std::byte* source) { return *reinterpret_cast<const Word*>(source); }

// For data that is read once, and so should be the first to leave the caches.
FUSEDOPS_DEVICE Word load_once(const std::byte* source) {
  return bit_cast<Word>(__builtin_nontemporal_load(reinterpret_cast<const Vector<uint32_t, 4>*>(source)));
}

FUSEDOPS_DEVICE Word load_past_l1(const Word* source) { return load_once(reinterpret_cast<const std::byte*>(source)); }

// On AMD's GPUs a kernel starts only when the one before it has ended, so these have nothing to do.
FUSEDOPS_DEVICE void prefetch(const void*) {}
FUSEDOPS_DEVICE void let_next_kernel_start() {}
FUSEDOPS_DEVICE void wait_for_previous_kernel() {}

// Keeps the compiler from moving loads past this point, which it does to save registers.
FUSEDOPS_DEVICE void pin_loads() { __builtin_amdgcn_sched_barrier(0); }

// Copies a word to shared memory while other work goes on. Unless it is `present`, this stores zeros and reads nothing.
struct StagedWord {
  Vector<uint32_t, 4> word;

  FUSEDOPS_DEVICE void start(Word*, const std::byte* global, bool present = true) {
    word = decltype(word){};
    if (present) word = *reinterpret_cast<const decltype(word)*>(global);
  }
  FUSEDOPS_DEVICE void finish(Word* shared) { *reinterpret_cast<decltype(word)*>(shared) = word; }
};

// Each hex digit of the selector picks a byte of the result, lowest last: 0 to 3 from `low`, 4 to 7 from `high`.
template <uint32_t Selector>
FUSEDOPS_DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high) {
  constexpr uint32_t kBytes =
      (Selector & 0xf) | (Selector & 0xf0) << 4 | (Selector & 0xf00) << 8 | (Selector & 0xf000) << 12;
  return __builtin_amdgcn_perm(high, low, kBytes);
}

FUSEDOPS_DEVICE float exp(float x) { return __builtin_expf(x); }
FUSEDOPS_DEVICE float log(float x) { return __builtin_logf(x); }
FUSEDOPS_DEVICE float sqrt(float x) { return __builtin_sqrtf(x); }

// The hardware's approximations. Its reciprocal square root flushes subnormals, so that one is computed in full.
FUSEDOPS_DEVICE float fast_exp(float x) { return __builtin_amdgcn_exp2f(x * 1.44269504f); }
FUSEDOPS_DEVICE float fast_divide(float a, float b) { return a * __builtin_amdgcn_rcpf(b); }
FUSEDOPS_DEVICE float fast_rsqrt(float x) { return __builtin_amdgcn_rcpf(sqrt(x)); }

FUSEDOPS_DEVICE float widen_float16(uint16_t bits) { return bit_cast<_Float16>(bits); }

using Float16Pair = Vector<_Float16, 2>;

template <typename T>
FUSEDOPS_DEVICE uint32_t round_pair(float first, float second) {
  if constexpr (kIsBFloat16<T>) {
    const auto nearest_even = [](float value) {
      const uint32_t bits = bit_cast<uint32_t>(value);
      return value == value ? bits + 0x7fff + (bits >> 16 & 1) : 0x7fc00000;
    };
    return pick_bytes<0x7632>(nearest_even(first), nearest_even(second));
  } else {
    return bit_cast<uint32_t>(Float16Pair{static_cast<_Float16>(first), static_cast<_Float16>(second)});
  }
}

// There is no bf16 arithmetic, so it goes through fp32. Results are exact, so they need no rounding.
template <typename T, typename Operation>
FUSEDOPS_DEVICE uint32_t combine_pairs(uint32_t a, uint32_t b, Operation operation) {
  if constexpr (kIsBFloat16<T>) {
    const float first = operation(bit_cast<float>(a << 16), bit_cast<float>(b << 16));
    const float second = operation(bit_cast<float>(a & 0xffff0000), bit_cast<float>(b & 0xffff0000));
    return pick_bytes<0x7632>(bit_cast<uint32_t>(first), bit_cast<uint32_t>(second));
  } else {
    return bit_cast<uint32_t>(operation(bit_cast<Float16Pair>(a), bit_cast<Float16Pair>(b)));
  }
}

template <typename T>
FUSEDOPS_DEVICE uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  return combine_pairs<T>(a, b, [](auto x, auto y) { return x - y; });
}

template <typename T>
FUSEDOPS_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return combine_pairs<T>(a, b, [](auto x, auto y) { return x * y; });
}

// gfx942's FP8 instructions are for e4m3fnuz, another format, so every target uses the shared integer conversion.

}  // namespace fusedops::gpu
