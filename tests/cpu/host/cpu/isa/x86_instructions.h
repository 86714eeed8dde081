// Takes the place of the real header, with each instruction as Intel's manual specifies it.

template <typename Left, typename Right>
__attribute__((noinline)) Ints add_dots(const char* instruction, Ints sums, Words a, Words b) {
  emulated::used.insert(instruction);
  constexpr int kCount = 4 / sizeof(Left);
  const auto left = load_bits<std::array<Left, kCount * kLanes>>(&a);
  const auto right = load_bits<std::array<Right, kCount * kLanes>>(&b);
  auto totals = load_bits<std::array<uint32_t, kLanes>>(&sums);
  for (int i = 0; i < kCount * kLanes; ++i) totals[i / kCount] += left[i] * right[i];
  return load_bits<Ints>(totals.data());
}

struct Vnni {
  static constexpr int kByteOffset = 128;
  static Ints add_byte_dots(Ints sums, Words a, Words b) { return add_dots<uint8_t, int8_t>("vpdpbusd", sums, a, b); }
};

#if FUSEDOPS_VECTOR_BITS == 512

inline Vec flush(Vec v) { return ((Words)v & 0x7f800000) == 0 ? (Vec)((Words)v & 0x80000000) : v; }

inline Vec add_half_products(Vec sums, Words a, Words b, bool high) {
  const auto half = [&](Words pairs) { return flush((Vec)(high ? pairs & 0xffff0000 : pairs << 16)); };
  return flush(fma(half(a), half(b), flush(sums)));
}

struct Avx512Bf16 {
  static __attribute__((noinline)) Vec add_pair_dots(Vec sums, Words a, Words b) {
    emulated::used.insert("vdpbf16ps");
    return add_half_products(add_half_products(sums, a, b, true), a, b, false);
  }
};

struct Amx {
  static void load_config(const void* config) {
    const auto bytes = load_bits<std::array<uint8_t, 64>>(config);
    emulated::require(emulated::amx_is_permitted, "AMX was used without the system's permission");
    emulated::tiles = {true};
    std::array<uint8_t, 64> expected = {1};  // The palette. All but the first eight shapes is reserved.
    for (int tile = 0; tile < 8; ++tile) {
      const int rows = emulated::tiles.rows[tile] = expected[48 + tile] = bytes[48 + tile];
      const int width = emulated::tiles.bytes[tile] = expected[16 + 2 * tile] = bytes[16 + 2 * tile];
      emulated::require(rows <= 16 && width <= 64 && (rows == 0) == (width == 0), "a tile has a bad shape");
    }
    emulated::require(bytes == expected, "the tile configuration has a bad palette or reserved byte");
  }

  static void release() { emulated::tiles.configured = false; }

  template <int T>
  static void zero() {
    std::memset(words_of(T), 0, sizeof emulated::tiles.words[T]);
  }

  template <int T>
  static void load(const void* source, int64_t stride) {
    zero<T>();
    for (int row = 0; row < emulated::tiles.rows[T]; ++row) {
      std::memcpy(words_of(T)[row], static_cast<const std::byte*>(source) + row * stride, emulated::tiles.bytes[T]);
    }
  }

  template <int T>
  static void store(void* target, int64_t stride) {
    const auto* const words = words_of(T);
    for (int row = 0; row < emulated::tiles.rows[T]; ++row) {
      std::memcpy(static_cast<std::byte*>(target) + row * stride, words[row], emulated::tiles.bytes[T]);
    }
  }

  template <int C, int A, int B>
  static void multiply_add() {
    static_assert(C != A && C != B && A != B);
    multiply_add(C, A, B);
  }

  template <int C, int A, int B>
  static void multiply_add_bytes() {
    static_assert(C != A && C != B && A != B);
    multiply_add_bytes(C, A, B);
  }

 private:
  static __attribute__((noinline)) void multiply_add_bytes(int c, int a, int b) {
    const auto &rows = emulated::tiles.rows, &bytes = emulated::tiles.bytes;
    const auto sums = words_of(c), left = words_of(a), right = words_of(b);
    emulated::require(rows[c] == rows[a] && bytes[c] == bytes[b] && bytes[a] == 4 * rows[b], "the tiles do not fit");
    for (int row = 0; row < rows[c]; ++row) {
      Ints total = load_bits<Ints>(sums[row]);
      for (int i = 0; i < rows[b]; ++i) {
        total = add_dots<int8_t, uint8_t>("tdpbsud", total, Words{} + left[row][i], load_bits<Words>(right[i]));
      }
      store_bits(sums[row], total);
    }
  }

  static auto words_of(int tile) -> uint32_t (*)[16] {
    emulated::require(emulated::tiles.configured && emulated::tiles.rows[tile] > 0, "a tile is not configured");
    return emulated::tiles.words[tile];
  }

  static __attribute__((noinline)) void multiply_add(int c, int a, int b) {
    emulated::used.insert("tdpbf16ps");
    const auto &rows = emulated::tiles.rows, &bytes = emulated::tiles.bytes;
    const auto sums = words_of(c), left = words_of(a), right = words_of(b);
    emulated::require(rows[c] == rows[a] && bytes[c] == bytes[b] && bytes[a] == 4 * rows[b], "the tiles do not fit");
    for (int row = 0; row < rows[c]; ++row) {
      Vec halves[2] = {};
      for (int i = 0; i < 2 * rows[b]; ++i) {
        halves[i % 2] =
            add_half_products(halves[i % 2], Words{} + left[row][i / 2], load_bits<Words>(right[i / 2]), i % 2);
      }
      store_bits(sums[row], flush(flush(load_bits<Vec>(sums[row])) + flush(halves[0] + halves[1])));
    }
  }
};

#endif
