"""What each of two ranks holds of a model's layers, against one process. Linux only."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from memory import peak_bytes
from torch import distributed

from fusedops import models, native
from fusedops.models.loader import seeded
from fusedops.models.loader.config import read_config

SHAPES = {
    "Qwen3-0.6B": seeded.QWEN3_0_6B,
    "one layer of Qwen3-30B-A3B": seeded.QWEN3_30B_A3B | {"num_hidden_layers": 1, "tie_word_embeddings": True},
}


def measure(folder: Path, rank: int, ranks: int) -> tuple[int, int, list[int]]:
    """The bytes of the layers' weights, the peak memory less imports and embedding, and some tokens."""
    distributed.init_process_group("gloo", f"file://{folder}/meeting of {ranks}", rank=rank, world_size=ranks)
    read_config(folder)  # Imports transformers.
    native.load()
    imports = peak_bytes()
    model = models.load(folder, process_group=distributed.group.WORLD)
    (tokens,) = model.generate([list(range(20))], 4)
    distributed.destroy_process_group()
    return (
        model._decoder.weight_bytes(),
        peak_bytes() - imports - model._decoder.head.weight.nbytes,
        tokens,
    )


def run(folder: Path, ranks: int) -> list[tuple[int, int, list[int]]]:
    with ProcessPoolExecutor(ranks, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(measure, [folder] * ranks, range(ranks), [ranks] * ranks))


def main() -> None:
    for title, fields in SHAPES.items():
        with tempfile.TemporaryDirectory() as scratch:
            seeded.write_seeded_checkpoint(Path(scratch), fields)
            ((whole, _, expected),) = run(Path(scratch), 1)
            print(f"{title}, seeded: {whole / 1e6:.0f} MB of layer weights")
            for rank, (held, resident, tokens) in enumerate(run(Path(scratch), 2)):
                if tokens != expected:
                    raise RuntimeError(f"rank {rank} generated {tokens}, and one process {expected}")
                peak = f"its peak, less imports and embedding, is {resident / whole:.1%}"
                print(f"  rank {rank}: holds {held / whole:.1%}; {peak}")


if __name__ == "__main__":
    main()
