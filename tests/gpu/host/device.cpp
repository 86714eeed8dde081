#include "device.h"

#include <cxxabi.h>
#include <sanitizer/asan_interface.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include "hopper.h"
#include "overlap.h"

constexpr size_t kSharedCapacity = 227 << 10, kSharedGuard = 4 << 10;
alignas(16) std::byte fusedops_shared_words[kSharedCapacity + kSharedGuard];

// Saves this stack's pointer and resumes another. ucontext would make a system call each time.
extern "C" void switch_stacks(void** from, void* to);
#if defined(__x86_64__)
constexpr int kSavedWords = 8, kReturnSlot = 6;
asm(R"(.pushsection .text
switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi); mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
.popsection)");
#else
#error "the emulator switches stacks only on x86-64"
#endif

namespace emulator {

namespace {

constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = 128 << 10;
constexpr std::byte kPoison{0xff};  // NaN in every float format.

enum class State { kReady, kAtRendezvous, kAtBarrier, kAwaiting, kDone };

struct Copy {
  void* target;
  const void* source;
  uint32_t bytes;
};

struct Fiber {
  void* stack_pointer;
  State state;
  bool waited;  // For the kernel before this one.
  void (*combine)(void* const*, int);
  std::vector<Copy> copies;
};

Fiber fibers[kMaxThreads];
void* records[kMaxThreads];
alignas(16) std::byte stacks[kMaxThreads][kStackBytes + 64];  // The spare line spreads them over the cache.
void* scheduler;
const std::function<void()>* running_kernel;
uint32_t running_thread;
Dim running_block;
bool in_kernel;
OverlapChecker overlap;
AsyncUnits async_units;
bool backwards;

std::string last_error, launch_log;
int multiprocessor_count = 16, compiled_version = 90, runs_kernels = 1, guards;
uint32_t copied_bytes;
uintptr_t watched_begin, watched_size;
int64_t watched_bytes;
void* current_stream;

// A fault that a test has planted in the kernels whose names contain `faulty_kernel`.
std::string faulty_kernel;
bool fault_hangs;
float operand_factor = 1;

void suspend(State state) {
  fibers[running_thread].state = state;
  switch_stacks(&fibers[running_thread].stack_pointer, scheduler);
}

void enter_fiber() {
  (*running_kernel)();
  suspend(State::kDone);
}

bool fail(std::string why) {
  last_error = std::move(why);
  return false;
}

// Until it reaches a barrier, has to wait for an mbarrier, or ends.
bool run_warp(uint32_t first, uint32_t count, int lanes) {
  for (;;) {
    for (uint32_t i = 0; i < count; ++i) {
      running_thread = first + (backwards ? count - 1 - i : i);
      switch_stacks(&scheduler, fibers[running_thread].stack_pointer);
    }
    const Fiber& leader = fibers[first];
    const bool meets = leader.state == State::kAtRendezvous;
    const auto agrees = [&](const Fiber& fiber) {
      return fiber.state == leader.state && (!meets || fiber.combine == leader.combine);
    };
    if (!std::all_of(fibers + first, fibers + first + count, agrees) ||
        (meets && count != static_cast<uint32_t>(lanes))) {
      return fail("the lanes of a warp diverged at a shuffle, a matrix instruction or a barrier");
    }
    if (!meets) return true;
    leader.combine(records + first, lanes);
  }
}

bool run_block(const Launch& launch) {
  for (uint32_t t = 0; t < launch.threads; ++t) {
    auto* frame = reinterpret_cast<void**>(std::end(stacks[t])) - kSavedWords;
    frame[kReturnSlot] = reinterpret_cast<void*>(enter_fiber);
    fibers[t].stack_pointer = frame;
    fibers[t].state = State::kReady;
    fibers[t].waited = false;
    fibers[t].copies.clear();
  }
  const uint32_t warps = (launch.threads + launch.lanes - 1) / launch.lanes;
  async_units.start_block(fusedops_shared_words, launch.shared_bytes);
  const auto warps_in = [&](State state) {
    uint32_t count = 0;
    for (uint32_t w = 0; w < warps; ++w) count += fibers[w * launch.lanes].state == state;
    return count;
  };
  for (backwards = !backwards;;) {
    const uint64_t events = async_units.events;
    const bool opens_barrier = warps_in(State::kAtBarrier) == warps;
    for (uint32_t w = 0; w < warps; ++w) {
      const uint32_t first = (backwards ? warps - 1 - w : w) * launch.lanes;
      if (fibers[first].state == State::kDone || (fibers[first].state == State::kAtBarrier && !opens_barrier)) continue;
      if (!run_warp(first, std::min<uint32_t>(launch.lanes, launch.threads - first), launch.lanes)) return false;
    }
    const uint32_t done = warps_in(State::kDone);
    if (done == warps) async_units.end_block();
    if (async_units.fault) return fail(async_units.fault);
    if (done == warps) return true;
    if (warps_in(State::kAwaiting) == 0) {
      if (done > 0) return fail("a warp ended while another waited at a barrier");
      continue;
    }
    while (async_units.events == events) {
      if (!async_units.finish_oldest_copy()) return fail("the warps wait for an mbarrier that nothing will complete");
    }
  }
}

bool is_within(uintptr_t address, const auto& array) {
  return address - reinterpret_cast<uintptr_t>(&array) < sizeof array;
}

// Registers and shared memory belong to one kernel alone.
void trace(const void* pointer, size_t bytes, bool writes) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  if (is_within(address, stacks) || !in_kernel || is_within(address, fusedops_shared_words)) return;
  if (!writes && address - watched_begin < watched_size) watched_bytes += bytes;
  const bool early = overlap.is_overlapping() && !fibers[running_thread].waited;
  writes ? overlap.write(address, bytes, early) : overlap.read(address, bytes, early);
}

void log_launch(const Launch& launch, uint64_t blocks) {
  char* const name = abi::__cxa_demangle(launch.kernel.name(), nullptr, nullptr, nullptr);
  launch_log += std::string(name) + "|" + std::to_string(blocks) + "|" + std::to_string(launch.overlaps) + "\n";
  std::free(name);
}

}  // namespace

bool run(const Launch& launch, const std::function<void()>& kernel) {
  const Dim grid = launch.grid;
  const uint64_t blocks = uint64_t{grid.x} * grid.y * grid.z;
  if (blocks == 0 || grid.x > launch.max_blocks || std::max(grid.y, grid.z) > 65535 || launch.threads == 0 ||
      launch.threads > kMaxThreads || launch.shared_bytes > launch.max_shared_bytes) {
    return fail("the launch is outside the device's limits");
  }
  if (launch.stream != current_stream) return fail("the launch is not on the current stream");
  if (current_stream && guards == 0) return fail("the launch is outside a device guard");
  log_launch(launch, blocks);
  if (!runs_kernels) return true;
  const bool is_faulty = !faulty_kernel.empty() && std::strstr(launch.kernel.name(), faulty_kernel.c_str());
  while (is_faulty && fault_hangs) pause();
  operand_factor = is_faulty ? 1.1f : 1;
  overlap.start_kernel(launch.overlaps);
  running_kernel = &kernel;

  std::byte *const end = fusedops_shared_words + launch.shared_bytes, *const guard_end = end + kSharedGuard;
  std::fill(end, guard_end, kPoison);
  ASAN_POISON_MEMORY_REGION(end, std::end(fusedops_shared_words) - end);
  bool ran = true;
  in_kernel = true;
  for (uint64_t i = 0; ran && i < blocks; ++i) {
    const uint32_t plane = i / grid.x;
    running_block = {static_cast<uint32_t>(i % grid.x), plane % grid.y, plane / grid.y};
    std::fill(fusedops_shared_words, end, kPoison);
    ran = run_block(launch);
  }
  in_kernel = false;
  ASAN_UNPOISON_MEMORY_REGION(fusedops_shared_words, sizeof fusedops_shared_words);
  if (const char* fault = overlap.end_kernel(); ran && fault) return fail(fault);
  return ran && (std::count(end, guard_end, kPoison) == kSharedGuard || fail("a write went past the shared memory"));
}

const char* error() { return last_error.c_str(); }
int multiprocessors() { return multiprocessor_count; }
int ptx_version() { return compiled_version; }
uint32_t thread() { return running_thread; }
Dim block() { return running_block; }
void barrier() { suspend(State::kAtBarrier); }

void wait_for_previous_kernel() {
  fibers[running_thread].waited = true;
  overlap.wait();
}

void rendezvous(void* record, void (*combine)(void* const*, int)) {
  records[running_thread] = record;
  fibers[running_thread].combine = combine;
  suspend(State::kAtRendezvous);
}

void start_copy(void* shared, const void* global, uint32_t bytes) {
  if ((reinterpret_cast<uintptr_t>(shared) | reinterpret_cast<uintptr_t>(global)) % 16) {
    std::fputs("a misaligned copy to shared memory\n", stderr);
    std::abort();
  }
  std::fill_n(static_cast<std::byte*>(shared), 16, kPoison);
  trace(global, bytes, false);
  copied_bytes += bytes;
  fibers[running_thread].copies.push_back({shared, global, bytes});
}

void wait_for_copies() {
  for (const auto [target, source, bytes] : fibers[running_thread].copies) {
    std::memset(target, 0, 16);
    std::memcpy(target, source, bytes);
  }
  fibers[running_thread].copies.clear();
}

void barrier_init(uint32_t barrier, int arrivals) { async_units.init(barrier, arrivals); }
void arrive_expecting(uint32_t barrier, int bytes) { async_units.arrive(barrier, bytes); }

void await(uint32_t barrier, int parity) {
  struct Poll {
    uint32_t barrier;
    int parity;
    bool is_complete;

    static void combine(Poll* const* all, int lanes) {
      for (int lane = 0; lane < lanes; ++lane)
        all[lane]->is_complete = async_units.is_complete(all[lane]->barrier, all[lane]->parity);
    }
  };
  Poll poll = {barrier, parity};
  for (meet(poll); !poll.is_complete; meet(poll)) suspend(State::kAwaiting);
}

void bulk_copy(uint32_t target, const void* source, int bytes, uint32_t barrier) {
  trace(source, bytes, false);
  async_units.start_copy(target, source, bytes, barrier);
}

void load_matrices(uint32_t row, uint32_t (&result)[4]) {
  struct Load {
    uint32_t row, *result;

    static void combine(Load* const* all, int lanes) {
      for (int at = 0; at < 4 * lanes; ++at) {
        const int lane = at / 4, matrix = at % 4;
        std::memcpy(all[lane]->result + matrix, async_units.row_at(all[8 * matrix + lane / 4]->row) + lane % 4 * 4, 4);
      }
    }
  };
  Load load = {row, result};
  meet(load);
}

void wgmma_fence() { async_units.fence(running_thread); }
void start_wgmma(const Product& product) { async_units.start_product(running_thread, product); }

void wgmma_commit_and_wait() {
  struct Wait {
    uint32_t thread;

    static void combine(Wait* const* all, int) { async_units.finish_products(all[0]->thread); }
  };
  Wait wait = {running_thread};
  meet(wait);
}

float widen_16_bits(uint16_t bits, bool is_bfloat16) {
  return operand_factor *
         (is_bfloat16 ? std::bit_cast<float>(uint32_t{bits} << 16) : static_cast<float>(std::bit_cast<_Float16>(bits)));
}

// What the bindings ask of a GPU build of torch, and what the tests ask of the emulator.
#pragma GCC visibility push(default)
extern "C" {

int32_t aoti_torch_create_cuda_guard(int32_t, void** guard) {
  *guard = &++guards;
  return 0;
}

int32_t aoti_torch_delete_cuda_guard(void*) {
  --guards;
  return 0;
}

// Never the default stream, so that a launch which forgets it is caught.
int32_t aoti_torch_get_current_cuda_stream(int32_t, void** stream) {
  *stream = current_stream = &current_stream;
  return 0;
}

int set_multiprocessors(int count) { return std::exchange(multiprocessor_count, count); }
int set_running(int runs) { return std::exchange(runs_kernels, runs); }
int take_copied_bytes() { return std::exchange(copied_bytes, 0); }  // From global to shared memory.
int set_ptx_version(int version) { return std::exchange(compiled_version, version); }

// That kernel then hangs, or else its matrix instructions give wrong values.
void plant_fault(const char* kernel, bool hangs) { faulty_kernel = kernel, fault_hangs = hangs; }

// These two count the bytes that kernels load from a range of memory.
void watch(const void* data, size_t bytes) {
  watched_begin = reinterpret_cast<uintptr_t>(data), watched_size = bytes, watched_bytes = 0;
}
int64_t take_watched_bytes() { return watched_size = 0, watched_bytes; }

// These two stand for an ordinary kernel that ran outside the emulator, and for one of its writes.
void start_outside_kernel() { overlap.start_kernel(false); }
void note_outside_write(const void* data, size_t bytes) {
  overlap.note_write(reinterpret_cast<uintptr_t>(data), bytes);
}

// A line for each launch since the last call: the kernel, its blocks, and whether it may overlap.
const char* take_launch_log() {
  static std::string taken;
  taken = std::move(launch_log);
  launch_log.clear();
  return taken.c_str();
}
}
#pragma GCC visibility pop

// With -fsanitize=thread, the compiler calls these before every access. They take the place of that sanitizer's
// library.
extern "C" {

#define EMULATOR_TRACE(bytes)                                                    \
  void __tsan_read##bytes(const void* address) { trace(address, bytes, false); } \
  void __tsan_write##bytes(const void* address) { trace(address, bytes, true); }
EMULATOR_TRACE(1)
EMULATOR_TRACE(2)
EMULATOR_TRACE(4)
EMULATOR_TRACE(8)
EMULATOR_TRACE(16)

void __tsan_read_range(const void* address, size_t bytes) { trace(address, bytes, false); }
void __tsan_write_range(const void* address, size_t bytes) { trace(address, bytes, true); }
void __tsan_vptr_update(void*, void*) {}
uint8_t __tsan_atomic8_load(const uint8_t* flag, int) { return *flag; }
void __tsan_init() {}
}

}  // namespace emulator
