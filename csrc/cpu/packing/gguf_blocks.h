// Takes apart the blocks of GGUF's types, as fusedops/checkpoints/gguf/blocks.py does. See ScaleLines for what their
// scales become.

// Where the parts of a strip's blocks go.
struct BlockWriter {
  LineWriter codes, lines;
  Words faults = {};

  // An fp16 scale or offset, in the low bits of each lane.
  FUSEDOPS_INLINE void put_float(Words bits) {
    faults |= (Words)((bits & 0x7c00) == 0x7c00);
    lines.put_16_bits(bits);
  }
};

// The field of so many bits, at this place in each byte.
FUSEDOPS_INLINE Words byte_fields(Words quad, int place, int bits) {
  return quad >> place & each_byte((1 << bits) - 1);
}

// In 16 bytes, the low nibbles come first and then the high ones.
FUSEDOPS_INLINE void read_nibbles(const StripReader& bytes, Words* quads) {
  Words pairs[4];
  bytes.words(4, pairs);
  for (int i = 0; i < 4; ++i) quads[i] = byte_fields(pairs[i], 0, 4), quads[4 + i] = byte_fields(pairs[i], 4, 4);
}

// The types with 32 inputs to a block: a scale, any offset, any fifth bits, and the codes.
inline void split_small_block(const FormatTraits& traits, StripReader block, BlockWriter& out) {
  for (int i = 0; i < 1 + traits.lines.offsets; ++i, block = block + 2) out.put_float(block.field<uint16_t>());
  Words quads[kQuads];
  if (traits.bits == 8) {
    block.words(kQuads, quads);
  } else if (traits.bits == 4) {
    read_nibbles(block, quads);
  } else {
    const Words fifth_bits = block.field<uint32_t>();
    read_nibbles(block + 4, quads);
    for (int i = 0; i < kQuads; ++i) {
      const Words four = fifth_bits >> 4 * i & 15;
      quads[i] |= (four << 4 | four << 11 | four << 18 | four << 25) & each_byte(16);
    }
  }
  put_codes(out.codes, traits.codes, quads);
}

// Q4_K and Q5_K. Twelve bytes hold eight scales and eight minimums of six bits. A minimum is taken off, so the float
// that multiplies it is negated.
template <bool HasFifthBits>
void split_k_block(const FormatTraits&, StripReader block, BlockWriter& out) {
  Words head[4], fifth_bits[kQuads];
  block.words(4, head);
  out.put_float(head[0]);
  out.put_float(head[0] >> 16 ^ 0x8000);
  const auto last_four = [&](Words first_four, int place) {
    return byte_fields(head[3], place, 4) | byte_fields(first_four, 6, 2) << 4;
  };
  const Words scales[] = {byte_fields(head[1], 0, 6), last_four(head[1], 0)};
  const Words minimums[] = {byte_fields(head[2], 0, 6), last_four(head[2], 4)};
  for (int run = 0; run < 8; ++run) {
    const int place = run % 4 * 8;
    out.lines.put_16_bits((scales[run / 4] >> place & 0xff) | minimums[run / 4] >> place << 8);
  }

  if (HasFifthBits) (block + 16).words(kQuads, fifth_bits);
  for (int pair = 0; pair < 4; ++pair) {
    Words nibbles[kQuads], quads[kQuads];
    (block + (HasFifthBits ? 48 : 16) + 32 * pair).words(kQuads, nibbles);
    for (int half = 0; half < 2; ++half) {
      FUSEDOPS_UNROLL
      for (int i = 0; i < kQuads; ++i) {
        quads[i] = byte_fields(nibbles[i], 4 * half, 4);
        if (HasFifthBits) quads[i] |= byte_fields(fifth_bits[i], 2 * pair + half, 1) << 4;
      }
      put_codes(out.codes, HasFifthBits ? Codes::kInt5 : Codes::kInt4, quads);
    }
  }
}

// 128 bytes of nibbles, 64 of the two higher bits, 16 multipliers, and the scale.
inline void split_q6_k_block(const FormatTraits&, StripReader block, BlockWriter& out) {
  Words multipliers[4];
  out.put_float((block + 208).field<uint16_t>());
  (block + 192).words(4, multipliers);
  for (const Words& four : multipliers) out.lines.put_16_bits(four), out.lines.put_16_bits(four >> 16);

  for (int half = 0; half < 2; ++half) {
    Words low[2 * kQuads], high[kQuads], quads[kQuads];
    (block + 64 * half).words(2 * kQuads, low);
    (block + 128 + 32 * half).words(kQuads, high);
    for (int run = 0; run < 4; ++run) {
      FUSEDOPS_UNROLL
      for (int i = 0; i < kQuads; ++i) {
        quads[i] = byte_fields(low[run % 2 * kQuads + i], run / 2 * 4, 4) | byte_fields(high[i], 2 * run, 2) << 4;
      }
      put_codes(out.codes, Codes::kInt6, quads);
    }
  }
}

// The scale, the two high bits of eight multipliers, their four low bits, and the codes.
inline void split_iq4_xs_block(const FormatTraits&, StripReader block, BlockWriter& out) {
  out.put_float(block.field<uint16_t>());
  const Words high = (block + 2).field<uint16_t>(), low = (block + 4).field<uint32_t>();
  for (int run = 0; run < 8; ++run) {
    Words quads[kQuads];
    out.lines.put_16_bits((((low >> 4 * run & 15) | (high >> 2 * run & 3) << 4) - 32) & 0xff);
    read_nibbles(block + 8 + 16 * run, quads);
    put_codes(out.codes, Codes::kIq4, quads);
  }
}

struct BlockType {
  int64_t bytes;
  void (*split)(const FormatTraits&, StripReader, BlockWriter&);
};

inline BlockType block_type(WeightFormat format) {
  const FormatTraits traits = traits_of(format);
  if (format == WeightFormat::kQ4_K) return {144, split_k_block<false>};
  if (format == WeightFormat::kQ5_K) return {176, split_k_block<true>};
  if (format == WeightFormat::kQ6_K) return {210, split_q6_k_block};
  if (format == WeightFormat::kIq4Xs) return {136, split_iq4_xs_block};
  return {2 * traits.lines.per_group(kRun) + kRun * traits.bits / 8, split_small_block};
}

inline bool pack_strip_of_blocks(const Params& p, int64_t first_row) {
  const FormatTraits traits = traits_of(p.format);
  const BlockType type = block_type(p.format);
  const StripReader rows = StripReader::of(p, first_row);
  BlockWriter out = {{p, p.panels, traits.cpu_word_bytes, first_row}, {p, p.scales, sizeof(Float16), first_row}};
  for (int64_t block = 0; block < p.k / p.group; ++block) type.split(traits, rows + block * type.bytes, out);
  return !any(out.faults);
}
