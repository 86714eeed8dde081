// The quantisers of fusedops/weights/quantizers.py, which explains them. Each makes the same fp32 operations, so the
// bits are the same too. They take one group of each row of a strip, and give each value's code in a lane's low byte.

FUSEDOPS_INLINE Vec rounded(Vec v) { return (v + kRoundingShifter) - kRoundingShifter; }
FUSEDOPS_INLINE Words rounded_to_byte(Vec v) { return (Words)(v + kRoundingShifter); }
FUSEDOPS_INLINE Vec between(Vec v, Vec low, Vec high) { return min(max(v, low), high); }

// A divisor of 0 belongs to a group of zeros.
FUSEDOPS_INLINE Vec as_divisor(Vec v) { return v == 0 ? splat(1) : v; }

FUSEDOPS_INLINE Vec nearest_bf16(Vec v) {
  BFloat16 narrow[kLanes];
  store(narrow, v);
  return load(narrow);
}

struct Range {
  Vec low, high;

  FUSEDOPS_INLINE Vec peak() const { return max(abs(low), abs(high)); }
};

template <int Count>
FUSEDOPS_INLINE Range range_of(const Vec* x) {
  Range range = {x[0], x[0]};
  for (int i = 0; i < Count; i += 4) {
    range.low = min(range.low, min(min(x[i], x[i + 1]), min(x[i + 2], x[i + 3])));
    range.high = max(range.high, max(max(x[i], x[i + 1]), max(x[i + 2], x[i + 3])));
  }
  return range;
}

// Adds term(i) over a group in the order of PyTorch's `sum` on x86-64: into four vectors of eight lanes, then those
// vectors together, and then the lanes.
template <int Group, typename Term>
FUSEDOPS_INLINE Vec group_sum(const Term& term) {
  const auto down_runs = [&](int i) FUSEDOPS_INLINE_LAMBDA {
    Vec sum = term(i);
    for (int run = kRun; run < Group; run += kRun) sum += term(run + i);
    return sum;
  };
  Vec total = {};
  FUSEDOPS_NO_UNROLL
  for (int i = 0; i < 8; ++i) total += down_runs(i) + down_runs(i + 8) + down_runs(i + 16) + down_runs(i + 24);
  return total;
}

// Fits a scale to each rounding of a group by least squares, and keeps the one that leaves the least error.
template <int Group>
struct ScaleSearch {
  Vec relative[Group], best_fit = {}, best_gain = {};

  FUSEDOPS_INLINE ScaleSearch(const Vec* x, Vec peak) {
    for (int i = 0; i < Group; ++i) relative[i] = x[i] / as_divisor(peak);
  }

  FUSEDOPS_INLINE void try_rounding(Vec factor, Vec lowest, Vec highest) {
    Vec squares[2] = {};  // These are small integers, so their order does not matter.
    const Vec correlation = group_sum<Group>([&](int i) FUSEDOPS_INLINE_LAMBDA {
      const Vec code = rounded(between(relative[i] * factor, lowest, highest));
      std::swap(squares[0] += code * code, squares[1]);
      return code * relative[i];
    });
    const Vec fit = correlation / max(squares[0] + squares[1], splat(1)), gain = fit * correlation;
    best_fit = gain > best_gain ? fit : best_fit;
    best_gain = max(gain, best_gain);
  }
};

template <int Group>
void quantize_symmetric(int bits, const Vec* x, Words* codes, LineWriter& scales) {
  const int half = 1 << (bits - 1);
  const Vec lowest = splat(-half), highest = splat(half - 1);
  const auto [low, high] = range_of<Group>(x);
  const Vec peak = (high > -low ? high : low) + 0.0f;
  ScaleSearch<Group> search(x, peak);
  for (const double margin : {0.0, 1.0, 0.5, -0.4, -0.9}) search.try_rounding(splat(margin - half), lowest, highest);
  const Vec scale = nearest_bf16(search.best_fit * peak), divisor = as_divisor(scale);
  for (int i = 0; i < Group; ++i) codes[i] = rounded_to_byte(between(x[i] / divisor, lowest, highest)) + half;
  scales.put_16_bits((Words)scale >> 16);
}

template <int Group>
void quantize_uint4(const Vec* x, Words* codes, LineWriter& scales) {
  const Range range = range_of<Group>(x);
  const Vec peak = range.peak();
  const Vec low = min(range.low / as_divisor(peak), Vec{}), high = max(range.high / as_divisor(peak), Vec{});
  const Vec width = max(high - low, splat(1)), zero_point = rounded(-15 * low / width);
  const Vec lowest = -zero_point, highest = 15 - zero_point;
  ScaleSearch<Group> search(x, peak);
  // PyTorch divides a number by a tensor through the tensor's reciprocal.
  for (const float steps : {15.0f, 14.0f, 14.5f, 15.5f, 16.0f, 16.6f}) {
    search.try_rounding(1 / width * steps, lowest, highest);
  }
  const Vec scale = nearest_bf16(search.best_fit * peak), divisor = as_divisor(scale);
  const Words zero_code = rounded_to_byte(zero_point) & kZeroPointMask;
  for (int i = 0; i < Group; ++i) codes[i] = rounded_to_byte(between(x[i] / divisor, lowest, highest)) + zero_code;
  scales.put_32_bits((Words)scale | zero_code);
}

// Rounds a group to E2M1 under the scale with this biased exponent, and returns the squared error in its units.
inline Vec round_to_e2m1(const Vec* x, Ints exponent, Words* codes) {
  static constexpr float kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  const Vec reciprocal = (Vec)((254 - exponent) << 23);  // Exact, since the scale is a power of two.
  return group_sum<kRun>([&](int i) FUSEDOPS_INLINE_LAMBDA {
    const Vec units = abs(x[i]) * reciprocal;
    Ints code = (x[i] < 0) & 8;
    Vec nearest = {};
    FUSEDOPS_UNROLL
    for (int step = 1; step < 8; ++step) {
      const Ints is_above = units > (kMagnitudes[step - 1] + kMagnitudes[step]) / 2;
      code -= is_above;
      nearest += (Vec)(is_above & (Ints)splat(kMagnitudes[step] - kMagnitudes[step - 1]));
    }
    codes[i] = (Words)code;
    return (nearest - units) * (nearest - units);
  });
}

inline void quantize_mxfp4(const Vec* x, Words* codes, LineWriter& scales) {
  const Vec peak = range_of<kRun>(x).peak();
  const Ints standard = peak == 0 ? Ints{} + 124 : ((Ints)peak >> 23) - 2;
  const auto limited = [](Ints exponent) { return exponent < 1 ? 1 : exponent > 252 ? 252 : exponent; };
  const Ints fine = limited(standard), coarse = limited(standard + 1);
  Words coarse_codes[kRun];
  const Ints is_coarse = round_to_e2m1(x, coarse, coarse_codes) * 4 < round_to_e2m1(x, fine, codes);
  for (int i = 0; i < kRun; ++i) codes[i] = is_coarse ? coarse_codes[i] : codes[i];
  scales.put_16_bits((Words)(is_coarse ? coarse : fine) << 7);
}

// Reads a run, and sets bits of `faults` for any value that is not finite.
FUSEDOPS_INLINE void read_run(const StripReader& reader, Dtype dtype, Vec* x, Words& faults) {
  reader.floats(dtype, x);
  Words found = {};
  for (int i = 0; i < kRun; ++i) found |= (Words)(x[i] - x[i]);
  faults |= found;
}

// Writes a run of the codes that a quantiser gave.
FUSEDOPS_INLINE void put_low_bytes(LineWriter& out, Codes kind, const Words* codes) {
  Words quads[kQuads];
  for (int i = 0; i < kQuads; ++i) {
    const Words* const four = codes + 4 * i;
    quads[i] = (four[0] & 0xff) | (four[1] & 0xff) << 8 | (four[2] & 0xff) << 16 | four[3] << 24;
  }
  put_codes(out, kind, quads);
}

// The formats of fewer than 8 bits.
template <int Group>
bool quantize_by_group(const Params& p, int64_t first_row) {
  const FormatTraits traits = traits_of(p.format);
  Runs runs(p, first_row);
  LineWriter out(p, p.panels, traits.cpu_word_bytes, first_row);
  LineWriter scales(p, p.scales, size_of(p.scales.dtype), first_row);
  Words faults = {};
  for (int64_t input = 0; input < p.k; input += Group) {
    Vec x[Group];
    Words codes[Group];
    for (int i = 0; i < Group; i += kRun) read_run(runs.at(input + i), p.rows.dtype, x + i, faults);
    if (traits.codes == Codes::kMxfp4) {
      quantize_mxfp4(x, codes, scales);
    } else if (traits.codes == Codes::kUint4) {
      quantize_uint4<Group>(x, codes, scales);
    } else {
      quantize_symmetric<Group>(traits.bits, x, codes, scales);
    }
    const int inputs = std::min<int64_t>(Group, p.k - input);
    std::fill(codes + inputs, codes + Group, Words{} + code_of_zero(traits));
    for (int i = 0; i < inputs; i += kRun) put_low_bytes(out, traits.codes, codes + i);
  }
  return !any(faults);
}

// The 8-bit formats. The first pass finds each row's scale, and leaves the rows in the cache for the second.
inline bool quantize_by_row(const Params& p, int64_t first_row) {
  const FormatTraits traits = traits_of(p.format);
  const bool is_fp8 = traits.codes == Codes::kFloat8;
  Runs runs(p, first_row);
  Vec x[kRun], peak = {};
  Words codes[kRun], faults = {};
  for (int64_t input = 0; input < p.k; input += kRun) {
    read_run(runs.at(input), p.rows.dtype, x, faults);
    peak = max(peak, range_of<kRun>(x).peak());
  }
  const Vec scale = max(peak / (is_fp8 ? kFloat8Max : 127), splat(std::numeric_limits<float>::min()));
  LineWriter(p, p.scales, sizeof(float), first_row).put_32_bits((Words)scale);

  LineWriter out(p, p.panels, traits.cpu_word_bytes, first_row);
  for (int64_t input = 0; input < p.k; input += kRun) {
    runs.at(input).floats(p.rows.dtype, x);
    for (int i = 0; i < kRun; ++i) codes[i] = is_fp8 ? float8_codes(x[i] / scale) : rounded_to_byte(x[i] / scale);
    put_low_bytes(out, traits.codes, codes);
  }
  return !any(faults);
}
