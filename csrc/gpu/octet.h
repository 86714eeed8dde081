// A thread's unit of work is eight adjacent elements, of any dtype: one 16-byte access for 16-bit data. Where
// fewer are left in a row, or they are not aligned, it moves them one by one.
//
// `count` is how many elements are left. It may be above eight, or below zero. Missing ones read as zero.
#pragma once

#include "gpu/low_bit.h"

namespace fusedops::gpu {

constexpr int kOctet = 8;

struct alignas(16) Octet {
  float at[kOctet];
};

// Eight elements as they lie in memory, not yet widened. A load stalls only when its value is used, so kernels fetch
// all they need and then widen.
struct RawOctet {
  uint32_t at[kOctet];

  FUSEDOPS_DEVICE Word word(int i = 0) const { return {{at[4 * i], at[4 * i + 1], at[4 * i + 2], at[4 * i + 3]}}; }
};

FUSEDOPS_DEVICE RawOctet raw_of(const Word& word) { return {{word.at[0], word.at[1], word.at[2], word.at[3]}}; }

// This is not const, since that would put it in another address space than the tensors.
__device__ Word zeros;

// Loading zeros from memory, rather than skipping the load, needs no branch. Loads can then be issued far ahead.
FUSEDOPS_DEVICE const std::byte* or_zeros(const std::byte* source, bool present) {
  return present ? source : reinterpret_cast<const std::byte*>(&zeros);
}

// The bytes of one vector access. An fp32 octet takes two of them.
template <typename Element>
using OctetAccess = std::conditional_t<sizeof(Element) == 1, HalfWord, Word>;

template <typename Element>
FUSEDOPS_DEVICE bool is_whole(const std::byte* data, int64_t count) {
  return count >= kOctet && reinterpret_cast<uintptr_t>(data) % sizeof(OctetAccess<Element>) == 0;
}

template <typename Element>
FUSEDOPS_DEVICE RawOctet gather_as(const std::byte* source, int64_t byte_stride, int64_t count) {
  constexpr int kPerRegister = 4 / sizeof(Element);
  const int present = clamped(count, 0, kOctet);
  RawOctet raw = {};
  FUSEDOPS_UNROLL
  for (int i = 0; i < kOctet; ++i) {
    const uint32_t element = i < present ? *reinterpret_cast<const Element*>(source + i * byte_stride) : 0;
    raw.at[i / kPerRegister] |= element << i % kPerRegister * 8 * sizeof(Element);
  }
  return raw;
}

template <typename Element>
FUSEDOPS_DEVICE RawOctet fetch_as(const std::byte* source, int64_t count) {
  if (!is_whole<Element>(source, count)) return gather_as<Element>(source, sizeof(Element), count);
  if constexpr (sizeof(Element) == 1) {
    const HalfWord bytes = *reinterpret_cast<const HalfWord*>(source);
    return {{bytes.at[0], bytes.at[1]}};
  } else {
    const Word first = load_word(source), second = sizeof(Element) == 4 ? load_word(source + sizeof(Word)) : Word{};
    return {
        {first.at[0], first.at[1], first.at[2], first.at[3], second.at[0], second.at[1], second.at[2], second.at[3]}};
  }
}

template <typename Element>
FUSEDOPS_DEVICE void put_as(std::byte* target, const RawOctet& raw, int64_t count) {
  constexpr int kPerRegister = 4 / sizeof(Element);
  if (!is_whole<Element>(target, count)) {
    const int present = clamped(count, 0, kOctet);
    FUSEDOPS_UNROLL
    for (int i = 0; i < kOctet; ++i) {
      if (i < present) {
        reinterpret_cast<Element*>(target)[i] = raw.at[i / kPerRegister] >> i % kPerRegister * 8 * sizeof(Element);
      }
    }
  } else if constexpr (sizeof(Element) == 1) {
    *reinterpret_cast<HalfWord*>(target) = {{raw.at[0], raw.at[1]}};
  } else {
    reinterpret_cast<Word*>(target)[0] = raw.word(0);
    if (sizeof(Element) == 4) reinterpret_cast<Word*>(target)[1] = raw.word(1);
  }
}

// The dtypes that a load or store must handle. Most callers never see 8-bit data, and leaving it out makes their code
// smaller.
enum Dtypes { kFloats, kAnyDtype };

template <Dtypes Allowed = kFloats>
FUSEDOPS_DEVICE RawOctet fetch(Span source, int64_t count) {
  if (Allowed == kAnyDtype && size_of(source.dtype) == 1) return fetch_as<uint8_t>(source.data, count);
  return source.dtype == Dtype::kFloat32 ? fetch_as<uint32_t>(source.data, count)
                                         : fetch_as<uint16_t>(source.data, count);
}

template <Dtypes Allowed = kFloats>
FUSEDOPS_DEVICE void put(Span target, const RawOctet& raw, int64_t count) {
  if (Allowed == kAnyDtype && size_of(target.dtype) == 1) return put_as<uint8_t>(target.data, raw, count);
  target.dtype == Dtype::kFloat32 ? put_as<uint32_t>(target.data, raw, count)
                                  : put_as<uint16_t>(target.data, raw, count);
}

template <typename T>
FUSEDOPS_DEVICE Octet widen_word(const Word& word) {
  Octet values;
  FUSEDOPS_UNROLL
  for (int i = 0; i < kOctet; ++i) {
    const uint16_t bits = word.at[i / 2] >> i % 2 * 16;
    values.at[i] = kIsBFloat16<T> ? bit_cast<float>(uint32_t{bits} << 16) : widen_float16(bits);
  }
  return values;
}

template <typename T>
FUSEDOPS_DEVICE Word round_to_word(const Octet& values) {
  Word word;
  FUSEDOPS_UNROLL
  for (int i = 0; i < 4; ++i) word.at[i] = round_pair<T>(values.at[2 * i], values.at[2 * i + 1]);
  return word;
}

template <Dtypes Allowed = kFloats>
FUSEDOPS_DEVICE Octet widen(const RawOctet& raw, Dtype dtype) {
  if (dtype == Dtype::kFloat32) return bit_cast<Octet>(raw);
  if (dtype == Dtype::kBFloat16) return widen_word<BFloat16>(raw.word());
  Word halves = raw.word();
  if (Allowed == kAnyDtype && dtype == Dtype::kFloat8) halves = widen_float8<Float16, true>(raw.at[0], raw.at[1]);
  if (Allowed == kAnyDtype && dtype == Dtype::kInt8) halves = widen_int8<Float16>(raw.at[0], raw.at[1]);
  return widen_word<Float16>(halves);
}

FUSEDOPS_DEVICE RawOctet round_to_float8(const Octet& values) {
  RawOctet raw = {};
  FUSEDOPS_UNROLL
  for (int i = 0; i < 4; ++i) {
    raw.at[i / 2] |= round_pair_to_float8(values.at[2 * i], values.at[2 * i + 1]) << i % 2 * 16;
  }
  return raw;
}

template <Dtypes Allowed = kFloats>
FUSEDOPS_DEVICE RawOctet narrow(const Octet& values, Dtype dtype) {
  if (Allowed == kAnyDtype && dtype == Dtype::kFloat8) return round_to_float8(values);
  if (dtype == Dtype::kFloat32) return bit_cast<RawOctet>(values);
  return raw_of(dtype == Dtype::kBFloat16 ? round_to_word<BFloat16>(values) : round_to_word<Float16>(values));
}

template <Dtypes Allowed = kFloats>
FUSEDOPS_DEVICE Octet load(Span source, int64_t count) {
  return widen<Allowed>(fetch<Allowed>(source, count), source.dtype);
}

template <Dtypes Allowed = kFloats>
FUSEDOPS_DEVICE void store(Span target, const Octet& values, int64_t count) {
  put<Allowed>(target, narrow<Allowed>(values, target.dtype), count);
}

// The octet whose element i is element(i).
template <typename Element>
FUSEDOPS_DEVICE Octet octet_of(Element element) {
  Octet values;
  FUSEDOPS_UNROLL
  for (int i = 0; i < kOctet; ++i) values.at[i] = element(i);
  return values;
}

FUSEDOPS_DEVICE Octet operator+(const Octet& a, const Octet& b) {
  return octet_of([&](int i) { return a.at[i] + b.at[i]; });
}

FUSEDOPS_DEVICE Octet operator*(const Octet& a, const Octet& b) {
  return octet_of([&](int i) { return a.at[i] * b.at[i]; });
}

FUSEDOPS_DEVICE Octet operator*(const Octet& a, float factor) {
  return octet_of([&](int i) { return a.at[i] * factor; });
}

FUSEDOPS_DEVICE Octet operator/(const Octet& a, float divisor) {
  return octet_of([&](int i) { return a.at[i] / divisor; });
}

FUSEDOPS_DEVICE float dot(const Octet& a, const Octet& b) {
  float sum = 0;
  FUSEDOPS_UNROLL
  for (int i = 0; i < kOctet; ++i) sum += a.at[i] * b.at[i];
  return sum;
}

// The quotient needs no slow path, but the exponential stays exact, since its error would grow with the gate.
FUSEDOPS_DEVICE float fast_silu(float gate) { return fast_divide(gate, 1 + exp(-gate)); }

FUSEDOPS_DEVICE float fast_gated(const Gating& gating, float gate, float up) {
  const float g = smaller(gate, gating.clamp), u = clamped(up, -gating.clamp, gating.clamp);
  return fast_divide(g, 1 + exp(-gating.activation.logit(g))) * (u + gating.activation.up_offset);
}

// Element `feature` of each of eight words: a row of their transpose, for a sum that runs across rows in memory.
FUSEDOPS_DEVICE Word column_of(const Word (&words)[kOctet], int feature) {
  Word column;
  FUSEDOPS_UNROLL
  for (int i = 0; i < 4; ++i) {
    const uint32_t first = words[2 * i].at[feature / 2], second = words[2 * i + 1].at[feature / 2];
    column.at[i] = feature % 2 ? pick_bytes<0x7632>(first, second) : pick_bytes<0x5410>(first, second);
  }
  return column;
}

// Whether rows of this many elements can be read entirely by aligned vector accesses.
inline bool has_whole_octets(const View& view, int dimensions, int64_t width) {
  int64_t bits = reinterpret_cast<uintptr_t>(view.data);
  for (int d = 0; d < dimensions; ++d) bits |= view.byte_strides[d];
  return width % kOctet == 0 && bits % (kOctet * size_of(view.dtype)) == 0;
}

}  // namespace fusedops::gpu
