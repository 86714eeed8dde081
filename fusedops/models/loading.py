"""Builds a Model from a checkpoint."""

import importlib
import os
from typing import Any

import torch

from fusedops import native
from fusedops.checker import Checker
from fusedops.checkpoints.packing import Packer
from fusedops.dtypes import FLOAT_DTYPES, FP8
from fusedops.models.decoder import Decoder
from fusedops.models.devices import traits_of
from fusedops.models.layers.parallel import Ranks
from fusedops.models.loader.checkpoint_source import CheckpointSource
from fusedops.models.loader.opening import open_model
from fusedops.models.model import Model
from fusedops.weights.formats import GROUPED_QUANTS, check_quant
from fusedops.weights.huge_pages import release_freed_memory

_LARGEST_FP8_KEY_BIAS = 8
_DTYPE_NAMES = {
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp16", "float16", "half"), torch.float16),
    **dict.fromkeys(("fp32", "float32", "float"), torch.float32),
    **dict.fromkeys(("fp8", "float8_e4m3fn"), FP8),
}


def load(
    source: str | os.PathLike[str],
    *,
    device: str | torch.device = "cpu",
    dtype: torch.dtype | str | None = None,
    quant: str | None = None,
    group_size: int = 32,
    process_group: Any = None,
    cache_dtype: torch.dtype | str | None = None,
    progress: bool = False,
    revision: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    optimize: str = "latency",
) -> Model:
    """Loads a checkpoint of a family in docs/models.md: float, FP8, AWQ, GPTQ, MXFP4, compressed-tensors or GGUF.

    Args:
        source: a folder, a GGUF file, or the id of a model on the Hugging Face hub, such as `"owner/repo:Q4_K_M"`.
        dtype: of the weights and activations; by default the checkpoint's. A name such as `"bfloat16"` works too.
        quant: `"fp8"`, `"int8"`, `"int6"`, `"int5"`, `"int4"`, `"uint4"` or `"mxfp4"` for every projection. The
            embedding and the head then go to int8.
        group_size: the inputs that share a scale in the integer formats below 8 bits: 32, 64 or 128. Long groups are
            smaller and less accurate.
        process_group: a `torch.distributed` group to split the model across. Its ranks must then all make the
            same calls, and all get the results.
        cache_dtype: `torch.float8_e4m3fn` for an FP8 KV cache; by default `dtype`.
        progress: show a progress bar.
        revision: a branch, tag or commit of a model on the hub.
        adapter: the folder or hub id of a PEFT LoRA adapter, to merge in. By default, any that lies in `source`.
        optimize: how a GPU holds 16-bit and FP8 weights. `"latency"` packs them in panels, which stream fastest for up
            to 16 rows. `"throughput"` keeps plain rows, which the vendor's GEMM reads in place for more.
    """
    check = Checker("load")
    check_quant(check, quant)
    check.that(group_size in (32, 64, 128), "group_size must be 32, 64 or 128, got ", repr(group_size))
    check.that(
        group_size == 32 or quant in GROUPED_QUANTS, f"group_size needs a quant in {GROUPED_QUANTS}, got {quant!r}"
    )
    check.that(
        optimize in ("latency", "throughput"), "optimize must be 'latency' or 'throughput', got ", repr(optimize)
    )
    dtype, cache_dtype = named_dtype(dtype), named_dtype(cache_dtype)
    if dtype is not None:
        check.dtype("dtype", dtype, FLOAT_DTYPES)
    device = usable_device(device)
    ranks = Ranks(process_group)
    opened = open_model(source, revision, ranks, dtype, adapter)
    architecture, dtype = opened.architecture, opened.dtype
    cache_dtype = check.dtype("cache_dtype", cache_dtype or dtype, [dtype, FP8])
    native.why_no_kernels(device.type)  # A first-use build belongs here, not in the first prompt's time.

    from tqdm import tqdm

    keeps_rows = optimize == "throughput" and traits_of(device).is_gpu and dtype.itemsize == 2
    packer = Packer(device, dtype, keeps_rows, int(group_size))
    reader = CheckpointSource(opened.checkpoint, ranks, dtype, packer, quant)
    with tqdm(total=len(architecture.blocks), desc="loading", leave=False, disable=not progress) as bar:

        def after_each_block() -> None:
            release_freed_memory()
            bar.update()

        weights = architecture.load(reader, after_each_block)
    if cache_dtype == FP8 and not all(attention.qk_norm for attention in architecture.attentions):
        _refuse_large_key_biases(reader.vectors)
    return Model(Decoder(architecture, weights, ranks, cache_dtype, opened.config.context), opened.origin(reader))


def _refuse_large_key_biases(vectors: dict[str, torch.Tensor]) -> None:
    """FP8 keeps a key to within a sixteenth of its size, so a large bias leaves few bits for the token's own part."""
    biases = [bias for name, bias in vectors.items() if name.endswith("k_proj.bias")]
    if (largest := max((float(bias.abs().max()) for bias in biases), default=0)) > _LARGEST_FP8_KEY_BIAS:
        message = f"this model's keys have biases of up to {largest:.0f}, which an FP8 cache holds too coarsely"
        raise ValueError(f"load: {message}; leave cache_dtype unset")


def named_dtype(given: Any) -> Any:
    """Whatever names no dtype is left for the caller's check to refuse."""
    if not isinstance(given, str):
        return given
    return None if given == "auto" else _DTYPE_NAMES.get(given.removeprefix("torch."), given)


def usable_device(name: str | torch.device) -> torch.device:
    try:
        if str(name).startswith("npu"):
            importlib.import_module("torch_npu")  # It teaches torch the name.
        return torch.empty(0, device=name).device
    except Exception as error:  # Each backend has its own type for being absent.
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise ValueError(f"device {str(name)!r} is not available: {reason}") from error
