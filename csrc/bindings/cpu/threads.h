// See threads.cpp.
#pragma once

#include <functional>

namespace fusedops {

// Runs `kernels` on this thread, while torch's other threads stand by for their jobs in one parallel region.
void run_in_one_region(const std::function<void()>& kernels);

}  // namespace fusedops
