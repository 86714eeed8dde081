// Two elements coincide when a sum of strides, each taken a bounded number of times, hits a target.
#include "bindings/overlap.h"

#include <algorithm>
#include <span>

namespace fusedops {

namespace {

// Stands for stride * i, for any i from 0 to count.
struct Term {
  int64_t stride, count;
};

int64_t reach(std::span<const Term> terms) {
  int64_t total = 0;
  for (const Term& term : terms) total += term.stride * term.count;
  return total;
}

// Tries each multiple of the largest stride that leaves the others a chance. Views made by slicing and
// permuting leave one or two.
bool search(std::span<const Term> terms, int64_t low, int64_t high) {
  if (high < 0 || low > reach(terms)) return false;
  if (terms.empty()) return true;
  const auto [stride, count] = terms.front();
  const std::span<const Term> rest = terms.subspan(1);
  const int64_t first = ceil_div(std::max<int64_t>(low - reach(rest), 0), stride);
  for (int64_t i = first; i <= std::min(count, high / stride); ++i) {
    if (search(rest, low - i * stride, high - i * stride)) return true;
  }
  return false;
}

// Whether some choice of the terms sums to a value from low to high.
bool can_sum_to(std::vector<Term> terms, int64_t low, int64_t high) {
  if (high < 0 || low > reach(terms)) return false;
  std::ranges::sort(terms, std::greater<>(), &Term::stride);
  std::vector<Term> merged;
  for (const Term& term : terms) {
    if (term.stride == 0 || term.count == 0) continue;
    if (merged.empty() || merged.back().stride != term.stride) merged.push_back({term.stride, 0});
    merged.back().count += term.count;
  }
  return search(merged, low, high);
}

std::vector<Term> byte_terms(const Tensor& tensor) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  const int64_t element = tensor.element_size();
  std::vector<Term> terms(sizes.size());
  for (size_t d = 0; d < terms.size(); ++d) terms[d] = {strides[d] * element, sizes[d] - 1};
  return terms;
}

}  // namespace

bool overlaps(const Tensor& a, const Tensor& b) {
  if (a.numel() == 0 || b.numel() == 0) return false;
  // Counting b's elements from its last turns the difference of two offsets into a sum.
  std::vector<Term> terms = byte_terms(b);
  const int64_t distance =
      reinterpret_cast<int64_t>(b.data_ptr()) + reach(terms) - reinterpret_cast<int64_t>(a.data_ptr());
  for (const Term& term : byte_terms(a)) terms.push_back(term);
  return can_sum_to(std::move(terms), distance - (a.element_size() - 1), distance + (b.element_size() - 1));
}

bool overlaps_itself(const Tensor& tensor) {
  if (tensor.numel() == 0 || tensor.is_contiguous()) return false;
  const std::vector<Term> dims = byte_terms(tensor);
  for (size_t d = 0; d < dims.size(); ++d) {
    if (dims[d].count == 0) continue;
    // Two indices that first differ at d: by 1 to count there, and by -count to count in each later one.
    std::vector<Term> terms = {{dims[d].stride, dims[d].count - 1}};
    for (size_t later = d + 1; later < dims.size(); ++later) {
      terms.push_back({dims[later].stride, 2 * dims[later].count});
    }
    const int64_t target = reach(std::span(dims).subspan(d + 1)) - dims[d].stride;
    if (can_sum_to(std::move(terms), target, target)) return true;
  }
  return false;
}

}  // namespace fusedops
