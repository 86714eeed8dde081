"""How a checkpoint stores its matrices: one reader for each `quant_method`."""

from typing import Any

from fusedops.models.checkpoints.settings import require
from fusedops.models.checkpoints.stored import awq, compressed_tensors, fp8, gptq
from fusedops.models.checkpoints.stored.matrix import FloatMatrix, Opener

# Each checks the config's settings.
_METHODS = {"awq": awq.opener, "gptq": gptq.opener, "compressed-tensors": compressed_tensors.opener, "fp8": fp8.opener}


def opener_for(settings: dict[str, Any]) -> Opener:
    """From a config's `quantization_config`, which may be empty."""
    if not settings:
        return fp8.open_matrix
    # Early bitsandbytes and ModelOpt configs have no quant_method.
    is_bitsandbytes = "load_in_4bit" in settings or "load_in_8bit" in settings
    method = settings.get("quant_method", "bitsandbytes" if is_bitsandbytes else None)
    if "quant_algo" in settings and method not in tuple(_METHODS):
        method = f"{method or 'modelopt'} {settings['quant_algo']}"
    require("quant_method", method, method in tuple(_METHODS), f"one of {', '.join(_METHODS)}")
    return _METHODS[settings["quant_method"]](settings)


__all__ = ["FloatMatrix", "Opener", "opener_for"]
