"""Builds a Model from a checkpoint, packing each weight as it is read."""

import importlib
import os
from dataclasses import dataclass

import torch
from torch import Tensor

from fusedops import native
from fusedops.models.checkpoint import EMBEDDING, HEAD, SCALE_SUFFIX, Checkpoint
from fusedops.models.config import read_config
from fusedops.models.hub import resolve
from fusedops.models.layer import Layer, Projection
from fusedops.models.model import Model
from fusedops.ops.checker import FLOAT_DTYPES, FP8, Checker
from fusedops.ops.layout import WeightFormat, scaled
from fusedops.ops.packed_weight import SCALE_BLOCK, PackedWeight, checked_rows
from fusedops.ops.weight_quant import WeightRows, check_quant, quantise

_INT4_GROUP = 32


def load(
    source: str | os.PathLike[str],
    *,
    device: str | torch.device = "cpu",
    dtype: torch.dtype | None = None,
    quant: str | None = None,
    cache_dtype: torch.dtype | None = None,
    progress: bool = False,
) -> Model:
    """Loads a Qwen3, Qwen2 or Llama checkpoint in safetensors.

    Args:
        source: a folder, or the id of a model on the Hugging Face hub.
        dtype: of the weights and activations; by default the checkpoint's.
        quant: `"fp8"`, `"int8"` or `"int4"` for every projection. The embedding and the head then go to int8.
        cache_dtype: `torch.float8_e4m3fn` for an FP8 KV cache; by default `dtype`.
        progress: show a progress bar.
    """
    check = Checker("load")
    check_quant(check, quant)
    if dtype is not None:
        check.dtype("dtype", dtype, FLOAT_DTYPES)
    device = usable_device(device)
    folder = resolve(source)
    config = read_config(folder)
    checkpoint = Checkpoint(folder, config)
    candidates = (dtype, config.dtype, checkpoint.dtype("model.norm.weight"), torch.float32)
    dtype = next(candidate for candidate in candidates if candidate in FLOAT_DTYPES and candidate is not None)
    cache_dtype = check.dtype("cache_dtype", cache_dtype or dtype, [dtype, FP8])
    native.why_no_kernels(device.type)  # A first-use build belongs here, not in the first prompt's time.

    from tqdm import tqdm

    reader = _Reader(checkpoint, device, dtype)
    head_quant = quant and "int8"  # An fp8 or int4 head costs far more accuracy than it saves time.
    with tqdm(total=len(config.windows) + 1, desc="loading", leave=False, disable=not progress) as bar:
        embedding = reader.packed([EMBEDDING], head_quant)
        tied = config.tied and checkpoint.head_is_embedding()
        head = embedding if tied else reader.packed([HEAD], head_quant)
        bar.update()
        layers = []
        for index, window in enumerate(config.windows):
            layers.append(reader.layer(f"model.layers.{index}.", window, quant))
            bar.update()
    return Model(config, dtype, cache_dtype, embedding, layers, reader.vector("model.norm.weight"), head)


def usable_device(name: str | torch.device) -> torch.device:
    try:
        if str(name).startswith("npu"):
            importlib.import_module("torch_npu")  # It teaches torch the name.
        return torch.empty(0, device=name).device
    except Exception as error:  # Each backend has its own type for being absent.
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise ValueError(f"device {str(name)!r} is not available: {reason}") from error


@dataclass
class _Reader:
    checkpoint: Checkpoint
    device: torch.device
    dtype: torch.dtype

    def layer(self, prefix: str, window: int | None, quant: str | None) -> Layer:
        def joined(*parts: str) -> Projection:
            names = [prefix + part for part in parts]
            biases = [self.vector(f"{name}.bias") for name in names if f"{name}.bias" in self.checkpoint]
            weight = self.packed([f"{name}.weight" for name in names], quant)
            return Projection(weight, torch.cat(biases) if biases else None)

        def head_norm(name: str) -> Tensor | None:
            return self.vector(prefix + name) if prefix + name in self.checkpoint else None

        return Layer(
            attention_norm=self.vector(prefix + "input_layernorm.weight"),
            qkv=joined("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            q_norm=head_norm("self_attn.q_norm.weight"),
            k_norm=head_norm("self_attn.k_norm.weight"),
            window=window,
            out=joined("self_attn.o_proj"),
            mlp_norm=self.vector(prefix + "post_attention_layernorm.weight"),
            gate_up=joined("mlp.gate_proj", "mlp.up_proj"),
            down=joined("mlp.down_proj"),
            fp8_activations=quant == "fp8",
        )

    def vector(self, name: str) -> Tensor:
        return self.checkpoint.read(name).to(self.device, torch.float32)

    def packed(self, names: list[str], quant: str | None) -> PackedWeight:
        """The named matrices, one below another."""
        heights = [self.checkpoint.shape(name)[0] for name in names]
        stays_fp8 = quant in (None, "fp8") and all(self.checkpoint.dtype(name) == FP8 for name in names)

        def read_rows(begin: int, end: int) -> WeightRows:
            pieces = []
            for name, height in zip(names, heights, strict=True):
                if begin < height and end > 0:
                    pieces.append(self._stored_rows(name, max(begin, 0), min(end, height)))
                begin, end = begin - height, end - height
            if stays_fp8:
                scales = _join([piece.scales for piece in pieces if piece.scales is not None])
                return WeightRows(WeightFormat.FP8, _join([piece.values for piece in pieces]), scales, SCALE_BLOCK)
            real = [values if scales is None else scaled(values, scales, group) for _, values, scales, group in pieces]
            rows = _join([piece.to(torch.float32 if quant else self.dtype) for piece in real])
            return quantise(rows, quant, _INT4_GROUP, Checker("load"), " or ".join(names))

        return PackedWeight([sum(heights)], read_rows)

    def _stored_rows(self, name: str, begin: int, end: int) -> WeightRows:
        values = self.checkpoint.read(name, begin, end).to(self.device)
        if values.dtype != FP8:
            return WeightRows(WeightFormat.PLAIN, values)
        scales = self.checkpoint.read(name + SCALE_SUFFIX)[torch.arange(begin, end) // SCALE_BLOCK]
        rows = WeightRows(WeightFormat.FP8, values, scales.to(self.device, torch.float32), SCALE_BLOCK)
        return checked_rows(Checker("load"), name, rows)


def _join(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
