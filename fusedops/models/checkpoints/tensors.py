"""Reads safetensors files a few rows at a time, after checking them against the config."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fusedops.checker import FP8, ceil_div
from fusedops.models.checkpoints.files import one_line, shard_names
from fusedops.models.config import Config
from fusedops.weights.packed_weight import SCALE_BLOCK

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
SCALE_SUFFIX = "_scale_inv"  # Despite the name, stored values are multiplied by it.

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64, "F8_E4M3": FP8}


class _Entry(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: str


class Checkpoint:
    def __init__(self, folder: Path, config: Config) -> None:
        self._folder = folder
        self._entries: dict[str, _Entry] = {}
        for name in shard_names(folder):
            self._add_shard(folder / name)
        self.stacks_experts = any(name.endswith(".experts.down_proj") for name in self._entries)
        self._check(config)
        self._open_files: dict[Path, Any] = {}
        self._mapped_bytes = 0
        self._mapping_limit = (
            sum(file.stat().st_size for file in {entry.file for entry in self._entries.values()}) // 256
        )

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def shape(self, name: str) -> tuple[int, ...]:
        return self._entries[name].shape

    def dtype(self, name: str) -> torch.dtype:
        return _DTYPES[self._entries[name].dtype]

    def read(self, name: str, *index: int | range) -> Tensor:
        """A copy of part of a tensor.

        Pages that stay mapped count as the process's memory, so the files are closed now and then. Not after
        every read, since a mixture's have headers that take milliseconds to parse.
        """
        file, shape, _ = self._entries[name]
        if file not in self._open_files:
            self._open_files[file] = safe_open(file, "pt")
        where = tuple(i if isinstance(i, int) else slice(i.start, i.stop) for i in index)
        values = self._open_files[file].get_slice(name)[where].clone(memory_format=torch.contiguous_format)
        self._mapped_bytes += math.prod(values.shape[:-1]) * shape[-1] * values.element_size()
        if self._mapped_bytes > self._mapping_limit:
            self._open_files, self._mapped_bytes = {}, 0
        return values

    def head_is_embedding(self) -> bool:
        """Some tied checkpoints store the head as well. If it differs, it is used, as in transformers."""
        if HEAD not in self:
            return True
        rows, step = self.shape(HEAD)[0], 512
        spans = (range(begin, min(begin + step, rows)) for begin in range(0, rows, step))
        return all(torch.equal(self.read(HEAD, span), self.read(EMBEDDING, span)) for span in spans)

    def _add_shard(self, path: Path) -> None:
        if not path.is_file():
            raise FileNotFoundError(f"{self._folder} has no {path.name}; weights must be in safetensors files")
        try:
            with safe_open(path, "pt") as file:
                slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
                entries = {name: _Entry(path, tuple(s.get_shape()), s.get_dtype()) for name, s in slices.items()}
        except SafetensorError as error:
            raise ValueError(f"{path} is cut off or damaged: {one_line(error)}") from error
        if repeated := entries.keys() & self._entries.keys():
            raise ValueError(f"{self._folder}: tensor {min(repeated)} is in more than one shard")
        self._entries |= entries

    def _check(self, config: Config) -> None:
        expected = config.tensor_shapes(stacked_experts=self.stacks_experts)
        if config.tied and HEAD not in self:
            del expected[HEAD]
        for name, shape in list(expected.items()):
            if name in self and self._entries[name].dtype == "F8_E4M3":
                expected[name + SCALE_SUFFIX] = (*shape[:-2], *(ceil_div(size, SCALE_BLOCK) for size in shape[-2:]))

        missing = [name for name in expected if name not in self]
        # Old Llama checkpoints store RoPE's frequencies, which follow from the config.
        unexpected = [name for name in self._entries if name not in expected and not name.endswith(".inv_freq")]
        for kind, names in (("missing", missing), ("unexpected", unexpected)):
            if names:
                others = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
                raise ValueError(f"{self._folder}: {kind} tensor {names[0]}{others}")

        for name, shape in expected.items():
            _, given, dtype = self._entries[name]
            if given != shape:
                raise ValueError(f"{self._folder}: tensor {name} must have shape {list(shape)}, got {list(given)}")
            if dtype not in _DTYPES or (dtype == "F8_E4M3" and len(shape) < 2):
                raise ValueError(f"{self._folder}: tensor {name} has the unsupported dtype {dtype}")
