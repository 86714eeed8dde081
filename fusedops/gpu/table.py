"""An ordered table of the kernels that can serve one op on a GPU. A kernel may be C++, Triton or the vendor's."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fusedops.native import first_use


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
    """Calling it launches the first entry that accepts the arguments, pays, and has passed the first-use check.

    The last entry accepts any arguments. Where the check has timed the entries, its order replaces the table's own.

    Args:
        suite: the part of the check that covers this table. An op shares one with its gradient.
        contest: names the timing that stands for a call's arguments, or gives None.
    """

    def __init__(
        self, name: str, *entries: Entry, suite: str | None = None, contest: Callable[..., str | None] | None = None
    ) -> None:
        self.name, self.suite, self.contest = name, suite or name.removesuffix("_backward"), contest
        self.entries = {entry.name: entry for entry in entries}
        self.last = entries[-1]
        self.forced: Entry | None = None
        TABLES[name] = self

    def may_run(self, entry: str) -> bool:
        """Only here, and so only once an entry is wanted, does a table start its check."""
        if entry == self.last.name:
            return True
        verdict = first_use.verdict(self.suite)
        return verdict is None or f"{self.name}/{entry}" in verdict.passed

    def choose(self, *args: Any) -> Entry:
        if self.forced is not None and self.forced.accepts(*args):
            return self.forced
        verdict = self.contest and first_use.verdict(self.suite)
        ranking = verdict.rankings.get(self.contest(*args) or "") if self.contest and verdict else None
        for entry in map(self.entries.__getitem__, ranking) if ranking else self.entries.values():
            if (ranking or entry.pays(*args)) and entry.accepts(*args) and self.may_run(entry.name):
                return entry
        return self.last

    def __call__(self, *args: Any) -> Any:
        entry = self.choose(*args)
        launches[self.name, entry.name] += 1
        return entry.launch(*args)


@contextlib.contextmanager
def forced(table: str, entry: str) -> Iterator[None]:
    """Inside, that entry serves every call that it accepts, in all threads, whatever the first-use check has found."""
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
