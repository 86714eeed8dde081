"""Peak resident memory of loading a model and generating, each run in a fresh process. Linux only."""

import argparse
import multiprocessing
import re
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from fusedops import models, native
from fusedops.checkpoints.files import weight_files
from fusedops.models.loader import seeded
from fusedops.models.loader.config import read_config
from fusedops.models.loader.finding import resolve
from fusedops.weights.formats import QUANT_FORMATS

NEW_TOKENS = 16
# The quant, the batch and the tokens in each prompt.
RUNS = [(None, 1, 400), (None, 1, 4000), (None, 16, 400), *((quant, 1, 400) for quant in QUANT_FORMATS)]


def peak_bytes() -> int:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


def reset_peak() -> int:
    """Lowers the peak to the present size, and returns that."""
    Path("/proc/self/clear_refs").write_text("5")
    return peak_bytes()


def measure(folder: Path, quant: str | None, batch: int, tokens: int) -> tuple[int, int, int]:
    """The bytes that the imports take, the peak, and the bytes of the cache."""
    read_config(folder)  # Imports transformers.
    native.load()
    imports = peak_bytes()
    model = models.load(folder, quant=quant)
    model.generate([list(range(tokens))] * batch, NEW_TOKENS)
    cache = model.bytes_per_step([tokens + NEW_TOKENS - 1] * batch) - model.bytes_per_step([0] * batch)
    return imports, peak_bytes(), cache


def report(title: str, folder: Path, runs: Sequence[tuple[str | None, int, int]] = RUNS) -> None:
    files = [folder] if folder.is_file() else [folder / name for name in weight_files(folder)[0]]
    checkpoint = sum(path.stat().st_size for path in files)
    print(f"{title}: a checkpoint of {checkpoint / 1e6:.0f} MB. The rest is the peak less imports and cache.")
    print(
        f"{'quant':6}{'batch':>6}{'prompt':>8}{'peak MB':>9}{'imports':>9}{'cache':>7}{'rest':>7}{'of checkpoint':>15}"
    )
    for quant, batch, tokens in runs:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            imports, peak, cache = pool.submit(measure, folder, quant, batch, tokens).result()
        rest = peak - imports - cache
        sizes = f"{peak / 1e6:9.0f}{imports / 1e6:9.0f}{cache / 1e6:7.0f}{rest / 1e6:7.0f}"
        print(f"{quant or '-':6}{batch:6}{tokens:8}{sizes}{rest / checkpoint:14.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="folder or hub id (default: seeded weights of Qwen3-0.6B's shape)")
    source = parser.parse_args().model
    if source is not None:
        report(source, resolve(source))
        return
    with tempfile.TemporaryDirectory() as scratch:
        seeded.write_seeded_checkpoint(Path(scratch), seeded.QWEN3_0_6B)
        report("Seeded weights of Qwen3-0.6B's shape", Path(scratch))
        for quant in ("uint4", "mxfp4"):
            models.load(scratch, quant=quant).save(Path(scratch) / quant)
            report(f"The same, saved in {quant}", Path(scratch) / quant, [(None, 1, 400)])


if __name__ == "__main__":
    main()
