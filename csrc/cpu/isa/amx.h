// The shapes of AMX's tile registers, and the probe of its peak.

constexpr int kAmxRows = 16;
constexpr int64_t kAmxDepth = 32;  // The bf16 inputs in a row of a tile.

// Holds the tile registers for a scope. Another library may have configured them since the last one.
class AmxTiles {
 public:
  AmxTiles() = default;
  AmxTiles(const AmxTiles&) = delete;
  ~AmxTiles() { Amx::release(); }

  // The rows of each register, or 0 if it is unused. All are 64 bytes wide but register 4. A change zeroes them.
  void shape(const std::array<uint8_t, 8>& rows, uint16_t bytes_of_4 = kCacheLine) {
    if (std::ranges::equal(rows, std::span(config_.rows, rows.size())) && config_.bytes[4] == bytes_of_4) return;
    for (size_t i = 0; i < rows.size(); ++i) config_.rows[i] = rows[i], config_.bytes[i] = rows[i] ? kCacheLine : 0;
    config_.bytes[4] = bytes_of_4;
    Amx::load_config(&config_);
  }

  void use_full_tiles() { shape({16, 16, 16, 16, 16, 16, 16, 16}); }

 private:
  struct alignas(kCacheLine) {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t bytes[16] = {};
    uint8_t rows[16] = {};
  } config_;
};

inline int64_t amx_probe(int64_t rounds) {
  const int64_t parts = thread_count(), steps = rounds / 8;  // A step takes about eight times as long as the FMA's.
  parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
    AmxTiles tiles;
    tiles.use_full_tiles();
    for (int64_t i = 0; i < steps * (end - begin); ++i) {
      Amx::multiply_add<0, 4, 6>(), Amx::multiply_add<1, 4, 7>();
      Amx::multiply_add<2, 5, 6>(), Amx::multiply_add<3, 5, 7>();
    }
  });
  return 4 * 2 * kAmxRows * kPanelWidth * kAmxDepth * steps * parts;
}
