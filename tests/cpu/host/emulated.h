// The state of the emulated processor.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <set>

namespace emulated {

inline thread_local std::set<const char*> used;  // The instructions, since the last kernel.
inline bool amx_is_permitted = false;

inline thread_local struct {
  bool configured;
  int rows[8], bytes[8];
  uint32_t words[8][16][16];
} tiles;

// Where the hardware would fault.
inline void require(bool condition, const char* fault) {
  if (condition) return;
  std::fprintf(stderr, "fault: %s\n", fault);
  std::abort();
}

}  // namespace emulated
