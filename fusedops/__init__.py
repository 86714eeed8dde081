"""Fused LLM operators for PyTorch.

The public API is what `__all__` lists here, in `fusedops.nn` and in `fusedops.models`, and `FusedOpsConfig`.
Importing builds nothing.
"""

from fusedops import _interrupt as _interrupt  # It must come before torch.

# isort: split
from fusedops import models, nn
from fusedops.engine.llm import LLM
from fusedops.engine.params import Completion, SamplingParams
from fusedops.integrations.explain import explain
from fusedops.integrations.patching import patch
from fusedops.ops.attention import flash_decode_attention
from fusedops.ops.cache_write import qk_norm_rope_cache
from fusedops.ops.cross_entropy import linear_cross_entropy
from fusedops.ops.delta_rule import gated_delta_rule
from fusedops.ops.experts import fused_experts
from fusedops.ops.flash_attention import flash_attention
from fusedops.ops.fp8 import fp8_quant
from fusedops.ops.gemm import down_proj_writeback, out_proj_residual, preshuffle_gemm, swiglu_gemm
from fusedops.ops.grouped_gemm import grouped_gemm, grouped_gemm_wgrad
from fusedops.ops.norm import add_rms_norm, rms_norm
from fusedops.ops.registry import FallbackWarning
from fusedops.ops.rope import rope_repeat
from fusedops.ops.routing import combine_routes, route_tokens
from fusedops.ops.swiglu import swiglu, swiglu_fp8_quant
from fusedops.ops.swiglu_backward import swiglu_backward, swiglu_fp8_quant_backward
from fusedops.ops.varlen_attention import flash_varlen_attention
from fusedops.weights.packed_weight import PackedWeight, preshuffle

__version__ = "0.4.0"

__all__ = [
    "LLM",
    "Completion",
    "FallbackWarning",
    "PackedWeight",
    "SamplingParams",
    "add_rms_norm",
    "combine_routes",
    "down_proj_writeback",
    "explain",
    "flash_attention",
    "flash_decode_attention",
    "flash_varlen_attention",
    "fp8_quant",
    "fused_experts",
    "gated_delta_rule",
    "grouped_gemm",
    "grouped_gemm_wgrad",
    "linear_cross_entropy",
    "models",
    "nn",
    "out_proj_residual",
    "patch",
    "preshuffle",
    "preshuffle_gemm",
    "qk_norm_rope_cache",
    "rms_norm",
    "rope_repeat",
    "route_tokens",
    "swiglu",
    "swiglu_backward",
    "swiglu_fp8_quant",
    "swiglu_fp8_quant_backward",
    "swiglu_gemm",
]


def __getattr__(name: str) -> type:
    """`FusedOpsConfig` derives from a class of transformers, which is optional and slow to import."""
    if name != "FusedOpsConfig":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fusedops.checkpoints.hub import require_models_extra

    require_models_extra()
    from fusedops.integrations.patching.quantizer import FusedOpsConfig

    return FusedOpsConfig
