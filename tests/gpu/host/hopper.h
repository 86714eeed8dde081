// Hopper's barriers, bulk copies and wgmma, for one block. Addresses in shared memory are offsets.
//
// Whatever is asynchronous happens as late as it may. A copy poisons its target at once, and brings its data only when
// no warp can go on without it. A wgmma reads shared memory only when its warp waits for it.
#pragma once

#include <algorithm>
#include <cstring>
#include <map>
#include <vector>

#include "device.h"
#include "mma_layout.h"

namespace emulator {

class AsyncUnits {
 public:
  const char* fault = nullptr;
  uint64_t events = 0;  // It grows with anything that may end a wait.

  void start_block(std::byte* shared, size_t bytes) {
    shared_ = shared, shared_bytes_ = bytes, fault = nullptr;
    barriers_.clear(), copies_.clear(), products_.clear();
  }

  void end_block() {
    if (!copies_.empty()) fail("a block ended before its bulk copies");
  }

  void init(uint32_t address, int arrivals) {
    if (holds(address, 8, 8)) barriers_[address] = {arrivals, arrivals};
  }

  void arrive(uint32_t address, int expected_bytes) {
    Barrier& barrier = find(address);
    if (barrier.pending == 0) fail("a barrier had more arrivals than its phase takes");
    barrier.bytes += expected_bytes, --barrier.pending;
    settle(barrier);
  }

  bool is_complete(uint32_t address, int parity) { return fault || find(address).parity != parity; }

  void start_copy(uint32_t target, const void* source, uint32_t bytes, uint32_t barrier) {
    if (bytes == 0 || (reinterpret_cast<uintptr_t>(source) | bytes) % 16) return fail("a bulk copy is misaligned");
    if (!holds(target, bytes, 16)) return;
    std::memset(shared_ + target, 0xff, bytes);
    copies_.push_back({target, bytes, barrier, source});
  }

  // Returns whether there was one.
  bool finish_oldest_copy() {
    if (copies_.empty()) return false;
    const Copy copy = copies_.front();
    copies_.erase(copies_.begin());
    std::memcpy(shared_ + copy.target, copy.source, copy.bytes);
    Barrier& barrier = find(copy.barrier);
    barrier.bytes -= copy.bytes;
    settle(barrier);
    return true;
  }

  const std::byte* row_at(uint32_t address) { return shared_ + (holds(address, 16, 16) ? address : 0); }

  void fence(uint32_t thread) { products_[thread].is_fenced = true; }

  void start_product(uint32_t thread, const Product& product) {
    if (!products_[thread].is_fenced) fail("a wgmma had no fence before it");
    products_[thread].pending.push_back(product);
  }

  // A warp has 16 rows of A and of the result, laid out as for mma.sync.
  void finish_products(uint32_t first_thread) {
    std::vector<Product>* lanes[32];
    for (int lane = 0; lane < 32; ++lane) {
      products_[first_thread + lane].is_fenced = false;
      lanes[lane] = &products_[first_thread + lane].pending;
    }
    for (size_t at = 0; at < lanes[0]->size(); ++at) {
      const Product& shape = (*lanes[0])[at];
      float a[16][16], b[256][16];
      load_b(shape, b);
      for (int i = 0; i < 32 * 8; ++i) {
        const auto [m, k] = place_in_a(i / 8, i % 8);
        a[m][k] = widen_16_bits(lanes[i / 8]->at(at).a[i % 8 / 2] >> i % 2 * 16, shape.is_bfloat16);
      }
      for (int lane = 0; lane < 32; ++lane) {
        for (int i = 0; i < shape.n / 2; ++i) {
          const auto [m, n] = place_in_wgmma_sums(lane, i);
          float sum = 0;
          for (int k = 0; k < 16; ++k) sum += a[m][k] * b[n][k];
          (*lanes[lane])[at].sums[i] += sum;
        }
      }
    }
    for (auto* pending : lanes) pending->clear();
  }

 private:
  struct Barrier {
    int arrivals, pending, bytes, parity;
  };

  struct Copy {
    uint32_t target, bytes, barrier;
    const void* source;
  };

  struct Products {
    bool is_fenced;
    std::vector<Product> pending;
  };

  void fail(const char* why) { fault = fault ? fault : why; }

  bool holds(uint32_t address, uint32_t bytes, uint32_t alignment) {
    const bool is_inside = address % alignment == 0 && uint64_t{address} + bytes <= shared_bytes_;
    if (!is_inside) fail("an address is outside the shared memory, or misaligned");
    return is_inside;
  }

  Barrier& find(uint32_t address) {
    if (!barriers_.contains(address)) fail("a barrier was not initialised");
    return barriers_[address];
  }

  void settle(Barrier& barrier) {
    if (barrier.pending != 0 || barrier.bytes != 0) return;
    barrier.pending = barrier.arrivals, barrier.parity ^= 1, ++events;
  }

  // Without a swizzle, B is made of blocks of 8 rows by 16 bytes. The descriptor has, in units of 16 bytes, its start,
  // the step between blocks along K, and that between blocks along N.
  void load_b(const Product& product, float (&b)[256][16]) {
    const auto field = [&](int shift) -> uint32_t { return (product.b >> shift & 0x3fff) * 16; };
    if (product.b & ~0x3fff3fff3fffull) fail("a descriptor asks for a swizzle, or has stray bits");
    for (int n = 0; n < product.n; ++n) {
      for (int half = 0; half < 2; ++half) {
        uint16_t octet[8];
        std::memcpy(octet, row_at(field(0) + half * field(16) + n / 8 * field(32) + n % 8 * 16), sizeof octet);
        for (int k = 0; k < 8; ++k) b[n][8 * half + k] = widen_16_bits(octet[k], product.is_bfloat16);
      }
    }
  }

  std::byte* shared_;
  size_t shared_bytes_;
  std::map<uint32_t, Barrier> barriers_;
  std::vector<Copy> copies_;
  std::map<uint32_t, Products> products_;  // By thread.
};

}  // namespace emulator
