// Between torch's tensors and the kernels' views.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "params.h"

namespace fusedops {

using Tensor = torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using OptionalScalarType = std::optional<torch::headeronly::ScalarType>;
using Shape = std::vector<int64_t>;

Dtype dtype_of(torch::headeronly::ScalarType type);
inline Dtype dtype_of(const Tensor& tensor) { return dtype_of(tensor.scalar_type()); }

// As Python prints them.
std::string name_of(Dtype dtype);
std::string name_of(torch::headeronly::ScalarType type);

inline Shape shape_of(const Tensor& tensor) { return tensor.sizes().vec(); }

inline Shape with_last(Shape shape, int64_t size) {
  shape.back() = size;
  return shape;
}

// The product of all sizes but the last.
int64_t row_count(const Tensor& tensor);

// The elements from a tensor's first to its last.
int64_t extent_of(torch::headeronly::IntHeaderOnlyArrayRef sizes, torch::headeronly::IntHeaderOnlyArrayRef strides);

// Uninitialised and on the device of `like`. Without `strides`, contiguous.
Tensor allocate(const Tensor& like, const Shape& shape, Dtype dtype, Shape strides = {});

// The tensor as it lies. Kernels take any strides in views of indices, scales, masks and plain weights.
View view_of(const Tensor& tensor);
inline View view_of(const OptionalTensor& tensor) { return tensor ? view_of(*tensor) : View{}; }

// The tensor as [rows, last dimension], if one stride separates its rows and their elements are adjacent.
std::optional<View> rows_in_place(const Tensor& tensor);

// Views of inputs whose last dimension a kernel reads as vectors. Where strides rule that out, the view is
// of a contiguous copy, which lives as long as this object.
class Inputs {
 public:
  View vectors(const Tensor& tensor);
  View rows(const Tensor& tensor);
  View flat(const Tensor& tensor);  // All its elements, as one dimension.
  View vectors(const OptionalTensor& tensor) { return tensor ? vectors(*tensor) : View{}; }
  View rows(const OptionalTensor& tensor) { return tensor ? rows(*tensor) : View{}; }

 private:
  const Tensor& contiguous(const Tensor& tensor);

  std::vector<Tensor> copies_;
};

}  // namespace fusedops
