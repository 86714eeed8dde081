"""Reads a GGUF's metadata and its table of tensors.

The gguf package's own reader takes many seconds over a large vocabulary, and trusts every count in the file.
"""

import functools
import math
import mmap
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

from fusedops.checkpoints.files import blaming

MAX_ENTRIES = 1 << 16  # Of the metadata, and of the tensors.
MAX_ARRAY_ITEMS = 1 << 22  # Of all the arrays together.
MAX_HEADER_BYTES = 256 << 20

SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_MAGIC = b"GGUF"
_STRING, _ARRAY = 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
# The types that llama.cpp has and the gguf package's release lacks: a name, and a block's values and bytes.
_NEWER_TYPES = {41: ("Q1_0", 128, 18), 42: ("Q2_0", 64, 18), 43: ("F8_E4M3", 1, 1)}
_LENGTH = struct.Struct("<Q")


def is_gguf(path: Path) -> bool:
    """By its suffix, or else by its first bytes, since Ollama names its files after their hashes."""
    if path.suffix.lower() == ".gguf":
        return not path.is_dir()
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


class Array(NamedTuple):
    """A vocabulary is large, so an array stays in the file until it is asked for."""

    path: Path
    offset: int
    kind: int
    length: int

    def items(self) -> list[Any]:
        with blaming(self.path), _mapped(self.path) as data:
            reader = _Reader(data, self.offset)
            if self.kind == _STRING:
                return reader.strings(self.length)
            return list(reader.numbers(f"{self.length}{_SCALARS[self.kind]}"))

    def __repr__(self) -> str:
        return f"an array of {self.length}"


class TensorInfo(NamedTuple):
    path: Path
    offset: int  # In the file.
    type: str
    shape: tuple[int, ...]  # With the inputs last, as PyTorch has it.
    row_bytes: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


class Header(NamedTuple):
    paths: list[Path]
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]

    def get(self, key: str, kind: Any, default: Any = ...) -> Any:
        """Raises if the value has another type, or is absent and has no default."""
        if key not in self.metadata:
            if default is ...:
                raise ValueError(f"it has no {key}")
            return default
        if not isinstance(value := self.metadata[key], kind):
            raise ValueError(f"its {key} has the wrong type: {value!r:.80}")
        return value


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), min(path.stat().st_size, MAX_HEADER_BYTES), access=mmap.ACCESS_READ)


class _Reader:
    def __init__(self, data: mmap.mmap, position: int = 0) -> None:
        self._data, self.position, self._items_left = data, position, MAX_ARRAY_ITEMS

    def _skip(self, count: int) -> int:
        start, self.position = self.position, self.position + count
        if self.position > len(self._data):
            raise ValueError(f"its header is cut off, damaged, or longer than {MAX_HEADER_BYTES >> 20} MiB")
        return start

    def numbers(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack_from(f"<{codes}", self._data, self._skip(struct.calcsize(f"<{codes}")))

    def _size_of_strings(self, count: int) -> int:
        """Every load passes over a vocabulary's many strings, so this loop leaves the check to `_skip`."""
        data, end, unpack = self._data, self.position, _LENGTH.unpack_from
        try:
            for _ in range(count):
                end += 8 + unpack(data, end)[0]
        except (struct.error, OverflowError):  # A length lies past the end.
            end += 8
        return end - self.position

    def strings(self, count: int) -> list[str]:
        """For an array that `value` has passed over, and so checked."""
        data, end, unpack, texts = self._data, self.position, _LENGTH.unpack_from, []
        for _ in range(count):
            start = end + 8
            end = start + unpack(data, end)[0]
            texts.append(data[start:end].decode("utf-8", "replace"))
        return texts

    def string(self) -> str:
        start = self._skip(*self.numbers("Q"))
        return self._data[start : self.position].decode(errors="replace")

    def value(self, path: Path) -> Any:
        (kind,) = self.numbers("I")
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.numbers(_code_of(kind))[0]
        kind, length = self.numbers("IQ")
        self._items_left -= length
        if self._items_left < 0:
            raise ValueError(f"it claims an array of {length} items; the limit for all together is {MAX_ARRAY_ITEMS}")
        array = Array(path, self.position, kind, length)
        self._skip(self._size_of_strings(length) if kind == _STRING else length * struct.calcsize(f"<{_code_of(kind)}"))
        return array

    def tensor(self, name: str, path: Path) -> TensorInfo:
        """Its offset counts from the start of the data."""
        (rank,) = self.numbers("I")
        if not 1 <= rank <= 4:
            raise ValueError(f"tensor {name:.80} claims {rank} dimensions")
        *sizes, kind, offset = self.numbers(f"{rank}QIQ")
        if kind not in _tensor_types():
            raise ValueError(f"tensor {name:.80} has the type {kind}, which the installed gguf package does not know")
        type_name, block, block_bytes = _tensor_types()[kind]
        if sizes[0] % block or 0 in sizes:
            raise ValueError(f"tensor {name:.80} has the shape {sizes[::-1]}, which {type_name} cannot hold")
        return TensorInfo(path, offset, type_name, tuple(sizes[::-1]), sizes[0] // block * block_bytes)


@functools.cache
def _tensor_types() -> dict[int, tuple[str, int, int]]:
    from gguf import GGML_QUANT_SIZES

    return _NEWER_TYPES | {int(kind): (kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()}


def _code_of(kind: int) -> str:
    if kind not in _SCALARS:
        raise ValueError(f"its metadata has a value of the unsupported type {kind}")
    return _SCALARS[kind]


def _read_file(path: Path) -> Header:
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    status = path.stat()
    with blaming(path):
        return _parse(path, status.st_size, status.st_mtime_ns, status.st_ino)


@functools.lru_cache(4)
def _parse(path: Path, size: int, *_version: int) -> Header:
    """The config, the tensors and the tokenizer each ask for it."""
    with path.open("rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise ValueError("it is not a GGUF file")
    with _mapped(path) as data:
        reader = _Reader(data, len(_MAGIC))
        version, tensor_count, entry_count = reader.numbers("IQQ")
        if version in (2 << 24, 3 << 24):
            raise ValueError("it is big-endian; convert the model again without --bigendian")
        if version not in (2, 3):
            raise ValueError(f"unsupported GGUF version {version}; it must be 2 or 3")
        if max(tensor_count, entry_count) > MAX_ENTRIES:
            raise ValueError(f"it claims {tensor_count} tensors and {entry_count} settings; the limit is {MAX_ENTRIES}")
        metadata = {reader.string(): reader.value(path) for _ in range(entry_count)}
        tensors = {(name := reader.string()): reader.tensor(name, path) for _ in range(tensor_count)}
    if (len(metadata), len(tensors)) != (entry_count, tensor_count):
        raise ValueError("it has a name twice")
    header = Header([path], metadata, {})
    if (alignment := header.get("general.alignment", int, 32)) < 1:
        raise ValueError(f"its alignment is {alignment}")
    start, end = reader.position + -reader.position % alignment, 0
    for name, info in sorted(tensors.items(), key=lambda item: item[1].offset):
        # Tensors that overlap would let a small file ask for any amount of memory.
        if info.offset < end:
            raise ValueError(f"tensor {name:.80} overlaps another")
        if start + (end := info.offset + info.nbytes) > size:
            raise ValueError(f"it is cut off: tensor {name:.80} ends at byte {start + end} of {size}")
        header.tensors[name] = info._replace(offset=start + info.offset)
    return header


def read_header(path: Path) -> Header:
    """Of a file, or of a first shard together with the others beside it."""
    first = _read_file(path)
    with blaming(path):
        count, shard = first.get("split.count", int, 1), SHARD.search(path.name)
        if count > 1 and (shard is None or tuple(map(int, shard.groups())) != (1, count)):
            raise ValueError(
                f"it is one of {count} shards; give the first, whose name ends in -00001-of-{count:05}.gguf"
            )
    shards = [first]
    for number in range(2, count + 1):
        shards.append(_read_file(path.with_name(SHARD.sub(f"-{number:05}-of-{count:05}", path.name))))
    tensors = {name: info for each in shards for name, info in each.tensors.items()}
    if len(tensors) != sum(len(each.tensors) for each in shards):
        raise ValueError(f"{path}: two of its shards have the same tensor")
    return Header([each.paths[0] for each in shards], first.metadata, tensors)
