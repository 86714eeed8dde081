"""How a checkpoint stores its matrices: one reader for each `quant_method`."""

from typing import Any

from fusedops.checkpoints.settings import require
from fusedops.checkpoints.stored import awq, compressed_tensors, fp8, gptq, mxfp4
from fusedops.checkpoints.stored.matrix import FloatMatrix, Opener

# Each of these functions checks the config's settings, and returns the reader of a matrix.
_METHODS = {
    "awq": awq.opener,
    "gptq": gptq.opener,
    "compressed-tensors": compressed_tensors.opener,
    "fp8": fp8.opener,
    "mxfp4": mxfp4.opener,
}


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
