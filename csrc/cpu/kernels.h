// Every kernel body, in dependency order. An isa_*.cpp file includes this inside its own namespace, once
// per instruction set, so none of these headers has an include guard or includes of its own.

#include "cpu/simd.h"
#include "cpu/convert.h"
#include "cpu/extended_tiles.h"

#include "cpu/fp8_quant.h"
#include "cpu/swiglu.h"

#include "cpu/gemm_common.h"
#include "cpu/gemm_tiles.h"
#include "cpu/gemm_integer_formats.h"
#include "cpu/gemm_integer_inputs.h"
#include "cpu/gemm_integer.h"
#include "cpu/gemm_kernels.h"
#include "cpu/gemm_packed.h"
#include "cpu/gemm_plain.h"
#include "cpu/gemm_swiglu.h"
#include "cpu/gemm.h"
#include "cpu/gemm_widen.h"
#include "cpu/input_grad.h"
#include "cpu/wgrad.h"

#include "cpu/decode_attention.h"
#include "cpu/prefill_attention.h"
#include "cpu/rms_norm.h"
#include "cpu/rope.h"
#include "cpu/cache_write.h"
#include "cpu/attention.h"
#include "cpu/routing.h"
#include "cpu/sampling.h"
#include "cpu/probes.h"

#include "cpu/team.h"
#include "delta_chunk.h"
#include "delta_backward.h"
#include "cpu/delta_rule.h"
#include "cpu/delta_net.h"

extern const Kernels kKernels = {
    FUSEDOPS_KERNEL_TABLE,
    input_grad,
    read_probe,
    multiply_probe,
};
