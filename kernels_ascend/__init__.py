"""Triton-Ascend kernels for Huawei's 910B.

A launcher takes the results that its op's fake allocated, then the op's arguments, and fills the results.
"""

from collections.abc import Callable

from . import (
    attention_step,
    cache_write,
    decode_attention,
    delta_backward,
    delta_net,
    delta_rule,
    fp8_quant,
    gemm,
    grouped_gemm,
    norm,
    rope,
    routing,
    swiglu,
    swiglu_backward,
    varlen_attention,
)

LAUNCHERS: dict[str, Callable[..., None]] = {
    "preshuffle_gemm": gemm.preshuffle_gemm,
    "swiglu_gemm": gemm.swiglu_gemm,
    "out_proj_residual": gemm.out_proj_residual,
    "down_proj_writeback": gemm.down_proj_writeback,
    "grouped_gemm": grouped_gemm.grouped_gemm,
    "grouped_gemm_wgrad": grouped_gemm.grouped_gemm_wgrad,
    "route_tokens": routing.route_tokens,
    "combine_routes": routing.combine_routes,
    "flash_decode_attention": decode_attention.flash_decode_attention,
    "flash_varlen_attention": varlen_attention.flash_varlen_attention,
    "qk_norm_rope_attention": attention_step.qk_norm_rope_attention,
    "rope_repeat": rope.rope_repeat,
    "rope_repeat_backward": rope.rope_repeat_backward,
    "qk_norm_rope_cache": cache_write.qk_norm_rope_cache,
    "rms_norm": norm.rms_norm,
    "swiglu": swiglu.swiglu,
    "swiglu_fp8_quant": swiglu.swiglu_fp8_quant,
    "swiglu_backward": swiglu_backward.swiglu_backward,
    "swiglu_fp8_quant_backward": swiglu_backward.swiglu_fp8_quant_backward,
    "fp8_quant": fp8_quant.fp8_quant,
    "gated_delta_rule": delta_rule.gated_delta_rule,
    "gated_delta_rule_backward": delta_backward.gated_delta_rule_backward,
    "causal_conv": delta_net.causal_conv,
    "delta_net": delta_net.delta_net,
    "sigmoid_gate": delta_net.sigmoid_gate,
}
