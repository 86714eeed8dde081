"""A LoRA step over an int8 patched model against one over the stock model, at Qwen3-0.6B's shape. Needs `peft`.

Each model has a process of its own, so that its memory can be told apart, and they take turns.
"""

import argparse
import contextlib
import functools
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import peft
import torch
from memory import peak_bytes, reset_peak

import fusedops
from fusedops.bench.engines import load_transformers
from fusedops.bench.timing import median_seconds, processor_name
from fusedops.models import seeded

TINY = {"num_hidden_layers": 1, "vocab_size": 300}
RIVALS = {"stock, float32": torch.float32, "stock, bfloat16": torch.bfloat16, "patched, int8": torch.float32}


@functools.cache
def trainer(folder: Path, name: str) -> tuple[Any, torch.optim.Optimizer]:
    base = load_transformers(folder, RIVALS[name])
    if name.startswith("patched"):
        fusedops.patch(base, quant="int8")
    base.gradient_checkpointing_enable()
    torch.manual_seed(0)
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    reset_peak()
    return model, torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])


def step(folder: Path, name: str, tokens: int) -> tuple[float, int]:
    """The loss, and the process's peak memory since the model was ready."""
    (model, optimizer), ids = trainer(folder, name), torch.arange(tokens)[None]
    loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item(), peak_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="one layer, only to show that this runs")
    parser.add_argument(
        "--bfloat16", action="store_true", help="time the stock model in bf16 too, for processors with it"
    )
    args = parser.parse_args()
    names, tokens = [name for name in RIVALS if args.bfloat16 or "bfloat16" not in name], 16 if args.tiny else 256
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        seeded.write_seeded_checkpoint(Path(scratch), seeded.QWEN3_0_6B | (TINY if args.tiny else {}))
        context = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in names}
        results = {}

        def run(name: str) -> None:
            results[name] = pools[name].submit(step, Path(scratch), name, tokens).result()

        for name in names:
            run(name)
            if abs(results[name][0] / results[names[0]][0] - 1) > 0.02:
                raise RuntimeError(f"the first losses differ: {results}")
        seconds = median_seconds({name: functools.partial(run, name) for name in names}, rounds=3)

    stock = min(names[:-1], key=seconds.__getitem__)
    print(f"{processor_name()}, {torch.get_num_threads()} threads: {tokens} tokens, with gradient checkpointing")
    print(f"{'':18}{'seconds':>8}{'peak MB':>9}{'time':>8}{'memory':>8}")
    for name, (_, peak) in results.items():
        ratios = f"{seconds[name] / seconds[stock]:7.2f}x{peak / results[stock][1]:7.2f}x"
        print(f"{name:18}{seconds[name]:8.1f}{peak / 1e6:9.0f}{ratios}")


if __name__ == "__main__":
    main()
