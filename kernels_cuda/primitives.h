// NVIDIA's lanes, memory and conversions, under the names that the shared kernels use.
#pragma once

#include <cuda_runtime.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "gpu/basics.h"
#include "kernels_cuda/ptx.h"

extern __shared__ fusedops::gpu::Word fusedops_shared_words[];

namespace fusedops::gpu {

constexpr int kLanes = 32;

FUSEDOPS_DEVICE int thread_index() { return threadIdx.x; }
FUSEDOPS_DEVICE void sync_block() { __syncthreads(); }
FUSEDOPS_DEVICE uint32_t shuffle_bits(uint32_t bits, int lane) { return __shfl_sync(0xffffffff, bits, lane); }

FUSEDOPS_DEVICE void atomic_add(int64_t* total, int64_t count) {
  atomicAdd(reinterpret_cast<unsigned long long*>(total), static_cast<unsigned long long>(count));
}

// Returns the count before this call.
FUSEDOPS_DEVICE int atomic_increment(int* count) { return atomicAdd(count, 1); }

// Orders this thread's earlier accesses before its later ones, as every block of the grid sees them.
FUSEDOPS_DEVICE void fence_device() { __threadfence(); }

// Reads what another block of this grid has written, from L2.
FUSEDOPS_DEVICE float load_from_other_block(const float* source) { return __ldcg(source); }

// As one instruction. From sm_100 on, the compiler may take a plain load apart to share a piece between branches.
FUSEDOPS_DEVICE Word load_word(const std::byte* source) {
#if __CUDA_ARCH__ >= 1000
  return bit_cast<Word>(__ldca(reinterpret_cast<const uint4*>(source)));
#else
  return *reinterpret_cast<const Word*>(source);
#endif
}

// For data that is read once, and so should be the first to leave the caches.
FUSEDOPS_DEVICE Word load_once(const std::byte* source) {
  const uint4 word = __ldcs(reinterpret_cast<const uint4*>(source));
  return {{word.x, word.y, word.z, word.w}};
}

// The same for a lean kernel, whose x must stay in L1 while the weights pass.
FUSEDOPS_DEVICE Word load_past_l1(const Word* source) { return ptx::ld_no_allocate(source); }

// Starts to bring a line into L2. That is no read, so it is safe while another kernel may still write the line.
FUSEDOPS_DEVICE void prefetch(const void* address) { ptx::prefetch_l2(address); }

// Programmatic dependent launch; see gpu/lean_launch.h.
FUSEDOPS_DEVICE void let_next_kernel_start() { ptx::launch_dependents(); }
FUSEDOPS_DEVICE void wait_for_previous_kernel() { ptx::wait_for_prerequisites(); }

// Keeps the compiler from moving loads past this point, which it does to save registers.
FUSEDOPS_DEVICE void pin_loads() { __syncwarp(); }

// Copies a word to shared memory while other work goes on. Unless it is `present`, this stores zeros and reads nothing.
struct StagedWord {
  FUSEDOPS_DEVICE void start(Word* shared, const std::byte* global, bool present = true) {
    ptx::cp_async(shared, global, present ? sizeof(Word) : 0);
  }
  FUSEDOPS_DEVICE void finish(Word*) { ptx::cp_async_wait_all(); }
};

// Each hex digit of the selector picks a byte of the result, lowest last: 0 to 3 from `low`, 4 to 7 from `high`.
template <uint32_t Selector>
FUSEDOPS_DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high) {
  return __byte_perm(low, high, Selector);
}

FUSEDOPS_DEVICE float exp(float x) { return expf(x); }
FUSEDOPS_DEVICE float log(float x) { return logf(x); }
FUSEDOPS_DEVICE float sqrt(float x) { return sqrtf(x); }

// The hardware's approximations. The last two are within 2 ulp, and the first loses about one more for each unit of x.
FUSEDOPS_DEVICE float fast_exp(float x) { return __expf(x); }
FUSEDOPS_DEVICE float fast_divide(float a, float b) { return __fdividef(a, b); }
FUSEDOPS_DEVICE float fast_rsqrt(float x) { return rsqrtf(x); }

FUSEDOPS_DEVICE float widen_float16(uint16_t bits) { return __half2float(bit_cast<__half>(bits)); }

template <typename T>
using NativePair = std::conditional_t<kIsBFloat16<T>, __nv_bfloat162, __half2>;

template <typename T>
FUSEDOPS_DEVICE uint32_t round_pair(float first, float second) {
  if constexpr (kIsBFloat16<T>) {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(first, second));
  } else {
    return bit_cast<uint32_t>(__floats2half2_rn(first, second));
  }
}

// These two round to nearest. Outside kernels_cuda/sm90/, they are used only where the result is exact.
template <typename T>
FUSEDOPS_DEVICE uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  return bit_cast<uint32_t>(__hsub2(bit_cast<NativePair<T>>(a), bit_cast<NativePair<T>>(b)));
}

template <typename T>
FUSEDOPS_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return bit_cast<uint32_t>(__hmul2(bit_cast<NativePair<T>>(a), bit_cast<NativePair<T>>(b)));
}

// Before sm_89 the header's FP8 conversion goes through doubles, and the shared integer one is faster.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 890
#define FUSEDOPS_NATIVE_FLOAT8
FUSEDOPS_DEVICE uint32_t round_pair_to_float8(float first, float second) {
  return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, __NV_E4M3);
}
#endif

}  // namespace fusedops::gpu
