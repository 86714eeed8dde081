// The instructions that only Hopper has. The tests' emulator stands in for this file, as it does for ../ptx.h.
//
// Shared memory is addressed by 32-bit offsets here. An mbarrier counts arrivals and bytes, and flips the parity of its
// phase when it has all that it expects.
#pragma once

#include "gpu/basics.h"

namespace fusedops::gpu::ptx {

FUSEDOPS_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

FUSEDOPS_DEVICE void barrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(barrier), "r"(arrivals));
}

// Makes this thread's writes to shared memory, and so its new barriers, visible to bulk copies.
FUSEDOPS_DEVICE void fence_bulk_copies() { asm volatile("fence.proxy.async.shared::cta;" : : : "memory"); }

FUSEDOPS_DEVICE void arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(barrier) : "memory");
}

FUSEDOPS_DEVICE void arrive_expecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" : : "r"(barrier), "r"(bytes) : "memory");
}

// Returns once the phase of that parity is complete. On a new barrier, that of parity 1 counts as complete.
FUSEDOPS_DEVICE void await(uint32_t barrier, int parity) {
  asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }"
               :
               : "r"(barrier), "r"(parity)
               : "memory");
}

// The bytes count towards the barrier when they have arrived.
FUSEDOPS_DEVICE void bulk_copy(uint32_t target, const std::byte* source, int bytes, uint32_t barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(target), "l"(source), "r"(bytes), "r"(barrier)
               : "memory");
}

// Each lane names one 16-byte row. Lane 4 g + t gets, of rows g, 8 + g, 16 + g and 24 + g, the 32 bits number t.
FUSEDOPS_DEVICE Word load_matrices(uint32_t row) {
  Word word;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(word.at[0]), "=r"(word.at[1]), "=r"(word.at[2]), "=r"(word.at[3])
               : "r"(row)
               : "memory");
  return word;
}

// Transposes 8 x 8 values of 16 bits, of which lane 4 g + t has pair t of row g.
FUSEDOPS_DEVICE uint32_t transpose_pairs(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// (bits & mask) | rest, as one instruction.
FUSEDOPS_DEVICE uint32_t mask_into(uint32_t bits, uint32_t mask, uint32_t rest) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(rest));
  return bits;
}

// A warpgroup gives up registers, or takes those that another has given up, until each thread has so many.
template <int Registers>
FUSEDOPS_DEVICE void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(Registers));
}

template <int Registers>
FUSEDOPS_DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(Registers));
}

// These two keep the compiler from moving a register's use across the asynchronous instructions.
FUSEDOPS_DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value) : : "memory"); }
FUSEDOPS_DEVICE void pin(float& value) { asm volatile("" : "+f"(value) : : "memory"); }

FUSEDOPS_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" : : : "memory"); }

FUSEDOPS_DEVICE void wgmma_commit_and_wait() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" : : : "memory");
}

// Inline assembly has no loops, so these spell out the accumulators as operands, and their numbers as text.
// clang-format off
#define FUSEDOPS_SUMS_8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                           "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define FUSEDOPS_SUMS_32(i) FUSEDOPS_SUMS_8(i), FUSEDOPS_SUMS_8(i + 8), FUSEDOPS_SUMS_8(i + 16), FUSEDOPS_SUMS_8(i + 24)
#define FUSEDOPS_TENS(t) ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define FUSEDOPS_FIRST_10 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9"
#define FUSEDOPS_FIRST_30 FUSEDOPS_FIRST_10 FUSEDOPS_TENS(1) FUSEDOPS_TENS(2)
#define FUSEDOPS_FIRST_60 FUSEDOPS_FIRST_30 FUSEDOPS_TENS(3) FUSEDOPS_TENS(4) FUSEDOPS_TENS(5)
#define FUSEDOPS_FIRST_120 FUSEDOPS_FIRST_60 FUSEDOPS_TENS(6) FUSEDOPS_TENS(7) FUSEDOPS_TENS(8) FUSEDOPS_TENS(9) \
                           FUSEDOPS_TENS(10) FUSEDOPS_TENS(11)
#define FUSEDOPS_WGMMA_OF(type, n, sums, operands, ...)                                                             \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" sums "}, " operands ", 1, 1, 1, 0;" \
               : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define FUSEDOPS_WGMMA(n, ...)                                          \
  if constexpr (N == n && kIsBFloat16<T>) FUSEDOPS_WGMMA_OF("bf16", n, __VA_ARGS__); \
  if constexpr (N == n && !kIsBFloat16<T>) FUSEDOPS_WGMMA_OF("f16", n, __VA_ARGS__)

// Starts d += a * b^T for a warpgroup. a is 64 x 16 in registers, and b describes N x 16 in shared memory.
template <typename T, int N>
FUSEDOPS_DEVICE void wgmma(float (&d)[N / 2], const uint32_t (&a)[4], uint64_t b) {
  FUSEDOPS_WGMMA(32, FUSEDOPS_FIRST_10 ",%10,%11,%12,%13,%14,%15", "{%16,%17,%18,%19}, %20",
                 FUSEDOPS_SUMS_8(0), FUSEDOPS_SUMS_8(8));
  FUSEDOPS_WGMMA(64, FUSEDOPS_FIRST_30 ",%30,%31", "{%32,%33,%34,%35}, %36", FUSEDOPS_SUMS_32(0));
  FUSEDOPS_WGMMA(128, FUSEDOPS_FIRST_60 ",%60,%61,%62,%63", "{%64,%65,%66,%67}, %68",
                 FUSEDOPS_SUMS_32(0), FUSEDOPS_SUMS_32(32));
  FUSEDOPS_WGMMA(256, FUSEDOPS_FIRST_120 ",%120,%121,%122,%123,%124,%125,%126,%127", "{%128,%129,%130,%131}, %132",
                 FUSEDOPS_SUMS_32(0), FUSEDOPS_SUMS_32(32), FUSEDOPS_SUMS_32(64), FUSEDOPS_SUMS_32(96));
}
// clang-format on

}  // namespace fusedops::gpu::ptx
