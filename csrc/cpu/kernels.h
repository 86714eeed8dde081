// Every kernel body, in dependency order. Each isa/*.cpp file includes this inside its own namespace, once
// per instruction set, so none of these headers has an include guard or includes of its own.

#include "cpu/isa/simd.h"
#include "cpu/isa/convert.h"
#include "cpu/isa/extended_tiles.h"

#include "cpu/fp8_quant.h"
#include "cpu/swiglu.h"

#include "cpu/gemm/common.h"
#include "cpu/gemm/tiles.h"
#include "cpu/gemm/integer_formats.h"
#include "cpu/gemm/integer_inputs.h"
#include "cpu/gemm/integer.h"
#include "cpu/gemm/scale_lines.h"
#include "cpu/gemm/kernels.h"
#include "cpu/gemm/packed.h"
#include "cpu/gemm/plain.h"
#include "cpu/gemm/swiglu.h"
#include "cpu/gemm/gemm.h"
#include "cpu/gemm/widen.h"
#include "cpu/gemm/input_grad.h"
#include "cpu/gemm/wgrad.h"

#include "cpu/attention/decode.h"
#include "cpu/attention/prefill.h"
#include "cpu/rms_norm.h"
#include "cpu/rope.h"
#include "cpu/cache_write.h"
#include "cpu/attention/attention.h"
#include "cpu/routing.h"
#include "cpu/sampling.h"
#include "cpu/probes.h"

#include "cpu/team.h"
#include "cpu/attention/backward.h"
#include "delta_chunk.h"
#include "delta_backward.h"
#include "cpu/delta_rule.h"
#include "cpu/delta_net.h"

extern const Kernels kKernels = {
    {FUSEDOPS_KERNEL_TABLE, attention_backward}, input_grad, expand_weight, read_probe, multiply_probe,
};
