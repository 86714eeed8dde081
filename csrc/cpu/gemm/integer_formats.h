// How the 8-bit integer and 4-bit formats lie in a panel.
//
// A line of a panel holds a 32-bit word for each of 16 outputs. A tile takes two operands at each step, and multiplies
// each by a word of x. An operand holds four inputs as bytes or two as shorts, each `code * kFactor + kOffset`.

// A word holds its four inputs in the order 0, 2, 1, 3.
struct Int8Format {
  static constexpr WeightFormat kFormat = WeightFormat::kInt8;
  static constexpr int kWordDepth = 4;
  static constexpr float kUnit = 1;  // What a code of 1 stands for, before its scale.
  static constexpr bool kHasZeroPoints = false;

  // The code of input `i` of each word, less its zero point.
  static FUSEDOPS_INLINE Ints code(Words word, int i, Vec) {
    return (Ints)(word << (24 - i % 2 * 16 - i / 2 * 8)) >> 24;
  }
};

// For a dot product of bytes. x86's takes unsigned weights, so there Offset is 128.
template <int Offset>
struct Int8AsBytes : Int8Format {
  static constexpr int kStepBytes = 2 * kCacheLine, kStepPrefetches = 2, kFactor = 1, kOffset = Offset;

  static FUSEDOPS_INLINE Words operand(const std::byte* step, int half) {
    return load_bits<Words>(step + half * kCacheLine) ^ Offset * 0x01010101u;
  }
};

// The first two inputs and then the last two, each in the high byte of a short, which takes one instruction.
struct Int8AsShorts : Int8Format {
  static constexpr int kStepBytes = kCacheLine, kStepPrefetches = 1, kFactor = 256, kOffset = 0;

  static FUSEDOPS_INLINE Words operand(const std::byte* step, int half) {
    const Words word = load_bits<Words>(step);
    return half == 0 ? (Words)((Shorts)word << 8) : word & 0xff00ff00;
  }
};

// The low nibbles of a word hold its first four inputs, and the high ones the next four.
template <WeightFormat Format, int Offset>
struct Nibbles {
  static constexpr WeightFormat kFormat = Format;
  static constexpr int kWordDepth = 8, kStepBytes = kCacheLine, kStepPrefetches = 1, kFactor = 1, kOffset = Offset;
  static constexpr float kUnit = 1;
  static constexpr bool kHasZeroPoints = false;

  static FUSEDOPS_INLINE Words operand(const std::byte* step, int half) {
    return load_bits<Words>(step) >> 4 * half & 0x0f0f0f0f;
  }
  static FUSEDOPS_INLINE Words nibble(Words word, int i) { return word >> (i % 4 * 8 + i / 4 * 4) & 15; }
  static FUSEDOPS_INLINE Ints code(Words word, int i, Vec) { return (Ints)nibble(word, i) - Offset; }
};

using Int4Format = Nibbles<WeightFormat::kInt4, kInt4Offset>;

struct Uint4Format : Nibbles<WeightFormat::kUint4, 0> {
  static constexpr bool kHasZeroPoints = true;

  static FUSEDOPS_INLINE Ints code(Words word, int i, Vec stored_scale) {
    return (Ints)(nibble(word, i) - ((Words)stored_scale & kZeroPointMask));
  }
};

// Twice an e2m1 value is an integer from -12 to 12.
struct Mxfp4Format : Nibbles<WeightFormat::kMxfp4, 12> {
  static constexpr float kUnit = 0.5f;
  static constexpr uint8_t kTwicePlus12[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

  static FUSEDOPS_INLINE Words operand(const std::byte* step, int half) {
    return look_up_bytes(kTwicePlus12, Nibbles::operand(step, half));
  }
  static FUSEDOPS_INLINE Ints code(Words word, int i, Vec) {
    return (Ints)(look_up_bytes(kTwicePlus12, nibble(word, i)) & 0xff) - kOffset;
  }
};

// The operands of any format, once `unpack_operands` has written them out for many rows to share.
template <bool HasZeroPoints>
struct Unpacked {
  static constexpr int kStepBytes = 2 * kCacheLine, kStepPrefetches = 1;  // At least two tiles share the prefetching.
  static constexpr bool kHasZeroPoints = HasZeroPoints;

  static FUSEDOPS_INLINE Words operand(const std::byte* step, int half) {
    return load_bits<Words>(step + half * kCacheLine);
  }
};

template <typename Format>
void unpack_operands(std::byte* target, const std::byte* step, int64_t bytes) {
  for (const std::byte* end = step + bytes; step < end; step += Format::kStepBytes, target += 2 * kCacheLine) {
    FUSEDOPS_UNROLL
    for (int at = 0; at < 2 * kPanelVectors; ++at) {
      const int half = at / kPanelVectors, v = at % kPanelVectors;
      store_bits(target + at * sizeof(Vec), Format::operand(step + v * sizeof(Vec), half));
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
