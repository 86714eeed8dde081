// Argument checks. The wording matches fusedops/checker.py, and the tests hold both to it.
#pragma once

#include <initializer_list>
#include <sstream>
#include <stdexcept>
#include <string_view>

#include "bindings/tensors.h"

namespace fusedops {

using Dtypes = std::initializer_list<Dtype>;
using NamedTensors = std::initializer_list<std::pair<const char*, OptionalTensor>>;

inline constexpr Dtypes kFloatDtypes = {Dtype::kBFloat16, Dtype::kFloat16, Dtype::kFloat32};
inline constexpr Dtypes kIndexDtypes = {Dtype::kInt32, Dtype::kInt64};

// Print as [2, 3].
std::ostream& operator<<(std::ostream& stream, const Shape& shape);
std::ostream& operator<<(std::ostream& stream, const Tensor& tensor);

class Checker {
 public:
  // Every other tensor must be on the device of the op's first.
  Checker(const char* op, const char* first_name, const Tensor& first)
      : op_(op), first_name_(first_name), first_(first) {}

  // Raises ValueError, with the parts as its message, unless the condition holds.
  template <typename... Parts>
  void that(bool condition, const Parts&... parts) const {
    if (!condition) [[unlikely]] {
      fail<std::decay_t<const Parts>...>(parts...);
    }
  }

  // `layout` reads like "[B, Hq, D]".
  void rank(const char* name, const Tensor& tensor, int64_t rank, const char* layout) const;
  // `why` tells where the expected sizes come from.
  void shape(const char* name, const Tensor& tensor, const Shape& expected, const char* why) const;
  Dtype dtype(const char* name, torch::headeronly::ScalarType type, Dtypes allowed) const;
  void device(const char* name, const Tensor& tensor) const;
  // That it still has its memory, which FSDP and offloading take away by resizing the storage to 0.
  void storage(const char* name, const Tensor& tensor) const;
  // Every tensor has its dtype checked, so this checks its device and its storage too.
  Dtype dtype(const char* name, const Tensor& tensor, Dtypes allowed) const {
    device(name, tensor);
    storage(name, tensor);
    return dtype(name, tensor.scalar_type(), allowed);
  }
  Dtype out_dtype(OptionalScalarType type, Dtype absent) const {
    return type ? dtype("out_dtype", *type, kFloatDtypes) : absent;
  }

  // Both shape and dtype, for an argument that may be absent.
  void tensor(const char* name, const OptionalTensor& tensor, const Shape& expected, const char* why,
              Dtypes allowed) const;

  // That a tensor about to be written overlaps neither itself nor another.
  void writable(const char* name, const Tensor& tensor) const;
  void apart(const char* name, const Tensor& tensor, NamedTensors others) const;

  // That the offsets of `rows` sequences, on the CPU, rise from 0 to at most `tokens`.
  void starts(const char* name, const View& offsets, int64_t rows, int64_t tokens) const;

 private:
  template <typename... Parts>
  [[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) const {
    std::ostringstream message;
    ((message << op_ << ": ") << ... << parts);
    throw std::invalid_argument(message.str());
  }

  const char *op_, *first_name_;
  const Tensor& first_;
};

}  // namespace fusedops
