"""How long a model takes to load, and a GGUF to give a first token, at Qwen3-0.6B's shape. Needs the `peers` extra."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp_engine
import memory

from fusedops.bench.timing import Ratio, processor_name, wall_seconds
from fusedops.checkpoints.files import SINGLE_FILE
from fusedops.models.loader import seeded

KINDS = ("Q4_K_M", "Q8_0")


class Load(NamedTuple):
    seconds: float
    peak_bytes: int  # Above what the process had before.
    checksum: int | None


class Loader:
    """A process of load_worker.py. `checkout` has the fusedops that it is to import, if that is not this one."""

    def __init__(self, library: str, checkout: Path | None = None) -> None:
        paths = [str(path) for path in (checkout, os.environ.get("PYTHONPATH")) if path]
        self._process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("load_worker.py"), library],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        )  # fmt: skip

    def load(self, path: Path, options: dict[str, Any], is_checked: bool = False) -> Load:
        assert self._process.stdin
        assert self._process.stdout
        print(json.dumps([str(path), options, is_checked]), file=self._process.stdin, flush=True)
        return Load(*json.loads(self._process.stdout.readline()))


def report_loading(folder: Path, baseline: Path | None, rounds: int) -> None:
    ours, theirs = Loader("fusedops"), Loader("llama.cpp")
    older = {"baseline": Loader("fusedops", baseline)} if baseline else {}
    sources: dict[str, tuple[Path, dict[str, str]]] = {
        **{kind: (llama_cpp_engine.gguf_file(folder, kind), {}) for kind in KINDS},
        "bf16": (folder, {}),
        **{f"bf16 as {quant}": (folder, {"quant": quant}) for quant in ("int8", "int4")},
    }
    for title, (path, options) in sources.items():
        rivals: dict[str, tuple[Loader, dict[str, Any]]] = {
            name: (loader, options) for name, loader in {"fusedops": ours, **older}.items()
        }
        # This also brings the file into the page cache.
        if len({loader.load(path, options, is_checked=True).checksum for loader, _ in rivals.values()}) > 1:
            raise RuntimeError(f"the baseline packs {title} into other bytes")
        if path.is_file():
            rivals |= {"llama.cpp": (theirs, {}), "its vocabulary": (theirs, {"vocab_only": True})}
        turns = [{name: loader.load(path, own) for name, (loader, own) in rivals.items()} for _ in range(rounds)]
        times = {name: [turn[name].seconds for turn in turns] for name in rivals}
        print(f"Loading {title}: seconds, peak MB, and our speed over theirs")
        for name, seconds in times.items():
            peak, ratio = max(turn[name].peak_bytes for turn in turns), Ratio.of(times["fusedops"], seconds)
            print(f"  {name:16}{statistics.median(seconds):6.2f}{peak / 1e6:7.0f}  {ratio}", flush=True)


def seconds_to_answer(path: Path) -> float:
    """From the start of the command to its end, after one token."""
    command = [sys.executable, "-m", "fusedops", "generate", "--model", str(path), "--max-new-tokens", "1"]
    return wall_seconds(lambda: subprocess.run(command, check=True, capture_output=True))


def report_first_token(folder: Path, rounds: int) -> None:
    for kind in KINDS:
        path = llama_cpp_engine.gguf_file(folder, kind)
        memory.report(kind, path, [(None, 1, 400)])
        seconds = statistics.median(seconds_to_answer(path) for _ in range(rounds))
        print(f"first token after {seconds:.1f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("loading", "first-token"))
    parser.add_argument("--baseline", type=Path, help="a checkout of another version, whose loads take turns with ours")
    parser.add_argument("--folder", type=Path, help="keeps the model's files for the next run")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print(processor_name())
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or Path(scratch)
        if not (folder / SINGLE_FILE).exists():
            folder.mkdir(parents=True, exist_ok=True)
            seeded.write_seeded_checkpoint(folder, seeded.QWEN3_0_6B)
        if arguments.only != "first-token":
            report_loading(folder, arguments.baseline, arguments.rounds)
        if arguments.only != "loading":
            report_first_token(folder, arguments.rounds)


if __name__ == "__main__":
    main()
