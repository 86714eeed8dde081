"""The limits that Linux's control groups put on this process's memory, as under Docker, systemd or Slurm."""

from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")

# By the controller that /proc/self/cgroup names, which version 2 leaves empty: where its tree is, the files that hold
# limits, and the entry of memory.stat for the memory that cannot be reclaimed.
_VERSIONS = {
    "": ("sys/fs/cgroup", ("memory.max", "memory.high"), "anon"),
    "memory": ("sys/fs/cgroup/memory", ("memory.limit_in_bytes",), "total_rss"),
}


def unused_bytes(resident: int) -> Iterator[int]:
    """What is left under each limit, on the process's own group and on those above it. It holds `resident` bytes."""
    entries = (line.split(":", 2) for line in _text(ROOT / "proc/self/cgroup").splitlines())
    groups = {name: Path(path.lstrip("/")) for _, controllers, path in entries for name in controllers.split(",")}
    for controller, (tree, limit_files, usage_entry) in _VERSIONS.items():
        own = groups.get(controller, Path())
        for folder in (ROOT / tree / group for group in (own, *own.parents)):
            usage = dict(line.split() for line in _text(folder / "memory.stat").splitlines())
            for limit in (_text(folder / name) for name in limit_files):
                if limit.isdecimal():  # A group without a limit says "max".
                    yield int(limit) - max(resident, int(usage.get(usage_entry, 0)))


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
