#include "bindings/tensors.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

#include <algorithm>
#include <stdexcept>

#include "bindings/backend.h"

namespace fusedops {

namespace {

using torch::headeronly::ScalarType;

struct DtypeEntry {
  Dtype dtype;
  ScalarType type;
  const char* name;
  int32_t (*abi_code)();
};

// In the order of Dtype, then types that only appear in error messages.
constexpr DtypeEntry kDtypes[] = {
    {Dtype::kFloat32, ScalarType::Float, "float32", aoti_torch_dtype_float32},
    {Dtype::kBFloat16, ScalarType::BFloat16, "bfloat16", aoti_torch_dtype_bfloat16},
    {Dtype::kFloat16, ScalarType::Half, "float16", aoti_torch_dtype_float16},
    {Dtype::kFloat8, ScalarType::Float8_e4m3fn, "float8_e4m3fn", aoti_torch_dtype_float8_e4m3fn},
    {Dtype::kInt8, ScalarType::Char, "int8", aoti_torch_dtype_int8},
    {Dtype::kInt16, ScalarType::Short, "int16", aoti_torch_dtype_int16},
    {Dtype::kInt32, ScalarType::Int, "int32", aoti_torch_dtype_int32},
    {Dtype::kInt64, ScalarType::Long, "int64", aoti_torch_dtype_int64},
    {Dtype::kBool, ScalarType::Bool, "bool", aoti_torch_dtype_bool},
    {Dtype::kOther, ScalarType::Double, "float64", nullptr},
    {Dtype::kOther, ScalarType::Byte, "uint8", nullptr},
    {Dtype::kOther, ScalarType::Float8_e5m2, "float8_e5m2", nullptr},
};

const DtypeEntry* find_entry(ScalarType type) {
  const auto* entry = std::ranges::find(kDtypes, type, &DtypeEntry::type);
  return entry == std::end(kDtypes) ? nullptr : entry;
}

// A large output comes fresh from the operating system, and faulting it in 4 KiB at a time takes longer than
// the kernel that fills it.
void request_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = 2 << 20;
  const auto start = reinterpret_cast<int64_t>(data);
  const int64_t begin = round_up(start, kHugePage), end = (start + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace

Dtype dtype_of(ScalarType type) {
  const DtypeEntry* entry = find_entry(type);
  return entry ? entry->dtype : Dtype::kOther;
}

std::string name_of(Dtype dtype) { return kDtypes[static_cast<int>(dtype)].name; }

std::string name_of(ScalarType type) {
  const DtypeEntry* entry = find_entry(type);
  return entry ? entry->name : torch::headeronly::toString(type);
}

int64_t row_count(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  int64_t rows = 1;
  for (size_t d = 0; d + 1 < sizes.size(); ++d) rows *= sizes[d];
  return rows;
}

int64_t extent_of(torch::headeronly::IntHeaderOnlyArrayRef sizes, torch::headeronly::IntHeaderOnlyArrayRef strides) {
  int64_t extent = std::ranges::count(sizes, 0) == 0;
  for (size_t d = 0; extent > 0 && d < sizes.size(); ++d) extent += (sizes[d] - 1) * strides[d];
  return extent;
}

Tensor allocate(const Tensor& like, const Shape& shape, Dtype dtype, Shape strides) {
  if (strides.empty()) {
    strides.assign(shape.size(), 1);
    for (size_t d = shape.size(); d > 1; --d) strides[d - 2] = strides[d - 1] * std::max<int64_t>(shape[d - 1], 1);
  }
  int32_t device_type;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(like.get(), &device_type));
  const int32_t dtype_code = kDtypes[static_cast<int>(dtype)].abi_code(), device = like.get_device_index();
  const int64_t extent = extent_of(shape, strides);
  AtenTensorHandle handle;
  if (std::byte* const memory = recorded_memory(extent * size_of(dtype))) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_create_tensor_from_blob(memory, shape.size(), shape.data(), strides.data(), 0,
                                                              dtype_code, device_type, device, &handle));
    return Tensor(handle);
  }
  // The stable ABI drops the cause of a failure, but the sizes are good, so there is only one.
  if (aoti_torch_empty_strided(shape.size(), shape.data(), strides.data(), dtype_code, device_type, device, &handle)) {
    throw std::runtime_error("fusedops: out of memory for a tensor of " + std::to_string(extent * size_of(dtype)) +
                             " bytes");
  }
  Tensor tensor(handle);
  if (tensor.is_cpu()) request_huge_pages(tensor.data_ptr(), tensor.numel() * size_of(dtype));
  return tensor;
}

View view_of(const Tensor& tensor) {
  note_viewed(tensor);
  View view;
  view.data = tensor.numel() > 0 ? static_cast<std::byte*>(tensor.data_ptr()) : nullptr;
  view.dtype = dtype_of(tensor);
  const auto strides = tensor.strides();
  for (size_t d = 0; d < std::min(strides.size(), std::size(view.byte_strides)); ++d) {
    view.byte_strides[d] = strides[d] * size_of(view.dtype);
  }
  return view;
}

std::optional<View> rows_in_place(const Tensor& tensor) {
  View view = view_of(tensor);
  if (!view) return view;
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  if (sizes.back() > 1 && strides.back() != 1) return std::nullopt;

  int64_t row_stride = 0, rows = 1;
  for (size_t d = sizes.size() - 1; d-- > 0;) {
    if (sizes[d] == 1) continue;
    if (rows == 1) row_stride = strides[d];
    if (strides[d] != rows * row_stride) return std::nullopt;
    rows *= sizes[d];
  }
  return View{view.data, view.dtype, {row_stride * size_of(view.dtype), size_of(view.dtype)}};
}

const Tensor& Inputs::contiguous(const Tensor& tensor) {
  note_copied();
  return copies_.emplace_back(torch::stable::contiguous(tensor));
}

View Inputs::vectors(const Tensor& tensor) {
  return view_of(tensor.sizes().back() <= 1 || tensor.strides().back() == 1 ? tensor : contiguous(tensor));
}

View Inputs::flat(const Tensor& tensor) {
  const View view = view_of(tensor.is_contiguous() ? tensor : contiguous(tensor));
  return {view.data, view.dtype, {size_of(view.dtype)}};
}

View Inputs::rows(const Tensor& tensor) {
  const std::optional<View> view = rows_in_place(tensor);
  return view ? *view : *rows_in_place(contiguous(tensor));
}

}  // namespace fusedops
