#include "bindings/checker.h"

#include <algorithm>

#include "bindings/overlap.h"

namespace fusedops {

std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  stream << '[';
  for (size_t d = 0; d < shape.size(); ++d) stream << (d ? ", " : "") << shape[d];
  return stream << ']';
}

std::ostream& operator<<(std::ostream& stream, const Tensor& tensor) { return stream << shape_of(tensor); }

void Checker::rank(const char* name, const Tensor& tensor, int64_t rank, const char* layout) const {
  that(tensor.dim() == rank, name, " must have shape ", layout, ", got ", tensor);
}

void Checker::shape(const char* name, const Tensor& tensor, const Shape& expected, const char* why) const {
  that(std::ranges::equal(tensor.sizes(), expected), name, " must have shape ", expected, " (", why, "), got ", tensor);
}

Dtype Checker::dtype(const char* name, torch::headeronly::ScalarType type, Dtypes allowed) const {
  const Dtype given = dtype_of(type);
  if (std::ranges::find(allowed, given) != allowed.end()) return given;
  std::string choices;
  for (const Dtype* choice = allowed.begin(); choice != allowed.end(); ++choice) {
    if (std::find(allowed.begin(), choice, *choice) != choice) continue;
    choices += (choices.empty() ? "" : " or ") + name_of(*choice);
  }
  fail(name, " must be ", choices, ", got ", name_of(type));
}

// An op reaches a GPU's kernel as soon as one of its tensors is there.
void Checker::device(const char* name, const Tensor& tensor) const {
  const auto place = [](const Tensor& t) { return t.is_cpu() ? -1 : t.get_device_index(); };
  if (place(tensor) == place(first_)) return;
  const auto spelled = [&](const Tensor& t) { return t.is_cpu() ? "cpu" : "cuda:" + std::to_string(place(t)); };
  fail(name, " must be on ", spelled(first_), " like ", first_name_, ", got ", spelled(tensor));
}

void Checker::storage(const char* name, const Tensor& tensor) const {
  if (tensor.numel() == 0) return;
  int64_t bytes, offset;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &bytes));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_offset(tensor.get(), &offset));
  const int64_t needed = (offset + extent_of(tensor.sizes(), tensor.strides())) * tensor.element_size();
  that(bytes >= needed, name, " must have ", needed, " bytes of storage, got ", bytes, "; it was freed or resized");
}

void Checker::tensor(const char* name, const OptionalTensor& tensor, const Shape& expected, const char* why,
                     Dtypes allowed) const {
  if (!tensor) return;
  shape(name, *tensor, expected, why);
  dtype(name, *tensor, allowed);
}

void Checker::writable(const char* name, const Tensor& tensor) const {
  if (!overlaps_itself(tensor)) return;
  fail(name, " must not overlap itself, got shape ", tensor, " with strides ", tensor.strides().vec());
}

void Checker::apart(const char* name, const Tensor& tensor, NamedTensors others) const {
  for (const auto& [other_name, other] : others) {
    that(!other || !overlaps(tensor, *other), name, " must not overlap ", other_name, ", but they share memory");
  }
}

void Checker::starts(const char* name, const View& offsets, int64_t rows, int64_t tokens) const {
  that(offsets.index(0) == 0, name, " must begin with 0, got ", offsets.index(0));
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t end = offsets.index(row + 1);
    that(end >= offsets.index(row) && end <= tokens, name, " must not decrease and must be from 0 to ", tokens,
         ", got ", end);
  }
}

}  // namespace fusedops
