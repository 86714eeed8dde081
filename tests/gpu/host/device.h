// A GPU on the host. Each thread is a fiber, and blocks run one after another.
//
// A warp runs until it reaches a barrier, and only then does the next one start; their order alternates. A missing
// barrier therefore reads shared memory that is still poisoned, or already overwritten. Speed, streams and the
// ordering of memory between blocks are not modelled.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <type_traits>
#include <typeinfo>

#define __launch_bounds__(...)
#define __grid_constant__
#undef __shared__
#define __shared__

// For the emulator's own inner loops, whose accesses overlap.h need not see.
#define EMULATOR_UNTRACED __attribute__((no_sanitize("thread")))

namespace emulator {

struct Dim {
  uint32_t x, y = 1, z = 1;
};

struct Launch {
  const std::type_info& kernel;
  int lanes;
  Dim grid;
  uint64_t max_blocks;  // Along x.
  uint32_t threads;
  size_t shared_bytes, max_shared_bytes;
  void* stream;
  bool overlaps;  // It may start while the kernels before it still run; see overlap.h.
};

// Returns whether it ran. If not, error() says why.
bool run(const Launch& launch, const std::function<void()>& kernel);
const char* error();

int multiprocessors();
int ptx_version();  // Of the code that the kernels were compiled to.
uint32_t thread();
Dim block();

void wait_for_previous_kernel();

void barrier();

// Waits for the whole warp. Then `combine` gets every lane's record, in order, and fills in their results.
void rendezvous(void* record, void (*combine)(void* const* records, int lanes));

template <typename Record>
void meet(Record& record) {
  rendezvous(&record, [](void* const* records, int lanes) {
    Record::combine(reinterpret_cast<Record* const*>(records), lanes);
  });
}

struct Shuffle {
  uint32_t value;
  int source;
  uint32_t result;

  EMULATOR_UNTRACED static void combine(Shuffle* const* all, int lanes) {
    for (int lane = 0; lane < lanes; ++lane) all[lane]->result = all[all[lane]->source & (lanes - 1)]->value;
  }
};

inline uint32_t shuffle(uint32_t value, int source) {
  Shuffle record = {value, source};
  meet(record);
  return record.result;
}

// The target is poisoned at once, and gets the data only when this thread waits.
void start_copy(void* shared, const void* global, uint32_t bytes);
void wait_for_copies();

// Hopper's instructions; see hopper.h. The whole warp must call `await`, `load_matrices` and `wgmma_commit_and_wait`.
struct Product {
  float* sums;
  const uint32_t* a;
  uint64_t b;
  int n;
  bool is_bfloat16;
};

void barrier_init(uint32_t barrier, int arrivals);
void arrive_expecting(uint32_t barrier, int bytes);
void await(uint32_t barrier, int parity);
void bulk_copy(uint32_t target, const void* source, int bytes, uint32_t barrier);
void load_matrices(uint32_t row, uint32_t (&result)[4]);
void wgmma_fence();
void start_wgmma(const Product& product);
void wgmma_commit_and_wait();

float widen_16_bits(uint16_t bits, bool is_bfloat16);

inline uint32_t byte_of(uint32_t low, uint32_t high, int index) {
  return (uint64_t{high} << 32 | low) >> 8 * index & 0xff;
}

}  // namespace emulator
