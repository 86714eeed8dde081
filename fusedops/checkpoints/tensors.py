"""Reads the tensors of a checkpoint's weight files, a few rows at a time."""

import math
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fusedops.checkpoints.files import blaming, one_line
from fusedops.dtypes import FP8

# By their names in safetensors, which the errors use too.
DTYPES = {
    "BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64, "F8_E4M3": FP8,
    "U8": torch.uint8, "I8": torch.int8, "I32": torch.int32, "I64": torch.int64,
}  # fmt: skip
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
FLOATS = ("BF16", "F16", "F32", "F64")

_KEPT_WHOLE = 4  # As many tensors as stand for one quantised matrix.


class Entry(NamedTuple):
    file: Path
    key: str  # Its name in that file.
    shape: tuple[int, ...]
    dtype: str


class _Pickled:
    """A file of `torch.save`, with the members of safetensors' handle that are used here."""

    def __init__(self, path: Path) -> None:
        self.is_mapped = zipfile.is_zipfile(path)  # Files from before torch 1.6 can only be read whole.
        with blaming(path):
            self.tensors = torch.load(path, "cpu", weights_only=True, mmap=self.is_mapped)
            pairs = self.tensors.items() if isinstance(self.tensors, Mapping) else [(None, None)]
            if not all(isinstance(key, str) and isinstance(tensor, Tensor) for key, tensor in pairs):
                raise ValueError("it must hold a dict of tensors")

    def get_slice(self, key: str) -> Tensor:
        return self.tensors[key].detach()


def _open(path: Path) -> Any:
    return safe_open(path, "pt") if path.suffix == ".safetensors" else _Pickled(path)


def _entries_of(path: Path) -> list[Entry]:
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} has no {path.name}")
    try:
        file = _open(path)
    except SafetensorError as error:
        raise ValueError(f"{path} is cut off or damaged: {one_line(error)}") from error
    if isinstance(file, _Pickled):
        return [
            Entry(path, k, tuple(t.shape), _DTYPE_NAMES.get(t.dtype, str(t.dtype))) for k, t in file.tensors.items()
        ]
    slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (not a dict)
    return [Entry(path, key, tuple(each.get_shape()), each.get_dtype()) for key, each in slices.items()]


class Tensors:
    """Args:
    names: the weight files in the folder.
    index: the file of each tensor, which settles it where several have one.
    rename: gives the name by which a tensor is asked for, or None to drop it.
    """

    def __init__(
        self, folder: Path, names: Sequence[str], index: Mapping[str, str], rename: Callable[[str], str | None]
    ) -> None:
        self.folder, self._entries = folder, dict[str, Entry]()
        for entry in (entry for name in names for entry in _entries_of(folder / name)):
            if (name := rename(entry.key)) is None:
                continue
            other = self._entries.get(name)
            if other is not None and (other.key != entry.key or entry.key not in index):
                raise self.error(f"tensor {name} is stored twice: as {other.key} and as {entry.key}")
            if other is None or index[entry.key] == entry.file.name:
                self._entries[name] = entry
        self._unclaimed = dict.fromkeys(self._entries)
        self._open_files: dict[Path, Any] = {}
        self._whole: dict[str, Tensor] = {}
        self._mapped_bytes, self._mapping_limit = 0, sum((folder / name).stat().st_size for name in names) // 256

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def error(self, message: str) -> ValueError:
        return ValueError(f"{self.folder}: {message}")

    def stored_name(self, name: str) -> str:
        """Its name in the file."""
        return self._entry(name).key

    def shape(self, name: str) -> tuple[int, ...]:
        return self._entry(name).shape

    def dtype(self, name: str) -> torch.dtype | None:
        """None for one that nothing here reads."""
        return DTYPES.get(self._entry(name).dtype)

    def claim(self, name: str, shape: Sequence[int] | None, dtypes: Collection[str]) -> None:
        """Checks a tensor that the model needs. Whatever nothing claims is unexpected."""
        _, _, given, dtype = self._entry(name)
        if shape is not None and given != tuple(shape):
            raise self.error(f"tensor {name} must have shape {list(shape)}, got {list(given)}")
        if dtype not in dtypes:
            raise self.error(f"tensor {name} has the unsupported dtype {dtype}")
        self._unclaimed.pop(name, None)

    def unclaimed(self) -> list[str]:
        return list(self._unclaimed)

    def read(self, name: str, *index: int | range) -> Tensor:
        """A copy of part of a tensor."""
        return self.mapped(name, *index).clone(memory_format=torch.contiguous_format)

    def mapped(self, name: str, *index: int | range) -> Tensor:
        """A view of part of a tensor in its file, which is to be read soon and then dropped.

        Pages that stay mapped count as the process's memory, so the files are closed now and then. Not after
        every read, since a mixture's have headers that take milliseconds to parse.
        """
        file, key, shape, _ = self._entries[name]
        if file not in self._open_files:
            self._open_files[file] = _open(file)
        where = tuple(i if isinstance(i, int) else slice(i.start, i[-1] + 1 if i else i.start) for i in index)
        spanned = self._open_files[file].get_slice(key)[where or ...]
        steps = tuple(slice(None, None, i.step) for i in index if isinstance(i, range))
        values = spanned[steps or ...]
        self._mapped_bytes += math.prod(spanned.shape[:-1]) * math.prod(shape[-1:]) * values.element_size()
        if self._mapped_bytes > self._mapping_limit:
            self._open_files = {path: f for path, f in self._open_files.items() if not getattr(f, "is_mapped", True)}
            self._mapped_bytes = 0
        return values

    def whole(self, name: str) -> Tensor:
        """For a tensor stored transposed, where any few rows touch all of its pages. The last few are kept."""
        tensor = self._whole[name] = self._whole.pop(name) if name in self._whole else self.read(name)
        if len(self._whole) > _KEPT_WHOLE:
            del self._whole[next(iter(self._whole))]
        return tensor

    def _entry(self, name: str) -> Entry:
        if name not in self._entries:
            raise self.error(f"missing tensor {name}")
        return self._entries[name]
