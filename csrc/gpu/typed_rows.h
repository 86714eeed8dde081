// The lean kernels' views of tensors: aligned octets of a dtype that is known at compile time, with 32-bit offsets.
#pragma once

#include <initializer_list>

#include "gpu/lean_launch.h"

namespace fusedops::gpu {

struct Float8 {};  // e4m3fn

// Eight elements of T (float, BFloat16, Float16 or Float8), as they lie in memory.
template <typename T>
using Stored =
    std::conditional_t<std::is_same_v<T, float>, Octet, std::conditional_t<std::is_same_v<T, Float8>, HalfWord, Word>>;

template <typename T>
FUSEDOPS_DEVICE Octet widened(const Stored<T>& stored) {
  if constexpr (std::is_same_v<T, float>) {
    return stored;
  } else if constexpr (std::is_same_v<T, Float8>) {
    return widen_word<Float16>(widen_float8<Float16, true>(stored.at[0], stored.at[1]));
  } else {
    return widen_word<T>(stored);
  }
}

template <typename T>
FUSEDOPS_DEVICE Stored<T> rounded(const Octet& values) {
  if constexpr (std::is_same_v<T, float>) {
    return values;
  } else if constexpr (std::is_same_v<T, Float8>) {
    const RawOctet codes = round_to_float8(values);
    return {{codes.at[0], codes.at[1]}};
  } else {
    return round_to_word<T>(values);
  }
}

// Whether a view with these leading sizes, and rows of `width`, can be a TypedRows.
inline bool has_lean_rows(const View& view, std::initializer_list<int64_t> sizes, int64_t width) {
  const int64_t octet_bytes = kOctet * size_of(view.dtype), alignment = smaller(octet_bytes, sizeof(Word));
  int64_t octets = width / kOctet;
  const int64_t* stride = view.byte_strides;
  for (const int64_t size : sizes) {
    if (size > 1 && *stride % octet_bytes != 0) return false;
    octets += (size - 1) * (*stride++ / octet_bytes);
  }
  return width % kOctet == 0 && reinterpret_cast<uintptr_t>(view.data) % alignment == 0 && octets <= INT_MAX;
}

// RoPE's table of cosines or sines for a batch of one, as a matrix with a row for each token.
inline View table_rows(const View& table) { return {table.data, table.dtype, {table.byte_strides[1]}}; }

template <typename T>
struct TypedRows {
  Stored<T>* data;
  uint32_t strides[3];  // In octets.

  TypedRows(const View& view) : data(reinterpret_cast<Stored<T>*>(view.data)) {
    for (int d = 0; d < 3; ++d) strides[d] = view.byte_strides[d] / sizeof(Stored<T>);
  }

  // Octet number `octet` of the row at [i, j, k].
  FUSEDOPS_DEVICE Stored<T>& at(uint32_t octet, uint32_t i = 0, uint32_t j = 0, uint32_t k = 0) const {
    return data[octet + i * strides[0] + j * strides[1] + k * strides[2]];
  }

  template <typename... Indices>
  FUSEDOPS_DEVICE Octet load(uint32_t octet, Indices... row) const {
    const Stored<T> stored = at(octet, row...);
    return widened<T>(stored);
  }
};

// Calls visit<T>() with the type for a 16-bit dtype.
template <typename Visit>
void visit_16_bit(Dtype dtype, Visit visit) {
  dtype == Dtype::kBFloat16 ? visit.template operator()<BFloat16>() : visit.template operator()<Float16>();
}

// Calls visit<float>() for fp32, and otherwise visit<T>().
template <typename T, typename Visit>
void visit_fp32_or(Dtype dtype, Visit visit) {
  dtype == Dtype::kFloat32 ? visit.template operator()<float>() : visit.template operator()<T>();
}

// The one 16-bit dtype among views that are otherwise fp32 or absent: bf16 if there is none, and kOther if both occur.
inline Dtype sole_16_bit_dtype(std::initializer_list<View> views) {
  bool has_bf16 = false, has_fp16 = false;
  for (const View& view : views) {
    has_bf16 |= view && view.dtype == Dtype::kBFloat16;
    has_fp16 |= view && view.dtype == Dtype::kFloat16;
  }
  return !has_fp16 ? Dtype::kBFloat16 : has_bf16 ? Dtype::kOther : Dtype::kFloat16;
}

}  // namespace fusedops::gpu
