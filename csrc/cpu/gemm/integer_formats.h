// How the codes of the integer formats lie in a panel.
//
// A line of a panel holds a 32-bit word for each of 16 outputs. A tile takes kStepOperands operands at each step, and
// multiplies each by a word of x. An operand holds four inputs as bytes or two as shorts, each `code * kFactor +
// kOffset`. `code(block, i, stored_scale)` gives input `i` of a block of kBlockDepth inputs, less any zero point.

struct IntegerFormat {
  static constexpr int kBlockLines = 1, kStepOperands = 2, kFactor = 1;
  static constexpr float kUnit = 1;  // What a code of 1 stands for, before its scale.
  static constexpr bool kHasZeroPoints = false;
  static constexpr bool kIsCrossed = false;  // Each four inputs lie in the order 0, 2, 1, 3.
  static constexpr int kMostTileRows = 8;    // For more rows, the operands are unpacked once for all of them.

  static FUSEDOPS_INLINE Words line(const std::byte* block, int index) {
    return load_bits<Words>(block + index * kCacheLine);
  }
  // Of a crossed word's bytes, the first two inputs or the last two, each in the high byte of a short.
  static FUSEDOPS_INLINE Words as_shorts(Words bytes, int half) {
    return half == 0 ? (Words)((Shorts)bytes << 8) : bytes & 0xff00ff00;
  }
  static FUSEDOPS_INLINE int crossed_shift(int i) { return i % 2 * 16 + i / 2 % 2 * 8; }
};

struct Int8Format : IntegerFormat {
  static constexpr int kBlockDepth = 4;
  static constexpr bool kIsCrossed = true;

  static FUSEDOPS_INLINE Ints code(const std::byte* block, int i, Vec) {
    return (Ints)(line(block, 0) << (24 - crossed_shift(i))) >> 24;
  }
};

// For a dot product of bytes. x86's takes unsigned weights, so there Offset is 128.
template <int Offset>
struct Int8AsBytes : Int8Format {
  static constexpr int kStepBytes = 2 * kCacheLine, kStepPrefetches = 2, kOffset = Offset;

  static FUSEDOPS_INLINE Words operand(const std::byte* step, int i) { return line(step, i) ^ Offset * 0x01010101u; }
};

struct Int8AsShorts : Int8Format {
  static constexpr int kStepBytes = kCacheLine, kStepPrefetches = 1, kFactor = 256, kOffset = 0;

  static FUSEDOPS_INLINE Words operand(const std::byte* step, int i) { return as_shorts(line(step, 0), i); }
};

// The low nibbles of a word hold its first four inputs, and the high ones the next four.
template <int Offset>
struct Nibbles : IntegerFormat {
  static constexpr int kBlockDepth = 8, kStepBytes = kCacheLine, kStepPrefetches = 1, kOffset = Offset;

  static FUSEDOPS_INLINE Words operand(const std::byte* step, int i) { return line(step, 0) >> 4 * i & 0x0f0f0f0f; }
  static FUSEDOPS_INLINE Words nibble(Words word, int i) { return word >> (i % 4 * 8 + i / 4 * 4) & 15; }
  static FUSEDOPS_INLINE Ints code(const std::byte* block, int i, Vec) {
    return (Ints)nibble(line(block, 0), i) - Offset;
  }
};

using Int4Format = Nibbles<kInt4Offset>;

struct Uint4Format : Nibbles<0> {
  static constexpr bool kHasZeroPoints = true;

  static FUSEDOPS_INLINE Ints code(const std::byte* block, int i, Vec stored_scale) {
    return (Ints)(nibble(line(block, 0), i) - ((Words)stored_scale & kZeroPointMask));
  }
};

// Twice an e2m1 value is an integer from -12 to 12.
struct Mxfp4Format : Nibbles<12> {
  static constexpr float kUnit = 0.5f;
  static constexpr uint8_t kTwicePlus12[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

  static FUSEDOPS_INLINE Words operand(const std::byte* step, int i) {
    return look_up_bytes(kTwicePlus12, Nibbles::operand(step, i));
  }
  static FUSEDOPS_INLINE Ints code(const std::byte* block, int i, Vec) {
    return (Ints)(look_up_bytes(kTwicePlus12, nibble(line(block, 0), i)) & 0xff) - kOffset;
  }
};

// Its nibbles index a table of int8 values, and are crossed like the bytes of int8.
template <int Offset>
struct Iq4AsBytes : Nibbles<Offset> {
  static constexpr bool kIsCrossed = true;
  static constexpr int kMostTileRows = 2;
  static constexpr uint8_t byte(int value) { return value + Offset; }
  static constexpr uint8_t kValues[16] = {byte(-127), byte(-104), byte(-83), byte(-65), byte(-49), byte(-35),
                                          byte(-22),  byte(-10),  byte(1),   byte(13),  byte(25),  byte(38),
                                          byte(53),   byte(69),   byte(89),  byte(113)};

  static FUSEDOPS_INLINE Words operand(const std::byte* step, int i) {
    return look_up_bytes(kValues, Nibbles<Offset>::operand(step, i));
  }
  static FUSEDOPS_INLINE Ints code(const std::byte* block, int i, Vec) {
    return (Ints)((operand(block, i / 4) ^ Offset * 0x01010101u) << (24 - IntegerFormat::crossed_shift(i))) >> 24;
  }
};

struct Iq4AsShorts : Iq4AsBytes<0> {
  static constexpr int kStepOperands = 4, kFactor = 256;

  static FUSEDOPS_INLINE Words operand(const std::byte* step, int i) {
    return as_shorts(Iq4AsBytes::operand(step, i / 2), i % 2);
  }
};

// A step is a whole block. The codes are stored negated: the largest product is then negative, and a 16-bit sum has
// room for one more of those.
template <int Bits, int Depth, typename Self>
struct NegatedCodes : IntegerFormat {
  static constexpr int kBlockDepth = Depth, kBlockLines = Depth * Bits / 32, kStepOperands = Depth / 4;
  static constexpr int kStepBytes = kBlockLines * kCacheLine, kStepPrefetches = kBlockLines;
  static constexpr int kOffset = (1 << (Bits - 1)) - 1, kMostTileRows = 2;
  static constexpr float kUnit = -1;

  static FUSEDOPS_INLINE Ints code(const std::byte* block, int i, Vec) {
    return (Ints)(Self::operand(block, i / 4) >> i % 4 * 8 & 0xff) - kOffset;
  }
};

// Four lines of nibbles, and then a line in which bit `i` of each byte is the fifth bit of operand `i`.
struct Int5Format : NegatedCodes<5, 32, Int5Format> {
  static FUSEDOPS_INLINE Words operand(const std::byte* step, int i) {
    const Words fifth = i < 4 ? line(step, 4) << (4 - i) : line(step, 4) >> (i - 4);
    return (line(step, i / 2) >> i % 2 * 4 & 0x0f0f0f0f) | (fifth & 0x10101010);
  }
};

// Three lines hold an operand each in their low six bits, and two bits of the fourth operand above those.
struct Int6Format : NegatedCodes<6, 16, Int6Format> {
  static FUSEDOPS_INLINE Words operand(const std::byte* step, int i) {
    if (i < 3) return line(step, i) & 0x3f3f3f3f;
    constexpr uint32_t kTop = 0xc0c0c0c0;
    return (line(step, 0) & kTop) >> 6 | (line(step, 1) & kTop) >> 4 | (line(step, 2) & kTop) >> 2;
  }
};

// The operands of any format, once `unpack_operands` has written them out for many rows to share.
template <bool HasZeroPoints>
struct Unpacked : IntegerFormat {
  static constexpr int kStepBytes = 2 * kCacheLine, kStepPrefetches = 1;  // At least two tiles share the prefetching.
  static constexpr bool kHasZeroPoints = HasZeroPoints;

  static FUSEDOPS_INLINE Words operand(const std::byte* step, int i) { return line(step, i); }
};

template <typename Format>
void unpack_operands(std::byte* target, const std::byte* step, int64_t bytes) {
  for (const std::byte* end = step + bytes; step < end; step += Format::kStepBytes) {
    FUSEDOPS_UNROLL
    for (int at = 0; at < Format::kStepOperands * kPanelVectors; ++at, target += sizeof(Vec)) {
      store_bits(target, Format::operand(step + at % kPanelVectors * sizeof(Vec), at / kPanelVectors));
    }
  }
}

// A stored scale without the zero point that its lowest bits may hold.
template <typename Format>
FUSEDOPS_INLINE Vec scale_from(Vec stored) {
  return Format::kHasZeroPoints ? (Vec)((Words)stored & ~kZeroPointMask) : stored;
}

// Calls body with a typed pointer to a weight's scales.
template <typename Body>
FUSEDOPS_INLINE void visit_scales(Span scales, const Body& body) {
  if (scales.dtype == Dtype::kBFloat16) return body(reinterpret_cast<const BFloat16*>(scales.data));
  body(reinterpret_cast<const float*>(scales.data));
}
