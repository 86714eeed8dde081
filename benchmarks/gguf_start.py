"""A GGUF's time to a first token and its memory, at Qwen3-0.6B's shape. Needs the `peers` extra."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import llama_cpp_engine
import memory

from fusedops.bench.timing import processor_name, wall_seconds
from fusedops.models.loader import seeded


def seconds_to_answer(path: Path) -> float:
    """From the start of the command to its end, after one token."""
    command = [sys.executable, "-m", "fusedops", "generate", "--model", str(path), "--max-new-tokens", "1"]
    return wall_seconds(lambda: subprocess.run(command, check=True, capture_output=True))


def main() -> None:
    print(processor_name())
    with tempfile.TemporaryDirectory() as scratch:
        seeded.write_seeded_checkpoint(Path(scratch), seeded.QWEN3_0_6B)
        for kind in ("Q4_K_M", "Q8_0"):
            path = llama_cpp_engine.gguf_file(Path(scratch), kind)
            memory.report(kind, path, [(None, 1, 400)])
            print(f"first token after {statistics.median(seconds_to_answer(path) for _ in range(5)):.1f} s", flush=True)


if __name__ == "__main__":
    main()
