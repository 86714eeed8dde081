// A kernel is a struct that holds its arguments and has:
//
//   kThreads           the size of a block, at most
//   run(block)         what each thread does
//   Shared             optionally, the type of the block's shared memory
//
// Like every header here, this one follows the vendor's primitives.h, tiles.h and launch.h.
#pragma once

namespace fusedops::gpu {

constexpr int kBlockThreads = 256;

// HIP limits a grid to 2^32 threads.
constexpr int64_t kMaxBlocks = 1 << 22;

template <typename Kernel>
constexpr size_t kSharedBytes = 0;

template <typename Kernel>
  requires requires { typename Kernel::Shared; }
constexpr size_t kSharedBytes<Kernel> = sizeof(typename Kernel::Shared);

template <typename Shared>
FUSEDOPS_DEVICE Shared& shared_memory() {
  return *reinterpret_cast<Shared*>(fusedops_shared_words);
}

template <typename Kernel>
void launch(const Queue& queue, const Kernel& kernel, int64_t blocks, int threads = Kernel::kThreads) {
  static_assert(kSharedBytes<Kernel> <= 48 << 10, "CUDA gives no more without being asked");
  for (int64_t first = 0; first < blocks; first += kMaxBlocks) {
    launch_grid(queue, kernel, first, smaller(blocks - first, kMaxBlocks), threads, kSharedBytes<Kernel>);
  }
}

// Launches at least this many threads. The last block's spare threads must do nothing but take part in shuffles.
template <typename Kernel>
void launch_threads(const Queue& queue, const Kernel& kernel, int64_t threads) {
  launch(queue, kernel, ceil_div(threads, Kernel::kThreads));
}

FUSEDOPS_DEVICE int64_t grid_thread(int64_t block, int threads = kBlockThreads) {
  return block * threads + thread_index();
}

// Takes the fastest-changing coordinate off a flat index.
FUSEDOPS_DEVICE int64_t take(int64_t& index, int64_t size) {
  const int64_t whole = index;
  index /= size;
  return whole - index * size;
}

}  // namespace fusedops::gpu
