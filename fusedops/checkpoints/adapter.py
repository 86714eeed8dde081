"""Merges a PEFT LoRA adapter into a checkpoint's matrices as they are read."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from fusedops.checkpoints import names
from fusedops.checkpoints.checkpoint import Checkpoint
from fusedops.checkpoints.files import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHT_FILES, blaming, read_json
from fusedops.checkpoints.settings import is_number, object_at, refuse_switched_on, require
from fusedops.checkpoints.stored.matrix import FloatMatrix, StoredMatrix, TransposedMatrix
from fusedops.checkpoints.tensors import FLOATS, Tensors

_HONOURED_KEYS = ("peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "init_lora_weights")
# The tensors show which layers have adapters, and of what rank. The other keys matter only in training.
_HARMLESS_KEYS = (
    "astra_config", "auto_mapping", "base_model_name_or_path", "bias", "corda_config", "ensure_weight_tying",
    "eva_config", "exclude_modules", "fan_in_fan_out", "inference_mode", "layers_pattern", "layers_to_transform",
    "loftq_config", "lora_dropout", "lora_dtype", "lora_ga_config", "lorap_emb_lr", "lorap_lr_ratio", "megatron_core",
    "modules_to_save", "peft_version", "qalora_group_size", "r", "rank_pattern", "revision", "runtime_config",
    "target_modules", "task_type", "velora_config",
)  # fmt: skip
_KEEPING_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")


class _Factors(NamedTuple):
    left: Tensor  # fp32 [N, r]
    right: Tensor  # fp32 [r, K]
    trained_layer: str  # The layer's name in the model that PEFT wrapped, which is the one that its patterns match.


class _Adapted(StoredMatrix):
    """`base + left @ right`"""

    def __init__(self, base: StoredMatrix, left: Tensor, right: Tensor) -> None:
        super().__init__(base.tensors, base.name, base.shape)
        self._base, self._left, self._right = base, left, right

    def real(self, rows: range, columns: range, expert: tuple[int, ...] = ()) -> Tensor:
        left, right = self._left[rows.start : rows.stop], self._right[:, columns.start : columns.stop]
        return self._base.real(rows, columns).float().addmm(left, right)


def apply_adapter(checkpoint: Checkpoint, folder: Path) -> None:
    """Raises for any tensor of the adapter that it would not use."""
    settings = read_json(folder / ADAPTER_CONFIG_FILE)
    with blaming(folder / ADAPTER_CONFIG_FILE):
        _check_settings(settings)
    file = next((name for name in ADAPTER_WEIGHT_FILES if (folder / name).exists()), ADAPTER_WEIGHT_FILES[0])
    tensors = Tensors(
        folder, [file], {}, lambda name: names.canonical(name.replace(".base_layer.", "."), checkpoint.renames)
    )
    if not tensors.unclaimed():
        raise tensors.error(f"the adapter's {file} holds no tensors for this model")

    for name, matrix in checkpoint.matrices.items():
        if name in tensors:  # As PEFT's `modules_to_save` stores them.
            kind = TransposedMatrix if isinstance(matrix, TransposedMatrix) else FloatMatrix
            checkpoint.matrices[name] = matrix = kind(tensors, name, matrix.shape)
        if factors := _factors(tensors, name.removesuffix(".weight"), matrix.shape):
            with blaming(folder / ADAPTER_CONFIG_FILE):
                scale = _scale(settings, factors.trained_layer, rank=len(factors.right))
            checkpoint.matrices[name] = _Adapted(matrix, scale * factors.left, factors.right)
    for name in checkpoint.vectors.keys() & set(tensors):
        tensors.claim(name, checkpoint.tensors.shape(name), FLOATS)
        checkpoint.vectors[name] = tensors
    if unused := tensors.unclaimed():
        raise tensors.error(f"the adapter's tensor {unused[0]} belongs to no weight of this model")


def _check_settings(settings: dict[str, Any]) -> None:
    require("peft_type", settings.get("peft_type"), settings.get("peft_type") == "LORA", "LORA")
    refuse_switched_on("adapter", settings, (*_HONOURED_KEYS, *_HARMLESS_KEYS))
    start = settings.get("init_lora_weights")
    require("init_lora_weights", start, start in _KEEPING_THE_BASE, "one that leaves the base weights as they are")


def _factors(tensors: Tensors, layer: str, shape: tuple[int, ...]) -> _Factors | None:
    """An embedding's are stored transposed."""
    is_embedding = f"{layer}.lora_embedding_A" in tensors
    a, b = (f"{layer}.lora_embedding_{x}" if is_embedding else f"{layer}.lora_{x}.weight" for x in "AB")
    if a not in tensors or len(shape) != 2:
        return None
    (outputs, inputs), rank = shape[::-1] if is_embedding else shape, max((*tensors.shape(a), 1)[0], 1)
    tensors.claim(a, (rank, inputs), FLOATS)
    tensors.claim(b, (outputs, rank), FLOATS)
    left, right = tensors.read(b).float(), tensors.read(a).float()
    trained_layer = tensors.stored_name(a).removeprefix("base_model.model.").rpartition(".lora_")[0]
    return _Factors(right.T, left.T, trained_layer) if is_embedding else _Factors(left, right, trained_layer)


def _scale(settings: dict[str, Any], layer: str, rank: int) -> float:
    """A key of `alpha_pattern` is a regular expression for the end of a layer's name."""
    patterns = object_at(settings, "alpha_pattern")
    matching = (alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", layer))
    alpha: Any = next(matching, settings.get("lora_alpha", 8))
    require("lora_alpha", alpha, is_number(alpha), "a number")
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
