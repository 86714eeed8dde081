// Loops that do nothing but read, or nothing but multiply. They measure the limits that `fusedops bench`
// compares the kernels with.

inline std::atomic<float> probe_sink;  // Keeps the compiler from dropping the work.

// Returns the bytes read.
inline int64_t read_probe(const std::byte* data, int64_t bytes, int64_t streams) {
  const int64_t parts = thread_count(), lookahead = kBytesInFlight / streams;
  // An odd number of lines, so that the streams fall in different cache sets.
  const int64_t run = ((bytes / (parts * streams * kCacheLine) - 1) | 1) * kCacheLine;
  parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
    Words seen[kPanelVectors] = {};
    for (int64_t part = begin; part < end; ++part) {
      for (int64_t offset = 0; offset < run; offset += kCacheLine) {
        for (int64_t s = 0; s < streams; ++s) {
          const std::byte* line = data + (part * streams + s) * run + offset;
          prefetch(line + lookahead);
          FUSEDOPS_UNROLL
          for (int v = 0; v < kPanelVectors; ++v) seen[v] |= load_bits<Words>(line + v * sizeof(Vec));
        }
      }
    }
    for (const Words& bits : seen) probe_sink = sum_lanes((Vec)bits);
  });
  return std::max<int64_t>(run, 0) * parts * streams;
}

// Runs as many independent chains of `step` as a tile has. Returns the floating-point operations, at two a lane.
template <typename Step>
int64_t run_chains(int64_t rounds, const Step& step) {
  const int64_t parts = thread_count();
  parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
    const Vec decay = splat(probe_sink * 0 + 0.5f);  // Not a constant that the compiler knows.
    Vec chains[kAccumulators];
#pragma GCC unroll 32
    for (int c = 0; c < kAccumulators; ++c) chains[c] = splat(c);
    for (int64_t i = 0; i < rounds * (end - begin); ++i) {
      // Unless this unrolls completely, the chains stay in memory, and the probe measures loads and stores.
      static_assert(kAccumulators <= 32);
#pragma GCC unroll 32
      for (int c = 0; c < kAccumulators; ++c) chains[c] = step(chains[c], decay);
    }
#pragma GCC unroll 32
    for (int c = 0; c < kAccumulators; ++c) probe_sink = sum_lanes(chains[c]);
  });
  return 2 * kAccumulators * kLanes * rounds * parts;
}

// Uses the fastest unit for 16-bit weights. Returns the floating-point operations done.
inline int64_t multiply_probe(int64_t rounds) {
  if (const auto extended = extended_tiles().multiply_probe) return extended(rounds);
  return run_chains(rounds, [](Vec sums, Vec factor) { return fma(sums, factor, factor); });
}
