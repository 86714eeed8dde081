"""fusedops, llama.cpp and transformers in turn, on the same seeded weights and the same threads.

The weights have Qwen3-0.6B's shape, or Qwen3.5-0.8B's for the work of that name.

Needs the `peers` extra. llama.cpp is credited with its fastest format and attention setting for each piece of work.
"""

import argparse
import functools
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import llama_cpp_engine
import torch

from fusedops import models
from fusedops.bench import engines
from fusedops.bench.ops import check_agreement
from fusedops.bench.timing import Machine, Timings, processor_name
from fusedops.models.checkpoints import seeded
from fusedops.models.checkpoints.names import tensor_shapes
from fusedops.models.config import Config, read_config


class Work(NamedTuple):
    quant: str | None
    batch: int
    context: int
    times_prefill: bool = False
    model: str = "Qwen3"


WORKS = {
    "short": Work(None, 1, 128, times_prefill=True),
    "batch": Work(None, 16, 16),
    "int8": Work("int8", 1, 128),
    "int4": Work("int4", 1, 128),
    "long": Work(None, 1, 4096, times_prefill=True),
    "qwen3_5": Work(None, 1, 512, times_prefill=True, model="Qwen3.5"),
}
SHAPES = {"Qwen3": seeded.QWEN3_0_6B, "Qwen3.5": seeded.QWEN3_5_0_8B}
GGUF_KINDS = {None: ("F16", "BF16"), "int8": ("Q8_0",), "int4": ("Q4_0",)}
ROW = "{:36}{:>10}{:>14}{:>11}{:>8}{:>14}  {}".format


class Result(NamedTuple):
    """Speeds are in tokens a second."""

    work: str
    fusedops: float
    llama_cpp: float


def flops(config: Config, batch: int, tokens: int, mean_keys: float) -> int:
    """For `tokens` new tokens in each row, with logits for the last."""
    weights = sum(math.prod(shape) for name, shape in tensor_shapes(config) if "proj" in name)
    delta_layers, delta = sum(config.recurrent), config.delta
    attention = 4 * (len(config.windows) - delta_layers) * config.heads * config.head_dim * mean_keys
    # The recurrence takes three products with the state. A chunked form does more, and gets no credit for it.
    per_token = 2 * weights + attention + 6 * delta_layers * delta.values * delta.key_dim
    return int(batch * (tokens * per_token + 2 * config.vocab * config.hidden))


def report(work: str, tokens: int, timings: Timings, moved_bytes: int, operations: int) -> Result:
    speeds = {name: tokens / seconds for name, seconds in timings.seconds.items()}
    ours, transformers = speeds.pop("fusedops"), speeds.pop("transformers", None)
    best = max(speeds, key=speeds.__getitem__)
    share = timings.share("fusedops", moved_bytes, operations)
    others = f"{speeds[best]:.1f}", f"{ours / speeds[best]:.2f}x", f"{transformers:.1f}" if transformers else "-"
    print(ROW(work, f"{ours:.1f}", share, *others, best), flush=True)
    return Result(work, ours, speeds[best])


def run(work: Work, folder: Path, machine: Machine, args: argparse.Namespace) -> Iterator[Result]:
    model, config, long = models.load(folder, quant=work.quant), read_config(folder), work.context > 1000
    prompts = engines.random_prompts(model.vocab_size, work.batch, work.context)
    rewinds = not any(config.recurrent)
    rivals: dict[str, engines.Engine] = {"fusedops": engines.Fused(model, prompts, rewinds)}
    for kind in GGUF_KINDS[work.quant]:
        weights = llama_cpp_engine.load(folder, kind)
        for flash in (False, True):
            rivals[kind + ", flash attention" * flash] = llama_cpp_engine.LlamaCpp(weights, prompts, flash, rewinds)
    if work.quant is None and rewinds and (args.slow or not long):
        rivals["transformers"] = engines.Transformers(engines.load_transformers(folder), prompts)

    logits: dict[str, torch.Tensor] = {}

    def prefill(name: str) -> None:
        logits[name] = rivals[name].prefill()

    rounds = 5 if work.times_prefill and (args.slow or not long) else 1
    timings = machine.time({name: functools.partial(prefill, name) for name in rivals}, rounds)
    for name in rivals:
        check_agreement(f"fusedops and {name}", logits["fusedops"], logits[name], engines.TOLERANCES[work.quant])
    precision = work.quant or ("16-bit" if rewinds else work.model)
    if work.times_prefill:
        operations = flops(config, work.batch, work.context, work.context / 2)
        yield report(f"prefill, {precision}, {work.context} tokens", work.context, timings, 0, operations)

    timings = machine.time({name: rival.decode for name, rival in rivals.items()}, rounds=11)
    moved = engines.STEPS * model.bytes_per_step([work.context] * work.batch)
    operations = engines.STEPS * flops(config, work.batch, 1, work.context)
    title = f"decode, {precision}, {work.batch} x {work.context} tokens"
    yield report(title, engines.STEPS * work.batch, timings, moved, operations)


def draw(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 0.9 + 0.4 * len(results)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([r.work for r in results], [r.fusedops / r.llama_cpp for r in results], color="#3b6ea5")
    axes.bar_label(bars, [f" {r.fusedops / r.llama_cpp:.2f}x" for r in results])
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("speed of fusedops, with llama.cpp at 1")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--slow", action="store_true", help="repeat the long prefill, and run it in transformers too")
    parser.add_argument("--chart", type=Path, help="draw the ratios into this image")
    args = parser.parse_args()

    machine = Machine()
    print(f"{processor_name()}, {torch.get_num_threads()} threads; tokens a second")
    print(ROW("", "fusedops", "limit", "llama.cpp", "ratio", "transformers", "llama.cpp's fastest setting"))
    results: list[Result] = []
    for model, fields in SHAPES.items():
        if works := [WORKS[name] for name in args.only if WORKS[name].model == model]:
            with tempfile.TemporaryDirectory() as scratch:
                seeded.write_seeded_checkpoint(Path(scratch), fields)
                results += [result for work in works for result in run(work, Path(scratch), machine, args)]
    if args.chart:
        draw(results, args.chart)


if __name__ == "__main__":
    main()
