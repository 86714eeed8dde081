// The kernels that only Hopper runs. They need the target sm_90a, so they are a library of their own.
#include "kernels_cuda/launch.h"
#include "kernels_cuda/tiles.h"

#include "kernels_cuda/sm90/gemm.h"

// Python finds this by its name, and hands its address to the main library's binding.
extern "C" __attribute__((visibility("default"))) void fusedops_hopper_gemm(const fusedops::gpu::HopperGemmParams& p,
                                                                            const fusedops::gpu::Queue& queue) {
  using namespace fusedops::gpu;
  visit_16_bit(p.gemm.x.dtype, [&]<typename T>() { hopper_gemm<T>(p, queue); });
}
