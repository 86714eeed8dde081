// Programmatic dependent launch. A kernel that is launched to overlap may start while every kernel since the last
// ordinary launch, that one included, still runs. The emulator runs kernels one after another, so it checks the rules
// instead: until a thread has waited, it writes nothing, and reads nothing that one of those kernels wrote.
#pragma once

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <map>

namespace emulator {

// A set of bytes, as ranges that neither overlap nor touch.
class ByteRanges {
 public:
  void add(uintptr_t begin, uintptr_t end) {
    if (begin == end) return;
    auto next = ends_.upper_bound(begin);
    const bool extends = next != ends_.begin() && std::prev(next)->second >= begin;
    const auto own = extends ? std::prev(next) : ends_.emplace_hint(next, begin, end);
    for (; next != ends_.end() && next->first <= end; next = ends_.erase(next)) end = std::max(end, next->second);
    own->second = std::max(own->second, end);
  }

  void take_all(ByteRanges& other) {
    for (const auto& [begin, end] : other.ends_) add(begin, end);
    other.clear();
  }

  bool meets(uintptr_t begin, uintptr_t end) const {
    const auto next = ends_.lower_bound(end);
    return begin < end && next != ends_.begin() && std::prev(next)->second > begin;
  }

  void clear() { ends_.clear(); }

 private:
  std::map<uintptr_t, uintptr_t> ends_;  // By where each range begins.
};

class OverlapChecker {
 public:
  void start_kernel(bool overlaps) {
    overlapping_ = overlaps, waited_ = false, fault_ = nullptr;
    if (!overlaps) unsettled_.clear();
  }

  bool is_overlapping() const { return overlapping_; }
  void wait() { waited_ = true; }
  void note_write(uintptr_t address, size_t bytes) { unsettled_.add(address, address + bytes); }

  void read(uintptr_t address, size_t bytes, bool before_wait) {
    if (before_wait && unsettled_.meets(address, address + bytes)) {
      fault_ = "before its wait, the kernel read what an earlier kernel writes";
    }
  }

  void write(uintptr_t address, size_t bytes, bool before_wait) {
    if (before_wait) fault_ = "before its wait, the kernel wrote to memory";
    written_.add(address, address + bytes);
  }

  // Returns what the kernel did wrong, if anything. One that never waits may end before the kernel ahead of it, and the
  // next kernel's wait would then not cover that one.
  const char* end_kernel() {
    unsettled_.take_all(written_);
    return !fault_ && overlapping_ && !waited_ ? "the kernel never waited" : fault_;
  }

 private:
  ByteRanges unsettled_, written_;  // By the earlier kernels, and by this one.
  bool overlapping_ = false, waited_ = false;
  const char* fault_ = nullptr;
};

}  // namespace emulator
