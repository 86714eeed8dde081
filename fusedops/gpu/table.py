"""An ordered table of the kernels that can serve one op on a GPU. A kernel may be C++, Triton or the vendor's."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


def always(*_: Any) -> bool:
    return True


class Entry(NamedTuple):
    """All three functions take the arguments that the table is called with.

    The predicates may look at the GPU, shapes, dtypes, strides and alignment, but never at a tensor's values, so that
    a CUDA graph stays valid.
    """

    name: str
    accepts: Callable[..., bool]  # Whether the kernel gives the right result for these arguments.
    launch: Callable[..., Any]
    pays: Callable[..., bool] = always  # Whether it should be faster than the later entries. `forced` ignores this.


TABLES: dict[str, "Table"] = {}

# How often each (table, entry) has been launched, so that a test can tell which kernel ran.
launches: Counter[tuple[str, str]] = Counter()


class Table:
    """Calling it launches the first entry that accepts the arguments and pays. The last entry accepts any."""

    def __init__(self, name: str, *entries: Entry) -> None:
        self.name = name
        self.entries = {entry.name: entry for entry in entries}
        self.forced: Entry | None = None
        TABLES[name] = self

    def choose(self, *args: Any) -> Entry:
        if self.forced is not None and self.forced.accepts(*args):
            return self.forced
        *preferred, last = self.entries.values()
        return next((entry for entry in preferred if entry.pays(*args) and entry.accepts(*args)), last)

    def __call__(self, *args: Any) -> Any:
        entry = self.choose(*args)
        launches[self.name, entry.name] += 1
        return entry.launch(*args)


@contextlib.contextmanager
def forced(table: str, entry: str) -> Iterator[None]:
    """Inside, that entry serves every call that it accepts, in all threads, whether or not it is the fastest."""
    if table not in TABLES:
        raise ValueError(f"table must be one of {', '.join(TABLES)}, got {table!r}")
    chosen = TABLES[table]
    if entry not in chosen.entries:
        raise ValueError(f"entry must be one of {', '.join(chosen.entries)}, got {entry!r}")
    original, chosen.forced = chosen.forced, chosen.entries[entry]
    try:
        yield
    finally:
        chosen.forced = original
