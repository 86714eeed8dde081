// Every kernel. A vendor's one source file includes this, after its own primitives.h, tiles.h and launch.h.
#pragma once

#include "gpu/attention/attention.h"
#include "gpu/cache_write.h"
#include "gpu/delta_net.h"
#include "gpu/gemm/gemm.h"
#include "gpu/routing.h"
#include "gpu/sampling.h"
#include "gpu/swiglu.h"
#include "gpu/training_norms.h"
#include "gpu/vendor_support.h"
#include "gpu/gemm/wgrad.h"

namespace fusedops::gpu {

const Kernels& kernels() {
  static const Kernels table = {
      FUSEDOPS_KERNEL_TABLE, expand_inputs, expand_weights, finish_vendor_gemm,
      group_offsets,         zero_tail,     gather_keys,    quantize_rows,
  };
  return table;
}

}  // namespace fusedops::gpu
