"""fusedops against compiled PyTorch on a GPU: decode, prefill and the ops, on seeded weights of Qwen3's shapes.

Our times are through `generate` and `extend`, so they include the host. The rival's are bare graph replays, and it is
credited with the faster of Inductor's default and its coordinate-descent tuning. `--device cpu --sizes tiny` checks
that the script works where there is no GPU.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from compiled_rival import Rival, Weights

from fusedops import models
from fusedops.bench import cases, engines, ops
from fusedops.bench.gpu import Gpu
from fusedops.bench.timing import Machine
from fusedops.models.checkpoints import seeded
from fusedops.models.loading import usable_device


class Work(NamedTuple):
    batch: int
    context: int
    quants: tuple[str, ...] = ()
    optimize: str = "latency"
    is_prefill: bool = False


class Size(NamedTuple):
    fields: dict[str, Any]  # Where its config differs from Qwen3-0.6B's.
    works: list[Work]
    op_cases: dict[str, list[cases.Case]]


_WORKS = [
    Work(1, 128, ("int8", "int4")),
    Work(1, 4096),
    Work(16, 128),
    Work(64, 128, optimize="throughput"),
    Work(1, 2048, optimize="throughput", is_prefill=True),
]
_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32}
_TINY = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 8}
SIZES = {
    "0.6B": Size({}, _WORKS, cases.TABLES["small"]),
    "8B": Size(_8B | {"tie_word_embeddings": False}, _WORKS, cases.TABLES["large"] | cases.TABLES["long"]),
    "tiny": Size(
        _TINY | {"vocab_size": 256},
        [Work(2, 8, ("int8",)), Work(2, 8, optimize="throughput", is_prefill=True)],
        {"A tiny norm": [cases.norm_case(4, 64)]},
    ),
}
ROW = "{:42}{:>10}{:>14}{:>10}{:>10}{:>10}".format


def run(work: Work, folder: Path, weights: Weights, machine: Machine) -> None:
    prompts = engines.random_prompts(weights.config.vocab, work.batch, work.context)
    torch.compiler.reset()
    tunings = [{}, {"coordinate_descent_tuning": True}] if machine.device.type == "cuda" else [{}]
    rivals = {f"rival {i}": Rival(weights, prompts, machine, options) for i, options in enumerate(tunings)}
    loaded = {
        quant or "bf16": models.load(folder, device=machine.device, quant=quant, optimize=work.optimize)
        for quant in (None, *work.quants)
    }
    ours = {name: engines.Fused(model, prompts) for name, model in loaded.items()}

    # A decode step repeats the prompts' last tokens, so it must give the logits of the prefill.
    for name, engine in ours.items():
        tolerance = engines.TOLERANCES[None if name == "bf16" else name]
        for rival in rivals.values():
            ops.check_agreement(f"{name} and the rival's prefill", engine.prefill(), rival.prefill(), tolerance)
            ops.check_agreement(
                f"{name} and the rival's decode", engine.decoded_logits(), rival.decoded_logits(), tolerance
            )
        engine.decode()

    everyone: dict[str, engines.Engine] = {**ours, **rivals}
    timings = machine.time(
        {name: e.prefill if work.is_prefill else e.decode for name, e in everyone.items()}, rounds=15
    )
    steps, rival_seconds = 1 if work.is_prefill else engines.STEPS, min(timings.seconds[name] for name in rivals)
    for name, model in loaded.items():
        seconds, read = timings.seconds[name], steps * model.bytes_per_step([work.context] * work.batch)
        title = f"{'prefill' if work.is_prefill else 'decode'}, {name}, {work.batch} x {work.context}, {work.optimize}"
        micros = (f"{time / steps * 1e6:.0f}" for time in (seconds, rival_seconds))
        ratios = (f"{time / seconds:.2f}x" for time in (rival_seconds, timings.seconds["bf16"]))
        print(
            ROW(title, next(micros), "" if work.is_prefill else timings.share(name, read), *micros, *ratios), flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=["0.6B", "8B"])
    parser.add_argument("--no-ops", action="store_true", help="time only the whole model")
    args = parser.parse_args()

    device = usable_device(args.device)
    machine = Machine() if device.type == "cpu" else Gpu(device)
    print(f"{machine.describe()}, torch {torch.__version__}")
    for name in args.sizes:
        print("\n" + ROW(f"Qwen3-{name}", "us a step", "limit", "rival", "vs rival", "vs bf16"))
        with tempfile.TemporaryDirectory() as scratch:
            seeded.write_seeded_checkpoint(Path(scratch), seeded.QWEN3_0_6B | SIZES[name].fields)
            weights = Weights(Path(scratch), device)
            for work in SIZES[name].works:
                run(work, Path(scratch), weights, machine)
        del weights
        for title, table in () if args.no_ops else SIZES[name].op_cases.items():
            ops.print_table(title, table, machine, with_compile=True)


if __name__ == "__main__":
    main()
