// Tensors as kernels see them, and the arithmetic on their sizes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#if defined(__CUDACC__) || defined(__HIP__)
#define FUSEDOPS_HOST_DEVICE __attribute__((host, device))
#else
#define FUSEDOPS_HOST_DEVICE
#endif

namespace fusedops {

enum class Dtype { kFloat32, kBFloat16, kFloat16, kFloat8, kInt8, kInt16, kInt32, kInt64, kBool, kOther };

constexpr int64_t size_of(Dtype dtype) {
  switch (dtype) {
    case Dtype::kInt64: return 8;
    case Dtype::kFloat32:
    case Dtype::kInt32: return 4;
    case Dtype::kBFloat16:
    case Dtype::kFloat16:
    case Dtype::kInt16: return 2;
    default: return 1;
  }
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// By value, since device code cannot refer to a constant of the host's. A NaN in `a` comes through.
template <typename T>
constexpr T smaller(T a, std::type_identity_t<T> b) {
  return a > b ? b : a;
}

template <typename T>
constexpr T larger(T a, std::type_identity_t<T> b) {
  return a < b ? b : a;
}

template <typename T>
constexpr T clamped(T value, std::type_identity_t<T> low, std::type_identity_t<T> high) {
  return larger(smaller(value, high), low);
}

// Adjacent elements of one dtype.
struct Span {
  std::byte* data;
  Dtype dtype;

  constexpr Span operator+(int64_t elements) const { return {data + elements * size_of(dtype), dtype}; }
};

// A strided tensor. It is false when the argument is absent or has no elements.
struct View {
  std::byte* data = nullptr;
  Dtype dtype = Dtype::kOther;
  int64_t byte_strides[3] = {};  // A fourth dimension is always contiguous.

  constexpr explicit operator bool() const { return data != nullptr; }

  constexpr int64_t offset(int64_t i, int64_t j, int64_t k) const {
    return i * byte_strides[0] + j * byte_strides[1] + k * byte_strides[2];
  }

  constexpr Span at(int64_t i = 0, int64_t j = 0, int64_t k = 0) const { return {data + offset(i, j, k), dtype}; }

  template <typename T>
  FUSEDOPS_HOST_DEVICE T& get(int64_t i = 0, int64_t j = 0) const {
    return *reinterpret_cast<T*>(at(i, j).data);
  }

  FUSEDOPS_HOST_DEVICE int64_t index(int64_t i, int64_t j = 0) const {
    return dtype == Dtype::kInt64 ? get<int64_t>(i, j) : get<int32_t>(i, j);
  }

  FUSEDOPS_HOST_DEVICE float scalar_or(float absent) const { return data ? get<float>() : absent; }
};

// Consecutive tokens of a batch.
struct QuerySpan {
  int64_t first, count;
};

}  // namespace fusedops
