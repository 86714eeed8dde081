"""Builds a Model from a checkpoint."""

import importlib
import os
from typing import Any

import torch

from fusedops import native
from fusedops.checker import FLOAT_DTYPES, FP8, Checker
from fusedops.models.checkpoint import EMBEDDING, HEAD, Checkpoint
from fusedops.models.config import read_config
from fusedops.models.hub import resolve
from fusedops.models.model import Model
from fusedops.models.parallel import Ranks
from fusedops.models.reader import Reader
from fusedops.weights.huge_pages import release_freed_memory
from fusedops.weights.quantise import check_quant


def load(
    source: str | os.PathLike[str],
    *,
    device: str | torch.device = "cpu",
    dtype: torch.dtype | None = None,
    quant: str | None = None,
    process_group: Any = None,
    cache_dtype: torch.dtype | None = None,
    progress: bool = False,
) -> Model:
    """Loads a Qwen3, Qwen3-MoE, Qwen2 or Llama checkpoint in safetensors.

    Args:
        source: a folder, or the id of a model on the Hugging Face hub.
        dtype: of the weights and activations; by default the checkpoint's.
        quant: `"fp8"`, `"int8"` or `"int4"` for every projection. The embedding and the head then go to int8.
        process_group: a `torch.distributed` group to split the model across. Its ranks must then all make the
            same calls, and all get the results.
        cache_dtype: `torch.float8_e4m3fn` for an FP8 KV cache; by default `dtype`.
        progress: show a progress bar.
    """
    check = Checker("load")
    check_quant(check, quant)
    if dtype is not None:
        check.dtype("dtype", dtype, FLOAT_DTYPES)
    device = usable_device(device)
    ranks, folder = Ranks(process_group), resolve(source)
    config = read_config(folder)
    own_config = ranks.share_of(config)
    checkpoint = Checkpoint(folder, config)
    candidates = (dtype, config.dtype, checkpoint.dtype("model.norm.weight"), torch.float32)
    dtype = next(candidate for candidate in candidates if candidate in FLOAT_DTYPES and candidate is not None)
    cache_dtype = check.dtype("cache_dtype", cache_dtype or dtype, [dtype, FP8])
    native.why_no_kernels(device.type)  # A first-use build belongs here, not in the first prompt's time.

    from tqdm import tqdm

    reader = Reader(checkpoint, config, ranks, device, dtype, quant)
    head_quant = quant and "int8"  # An fp8 or int4 head costs far more accuracy than it saves time.
    with tqdm(total=len(config.windows) + 1, desc="loading", leave=False, disable=not progress) as bar:
        embedding = reader.whole(EMBEDDING, head_quant)
        tied = config.tied and checkpoint.head_is_embedding()
        head = embedding if tied else reader.whole(HEAD, head_quant)
        bar.update()
        layers = []
        for index in range(len(config.windows)):
            layers.append(reader.layer(index))
            release_freed_memory()
            bar.update()
    return Model(own_config, ranks, dtype, cache_dtype, embedding, layers, reader.vector("model.norm.weight"), head)


def usable_device(name: str | torch.device) -> torch.device:
    try:
        if str(name).startswith("npu"):
            importlib.import_module("torch_npu")  # It teaches torch the name.
        return torch.empty(0, device=name).device
    except Exception as error:  # Each backend has its own type for being absent.
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise ValueError(f"device {str(name)!r} is not available: {reason}") from error
