// Every kernel. A vendor's one source file includes this, after its own primitives.h, tiles.h and launch.h.
#pragma once

#include "gpu/attention.h"
#include "gpu/cache_write.h"
#include "gpu/delta_net.h"
#include "gpu/gemm.h"
#include "gpu/routing.h"
#include "gpu/swiglu.h"
#include "gpu/vendor_support.h"
#include "gpu/wgrad.h"

namespace fusedops::gpu {

const Kernels& kernels() {
  static const Kernels table = {
      {
          .gemm = gemm,
          .wgrad = wgrad,
          .attention = attention,
          .attention_step = attention_step,
          .rope_repeat = rope_repeat<false>,
          .rope_repeat_backward = rope_repeat<true>,
          .cache_write = cache_write,
          .rms_norm = rms_norm,
          .swiglu = swiglu,
          .swiglu_backward = swiglu_backward,
          .fp8_quant = fp8_quant,
          .route = route,
          .combine = combine,
          .delta_rule = delta_rule,
          .delta_rule_backward = delta_rule_backward,
          .delta_net = delta_net,
          .causal_conv = causal_conv,
          .gate = gate,
      },
      expand_inputs,
      expand_weights,
      finish_vendor_gemm,
      group_offsets,
      zero_tail,
      gather_keys,
  };
  return table;
}

}  // namespace fusedops::gpu
