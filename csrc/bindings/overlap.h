// Whether tensors share memory. The answers are exact, so interleaved views of one buffer count as apart.
#pragma once

#include "bindings/tensors.h"

namespace fusedops {

bool overlaps(const Tensor& a, const Tensor& b);
bool overlaps_itself(const Tensor& tensor);

}  // namespace fusedops
