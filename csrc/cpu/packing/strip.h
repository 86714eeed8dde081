// A strip is four adjacent rows of a panel, with one row in each lane of a vector. Rows are transposed as they are
// read. After that nothing crosses lanes, and each vector that is stored is a part of one of the panel's lines.

constexpr int kRun = kDepthAlignment;  // The inputs whose codes are packed together.
constexpr int kQuads = kRun / 4;       // A quad is four adjacent one-byte codes of each row, in one Words.

constexpr uint32_t each_byte(uint32_t byte) { return byte * 0x01010101; }

template <typename Vector>
FUSEDOPS_INLINE void transpose(Vector a, Vector b, Vector c, Vector d, Vector* out) {
  const Vector ab01 = __builtin_shufflevector(a, b, 0, 4, 1, 5), ab23 = __builtin_shufflevector(a, b, 2, 6, 3, 7);
  const Vector cd01 = __builtin_shufflevector(c, d, 0, 4, 1, 5), cd23 = __builtin_shufflevector(c, d, 2, 6, 3, 7);
  out[0] = __builtin_shufflevector(ab01, cd01, 0, 1, 4, 5), out[1] = __builtin_shufflevector(ab01, cd01, 2, 3, 6, 7);
  out[2] = __builtin_shufflevector(ab23, cd23, 0, 1, 4, 5), out[3] = __builtin_shufflevector(ab23, cd23, 2, 3, 6, 7);
}

FUSEDOPS_INLINE bool any(Words bits) { return bits[0] | bits[1] | bits[2] | bits[3]; }

// Reads the strip's rows.
struct StripReader {
  const std::byte* rows[kLanes];

  // Rows past the last one repeat it, and the writer drops them.
  static StripReader of(const Params& p, int64_t first_row) {
    StripReader reader;
    for (int i = 0; i < kLanes; ++i) reader.rows[i] = p.rows.at(std::min(first_row + i, p.n - 1)).data;
    return reader;
  }

  FUSEDOPS_INLINE StripReader operator+(int64_t bytes) const {
    return {{rows[0] + bytes, rows[1] + bytes, rows[2] + bytes, rows[3] + bytes}};
  }

  // One integer of each row.
  template <typename T>
  FUSEDOPS_INLINE Words field() const {
    return Words{load_bits<T>(rows[0]), load_bits<T>(rows[1]), load_bits<T>(rows[2]), load_bits<T>(rows[3])};
  }

  // `count` is a multiple of four.
  FUSEDOPS_INLINE void words(int count, Words* out) const {
    FUSEDOPS_UNROLL
    for (int i = 0; i < count; i += kLanes) {
      const auto row = [&](int lane) { return load_bits<Words>(rows[lane] + 4 * i); };
      transpose(row(0), row(1), row(2), row(3), out + i);
    }
  }

  // A run of floats, widened to fp32.
  FUSEDOPS_INLINE void floats(Dtype dtype, Vec* out) const {
    Words bits[kRun];
    if (dtype == Dtype::kFloat32) {
      words(kRun, bits);
      for (int i = 0; i < kRun; ++i) out[i] = (Vec)bits[i];
    } else if (dtype == Dtype::kBFloat16) {
      words(kRun / 2, bits);
      for (int i = 0; i < kRun / 2; ++i) out[2 * i] = (Vec)(bits[i] << 16), out[2 * i + 1] = (Vec)(bits[i] & ~0xffffu);
    } else {
      for (int i = 0; i < kRun; i += kLanes) {
        const auto row = [&](int lane) { return load(reinterpret_cast<const Float16*>(rows[lane]) + i); };
        transpose(row(0), row(1), row(2), row(3), out + i);
      }
    }
  }
};

// Gives a reader for each run of a strip's elements. Past the end of the rows, it reads zeros.
class Runs {
 public:
  Runs(const Params& p, int64_t first_row)
      : reader_(StripReader::of(p, first_row)), size_(size_of(p.rows.dtype)), k_(p.k) {}

  FUSEDOPS_INLINE StripReader at(int64_t input) { return input + kRun <= k_ ? reader_ + input * size_ : padded(input); }

 private:
  StripReader padded(int64_t input) {
    std::memset(padding_, 0, sizeof padding_);
    for (int i = 0; i < kLanes && input < k_; ++i) {
      std::memcpy(padding_[i], reader_.rows[i] + input * size_, (k_ - input) * size_);
    }
    return {{padding_[0], padding_[1], padding_[2], padding_[3]}};
  }

  const StripReader reader_;
  const int64_t size_, k_;
  alignas(Vec) std::byte padding_[kLanes][kRun * sizeof(float)];
};

// Writes the strip's part of one line after another, of a panel's words or of its scales. Rows past the last get zeros.
class LineWriter {
 public:
  LineWriter(const Params& p, const View& lines, int entry_bytes, int64_t first_row)
      : next_(lines.at(first_row / kPanelWidth).data + first_row % kPanelWidth * entry_bytes),
        is_row_((Words)(lane_numbers() < static_cast<int32_t>(std::min(p.n - first_row, kPanelWidth)))) {}

  FUSEDOPS_INLINE void put_32_bits(Words entries) {
    store_bits(next_, entries & is_row_);
    next_ += 4 * kPanelWidth;
  }

  FUSEDOPS_INLINE void put_16_bits(Words entries) {
    store_16_bits(next_, entries & is_row_ & 0xffff);
    next_ += 2 * kPanelWidth;
  }

 private:
  std::byte* next_;
  const Words is_row_;
};

// Four inputs to a word, the first two in the low bytes of its halves.
FUSEDOPS_INLINE Words with_middle_swapped(Words quad) {
  return (quad & 0xff0000ff) | (quad >> 8 & 0xff00) | (quad << 8 & 0xff0000);
}

// Writes a run of 4- to 8-bit codes in the layout that gemm/integer_formats.h reads. Those of fewer than 8 bits count
// from 0.
FUSEDOPS_INLINE void put_codes(LineWriter& out, Codes codes, const Words* quads) {
  constexpr uint32_t kNibbles = each_byte(15);
  switch (codes) {
    case Codes::kInt4:
    case Codes::kUint4:
    case Codes::kMxfp4:
      for (int i = 0; i < kQuads; i += 2) out.put_32_bits(quads[i] | quads[i + 1] << 4);
      return;
    case Codes::kIq4:
      for (int i = 0; i < kQuads; i += 2) out.put_32_bits(with_middle_swapped(quads[i] | quads[i + 1] << 4));
      return;
    case Codes::kInt5: {  // This and the next hold their codes negated, which flips every bit.
      Words fifth_bits = {};
      for (int i = 0; i < kQuads; i += 2) out.put_32_bits(~((quads[i] & kNibbles) | (quads[i + 1] & kNibbles) << 4));
      for (int i = 0; i < kQuads; ++i) fifth_bits |= (quads[i] >> 4 & each_byte(1)) << i;
      return out.put_32_bits(~fifth_bits);
    }
    case Codes::kInt6:
      for (const Words* four = quads; four < quads + kQuads; four += 4) {
        FUSEDOPS_UNROLL
        for (int i = 0; i < 3; ++i) out.put_32_bits(~(four[i] | (four[3] >> 2 * i & each_byte(3)) << 6));
      }
      return;
    case Codes::kInt8:
      for (int i = 0; i < kQuads; ++i) out.put_32_bits(with_middle_swapped(quads[i]));
      return;
    case Codes::kFloat8:
      for (int i = 0; i < kQuads; ++i) out.put_16_bits(quads[i]), out.put_16_bits(quads[i] >> 16);
      return;
    case Codes::kNone:
    case Codes::kBFloat16:
    case Codes::kFloat16:
    case Codes::kFloat32: return;
  }
}

// The code that stands for the value 0. Signed values of fewer than 8 bits are stored plus this.
constexpr uint32_t code_of_zero(const FormatTraits& traits) {
  const bool is_signed = traits.codes == Codes::kInt4 || traits.codes == Codes::kInt5 || traits.codes == Codes::kInt6;
  return is_signed && !traits.lines.offsets ? 1 << (traits.bits - 1) : 0;
}
