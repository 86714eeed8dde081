// Some of the kernels that have the fewest registers to spare, for the targets that CI does not compile in full.
#ifdef __HIP__
#include "kernels_hip/launch.h"
#include "kernels_hip/tiles.h"
#else
#include "kernels_cuda/launch.h"
#include "kernels_cuda/tiles.h"
#endif

#include "gpu/attention/lean_kernel.h"
#include "gpu/attention/matrix.h"
#include "gpu/cache_write_lean.h"
#include "gpu/gemm/fma.h"
#include "gpu/gemm/lean_planes.h"
#include "gpu/gemm/streaming.h"
#include "gpu/gemm/tiled.h"

namespace fusedops::gpu {

template <typename... Kernels>
void launch_general(const Queue& queue, const void* arguments) {
  (launch(queue, *static_cast<const Kernels*>(arguments), 1), ...);
}

template <typename... Kernels>
void launch_each_lean(const Queue& queue, const void* arguments) {
  (launch_lean(queue, *static_cast<const Kernels*>(arguments), 1), ...);
}

// Nothing calls this. It makes the compiler emit the kernels.
void launch_samples(const Queue& queue, const void* arguments) {
  using Fp8 = MatrixStep<BFloat16, Weights::kFloat8, false>;
  using Fp8ByFp8 = MatrixStep<Float16, Weights::kFloat8, true>;
  launch_general<TiledGemm<Fp8, 8>, TiledGemm<Fp8ByFp8, 4>, StreamingGemm<Fp8ByFp8>, FmaGemm,
                 MatrixAttention<BFloat16, true>>(queue, arguments);
  launch_each_lean<LeanGemm<BFloat16, Weights::k16Bit, false, 16, 16>, LeanGemm<Float16, Weights::kUint4, true, 32, 8>,
                   LeanPlanesGemm<BFloat16, 1, Terms::kCodesAndOffset>, LeanPlanesGemm<Float16, 2, Terms::kHalves>,
                   LeanPlanesGemm<BFloat16, 2, Terms::kCodes>, LeanPlanesGemm<BFloat16, 4, Terms::kCodes>,
                   LeanAttention<BFloat16, Float8, 256>>(queue, arguments);
}

}  // namespace fusedops::gpu
