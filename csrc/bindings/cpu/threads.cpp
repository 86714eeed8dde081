// Lends torch's threads to the CPU kernels: in a parallel region for each job, or in one for a whole replayed step.
#include "bindings/cpu/threads.h"

#include <exception>
#include <mutex>
#include <thread>

#include "bindings/tensors.h"
#include "cpu/runtime.h"

namespace fusedops {

namespace {

// Spins for a few microseconds, which covers the gap between two kernels. After that it yields, since with more
// threads than cores the one that it waits for may need this core.
template <typename Condition>
void wait_until(const Condition& condition) {
  constexpr int kSpins = 200;
  for (int spins = 0; !condition(); spins += spins < kSpins) {
    if (spins == kSpins) std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
}

// A leader runs the kernels and posts their jobs, and helpers take pieces of those. The leader waits for the pieces and
// not for the helpers, so a helper that has lost its core holds nothing up. Small kernels never involve the helpers.
class Region {
 public:
  explicit Region(int64_t threads) : threads(threads) {}

  void run(const cpu::Job& job) {
    job_ = job;
    unfinished_.store(job.pieces, std::memory_order_relaxed);
    unclaimed_.store(job.pieces, std::memory_order_release);
    take_pieces();
    wait_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; });
    if (error_) std::rethrow_exception(error_);
  }

  void help() {
    while (!closed_) {
      wait_until([&] { return unclaimed_.load(std::memory_order_relaxed) > 0 || closed_; });
      take_pieces();
    }
  }

  void close() { closed_ = true; }

  const int64_t threads;

 private:
  // A positive ticket is a piece of the current job, which therefore cannot end or be replaced until that is done.
  void take_pieces() {
    while (unclaimed_.load(std::memory_order_relaxed) > 0) {
      const int64_t ticket = unclaimed_.fetch_sub(1, std::memory_order_acquire);
      if (ticket <= 0) return;
      try {
        job_.run(job_.context, job_.pieces - ticket);
      } catch (...) {
        const std::scoped_lock lock(error_mutex_);
        error_ = std::current_exception();
      }
      unfinished_.fetch_sub(1, std::memory_order_release);
    }
  }

  // Processors fetch cache lines in pairs.
  alignas(2 * cpu::kCacheLine) std::atomic<int64_t> unclaimed_ = 0;
  alignas(2 * cpu::kCacheLine) std::atomic<int64_t> unfinished_ = 0;
  alignas(2 * cpu::kCacheLine) cpu::Job job_ = {};
  std::atomic<bool> closed_ = false;
  std::mutex error_mutex_;
  std::exception_ptr error_;
};

thread_local Region* led_region = nullptr;

}  // namespace

int64_t cpu::thread_count() { return led_region ? led_region->threads : torch::stable::get_num_threads(); }

void cpu::run_job(const Job& job, int64_t threads) {
  if (led_region) return led_region->run(job);
  std::atomic<int64_t> next = 0;
  torch::stable::parallel_for(0, threads, 1, [&](int64_t, int64_t) {
    for (int64_t piece; (piece = next++) < job.pieces;) job.run(job.context, piece);
  });
}

void run_in_one_region(const std::function<void()>& kernels) {
  Region region(cpu::thread_count());
  std::exception_ptr error;
  torch::stable::parallel_for(0, region.threads, 1, [&](int64_t first, int64_t) {
    if (first > 0) return region.help();
    led_region = &region;
    try {
      kernels();
    } catch (...) {
      error = std::current_exception();
    }
    led_region = nullptr;
    region.close();
  });
  if (error) std::rethrow_exception(error);
}

}  // namespace fusedops
