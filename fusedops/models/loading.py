"""Builds a Model from a checkpoint."""

import dataclasses
import importlib
import os
from typing import Any

import torch

from fusedops import native
from fusedops.checker import Checker
from fusedops.checkpoints.adapter import apply_adapter
from fusedops.checkpoints.checkpoint import Checkpoint
from fusedops.checkpoints.files import ADAPTER_CONFIG_FILE, GENERATION_FILE, read_json
from fusedops.checkpoints.hub import local_folder, resolve_adapter
from fusedops.checkpoints.packing import Packer
from fusedops.checkpoints.pooling import Pooling
from fusedops.dtypes import FLOAT_DTYPES, FP8
from fusedops.models.architecture import FINAL_NORM, HEAD, Architecture
from fusedops.models.checkpoint_source import CheckpointSource
from fusedops.models.config import read_config
from fusedops.models.decoder import Decoder
from fusedops.models.devices import traits_of
from fusedops.models.finding import resolve
from fusedops.models.inventory import Inventory
from fusedops.models.model import Model
from fusedops.models.parallel import Ranks
from fusedops.models.saving import Origin
from fusedops.models.tokenizer_files import has_tokenizer
from fusedops.weights.formats import check_quant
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
    """Loads a checkpoint of a family in docs/models.md, in float, FP8, AWQ, GPTQ, MXFP4 or compressed-tensors.

    Args:
        source: a folder, or the id of a model on the Hugging Face hub.
        dtype: of the weights and activations; by default the checkpoint's. A name such as `"bfloat16"` works too.
        quant: `"fp8"`, `"int8"`, `"int4"`, `"uint4"` or `"mxfp4"` for every projection. The embedding and the head then
            go to int8.
        group_size: the inputs that share a scale in `"int4"` and `"uint4"`: 32, 64 or 128. Long groups are smaller and
            less accurate.
        process_group: a `torch.distributed` group to split the model across. Its ranks must then all make the
            same calls, and all get the results.
        cache_dtype: `torch.float8_e4m3fn` for an FP8 KV cache; by default `dtype`.
        progress: show a progress bar.
        revision: a branch, tag or commit of a model on the hub.
        adapter: the folder or hub id of a PEFT LoRA adapter, to merge in. By default, any that lies in `source`.
        optimize: how a GPU holds 16-bit weights. `"latency"` packs them in panels, which stream fastest for up to 16
            rows. `"throughput"` keeps plain rows, which the vendor's GEMM reads in place for more.
    """
    check = Checker("load")
    check_quant(check, quant)
    check.that(group_size in (32, 64, 128), "group_size must be 32, 64 or 128, got ", repr(group_size))
    check.that(
        group_size == 32 or quant in ("int4", "uint4"), f"group_size needs quant 'int4' or 'uint4', got {quant!r}"
    )
    check.that(
        optimize in ("latency", "throughput"), "optimize must be 'latency' or 'throughput', got ", repr(optimize)
    )
    dtype, cache_dtype = _named_dtype(dtype), _named_dtype(cache_dtype)
    if dtype is not None:
        check.dtype("dtype", dtype, FLOAT_DTYPES)
    device = usable_device(device)
    ranks, folder = Ranks(process_group), resolve(source, revision=revision)
    config, pooling = read_config(folder), Pooling.read(folder)
    checkpoint, architecture = Checkpoint(folder, config.family.renames, config.open_matrix), config.architecture
    # An embedding model may be published without its head. The embedding table then fills that place, unused.
    has_head = architecture.tied or checkpoint.has(f"{HEAD}.weight") or not pooling.is_declared
    architecture = architecture if has_head else dataclasses.replace(architecture, tied=True)
    _check_tensors(checkpoint, architecture, ranks)
    if adapter is not None or (folder / ADAPTER_CONFIG_FILE).exists():
        apply_adapter(checkpoint, folder if adapter is None else resolve_adapter(adapter))
    candidates = (dtype, config.dtype, checkpoint.tensors.dtype(f"{FINAL_NORM}.weight"), torch.float32)
    dtype = next(candidate for candidate in candidates if candidate in FLOAT_DTYPES and candidate is not None)
    cache_dtype = check.dtype("cache_dtype", cache_dtype or dtype, [dtype, FP8])
    native.why_no_kernels(device.type)  # A first-use build belongs here, not in the first prompt's time.

    from tqdm import tqdm

    keeps_rows = optimize == "throughput" and traits_of(device).is_gpu and dtype.itemsize == 2
    packer = Packer(device, dtype, keeps_rows, int(group_size))
    reader = CheckpointSource(checkpoint, ranks, dtype, packer, quant)
    with tqdm(total=len(architecture.blocks), desc="loading", leave=False, disable=not progress) as bar:

        def after_each_block() -> None:
            release_freed_memory()
            bar.update()

        weights = architecture.load(reader, after_each_block)
    if cache_dtype == FP8 and not all(attention.qk_norm for attention in architecture.attentions):
        _refuse_large_key_biases(reader.vectors)
    origin = Origin(
        config=config,
        generation_config=read_json(folder / GENERATION_FILE) if (folder / GENERATION_FILE).exists() else None,
        folder=folder.absolute(),
        had_tokenizer=has_tokenizer(folder),
        repository=None if local_folder(source) else str(source),
        places=packer.places,
        stacks=reader.stacks,
        vectors=reader.vectors,
        pooling=pooling,
        has_head=has_head,
    )
    return Model(Decoder(architecture, weights, ranks, cache_dtype, config.context), origin)


def _check_tensors(checkpoint: Checkpoint, architecture: Architecture, ranks: Ranks) -> None:
    """Raises for a tensor that is missing, malformed or unexpected, before any weight is read."""
    architecture.load(Inventory(checkpoint.claim, ranks, checkpoint.tensors))
    checkpoint.refuse_unclaimed()


def _refuse_large_key_biases(vectors: dict[str, torch.Tensor]) -> None:
    """FP8 keeps a key to within a sixteenth of its size, so a large bias leaves few bits for the token's own part."""
    biases = [bias for name, bias in vectors.items() if name.endswith("k_proj.bias")]
    if (largest := max((float(bias.abs().max()) for bias in biases), default=0)) > _LARGEST_FP8_KEY_BIAS:
        message = f"this model's keys have biases of up to {largest:.0f}, which an FP8 cache holds too coarsely"
        raise ValueError(f"load: {message}; leave cache_dtype unset")


def _named_dtype(given: Any) -> Any:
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
