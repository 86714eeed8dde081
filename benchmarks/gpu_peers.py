"""fusedops against compiled PyTorch on a GPU: decode, prefill, `LLM`, the ops and training, at Qwen's shapes.

Our times are through `LLM`, so they include the host. The rival's are bare graph replays, and it is
credited with the faster of Inductor's default and its coordinate-descent tuning. It has only dense Qwen3, so the other
families are checked against our CPU kernels, and stand against the GPU's limit alone.

`--device cpu --sizes tiny` checks that the script works where there is no GPU.
"""

import argparse
import functools
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import gpu_training_peers
import torch
import workloads
from compiled_rival import Rival, Weights

from fusedops import LLM, models
from fusedops.bench import cases, engines, ops
from fusedops.bench.gpu import Gpu
from fusedops.bench.timing import Machine
from fusedops.models.loader import seeded
from fusedops.models.loader.config import read_config
from fusedops.models.loading import usable_device


class Work(NamedTuple):
    batch: int
    context: int
    quants: tuple[str, ...] = ()
    optimize: str = "latency"
    is_prefill: bool = False
    group_size: int = 32
    aim: str = ""  # On an H100.


class Size(NamedTuple):
    fields: dict[str, Any]
    works: list[Work]
    op_cases: dict[str, list[cases.Case]] = {}  # noqa: RUF012 (nothing changes it)
    workload: str | None = None  # For `LLM`.
    training: gpu_training_peers.Sizes | None = None


_WORKS = [
    Work(1, 128, ("int8", "int4")),
    Work(1, 4096),
    Work(16, 128),
    Work(64, 128, ("int4",), optimize="throughput"),
    Work(1, 2048, optimize="throughput", is_prefill=True),
]
_0_6B_WORKS = [
    *_WORKS[:4],
    Work(1, 128, optimize="throughput", is_prefill=True, aim="2500 us"),
    _WORKS[4]._replace(aim="7000 us"),
]
_8B_WORKS = [
    *_WORKS[:3],
    Work(64, 128, ("int4", "fp8"), optimize="throughput", group_size=128, aim="int4 at 1.6x bf16"),
    Work(256, 128, ("int4",), optimize="throughput", group_size=128, aim="int4 at 1x bf16"),
    _WORKS[4],
]
_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32}
_TINY = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 256}
SIZES = {
    "0.6B": Size(seeded.QWEN3_0_6B, _0_6B_WORKS, cases.TABLES["small"], "nano-vllm", gpu_training_peers.FULL),
    "Qwen3.5-0.8B": Size(seeded.QWEN3_5_0_8B, [_WORKS[0], _WORKS[2], _WORKS[4]]),
    "30B-A3B-4-layers": Size(seeded.QWEN3_30B_A3B | {"num_hidden_layers": 4}, [_WORKS[0], *_WORKS[3:]]),
    "8B": Size(
        seeded.QWEN3_0_6B | _8B | {"tie_word_embeddings": False},
        _8B_WORKS,
        cases.TABLES["large"] | cases.TABLES["long"],
    ),
    "tiny": Size(
        seeded.QWEN3_0_6B | _TINY,
        [Work(2, 8, ("int8",)), Work(2, 8, optimize="throughput", is_prefill=True)],
        {"A tiny norm": [cases.norm_case(4, 64)]},
        "tiny",
        gpu_training_peers.TINY,
    ),
    "tiny-Qwen3.5": Size(seeded.QWEN3_5_0_8B | _TINY, [Work(2, 8)]),
}
ROW = "{:42}{:>10}{:>14}{:>10}{:>10}{:>10}".format


def run(work: Work, folder: Path, weights: Weights | None, machine: Machine, tunings: list[dict[str, Any]]) -> None:
    prompts = engines.random_prompts(read_config(folder).architecture.vocab, work.batch, work.context)
    options: dict[str, Any] = {"device": machine.device, "optimize": work.optimize}
    ours = {
        quant or "bf16": engines.Fused(
            folder, prompts, quant=quant, group_size=work.group_size if quant == "int4" else 32, **options
        )
        for quant in (None, *work.quants)
    }
    torch.compiler.reset()
    rivals = {f"rival {i}": Rival(weights, prompts, machine, own) for i, own in enumerate(tunings) if weights}

    # A decode step repeats the prompts' last tokens, so it must give the logits of the prefill.
    expected = [logits.clone() for rival in rivals.values() for logits in (rival.prefill(), rival.decoded_logits())]
    expected = expected or [models.load(folder).prefill(prompts[:1], work.context)[0].to(machine.device)]
    for name, engine in ours.items():
        tolerance = engines.TOLERANCES[None if name == "bf16" else name]
        for phase, logits in zip(("prefill", "decode"), engine.logits(), strict=True):
            for check in expected:
                ops.check_agreement(f"our {phase} in {name} and its check", logits[: len(check)], check, tolerance)
        engine.prefill()
        if not work.is_prefill:
            engine.start_decoding()
            engine.decode()

    everyone: dict[str, engines.Engine] = {**ours, **rivals}
    runs = {name: engine.prefill if work.is_prefill else engine.decode for name, engine in everyone.items()}
    timings, steps = machine.time(runs, rounds=engines.MOST_ROUNDS - 1), 1 if work.is_prefill else engines.STEPS
    theirs = min((timings.seconds[name] for name in rivals), default=None)
    for name, engine in ours.items():
        seconds, read = timings.seconds[name], steps * engine.model.bytes_per_step([work.context] * work.batch)
        title = f"{'prefill' if work.is_prefill else 'decode'}, {name}, {work.batch} x {work.context}, {work.optimize}"
        share = "" if work.is_prefill else timings.share(name, read)
        rival = ("", "") if theirs is None else (f"{theirs / steps * 1e6:.0f}", f"{theirs / seconds:.2f}x")
        print(ROW(title, f"{seconds / steps * 1e6:.0f}", share, *rival, f"{timings.seconds['bf16'] / seconds:.2f}x"))
    if work.aim:
        print(f"  The aim on an H100 is {work.aim}.")


def serve(workload: str, folder: Path, machine: Machine) -> None:
    llm = LLM(folder, device=machine.device, optimize="throughput")
    requests = workloads.requests_of(workload, llm.model.vocab_size)
    speed = workloads.tokens_per_second(functools.partial(workloads.with_llm, llm), requests)
    print(f"LLM, {len(requests)} sampled requests, the capture of its graphs included: {speed:.0f} tokens/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=[name for name in SIZES if "tiny" not in name])
    parser.add_argument("--no-ops", action="store_true", help="time only the whole model")
    parser.add_argument("--no-tuning", action="store_true", help="spare the rival's tuning, which takes minutes")
    args = parser.parse_args()

    device = usable_device(args.device)
    machine = Machine() if device.type == "cpu" else Gpu(device)
    tunings = [{}] if args.no_tuning or device.type == "cpu" else [{}, {"coordinate_descent_tuning": True}]
    print(f"{machine.describe()}, torch {torch.__version__}" + (", the rival untuned" if len(tunings) == 1 else ""))
    for name in args.sizes:
        size = SIZES[name]
        print("\n" + ROW(name, "us a step", "limit", "rival", "vs rival", "vs bf16"))
        with tempfile.TemporaryDirectory() as scratch:
            seeded.write_seeded_checkpoint(folder := Path(scratch), size.fields)
            weights = Weights(folder, device) if size.fields["model_type"] == "qwen3" else None
            for work in size.works:
                run(work, folder, weights, machine, tunings)
            del weights
            if size.workload:
                serve(size.workload, folder, machine)
        for title, table in () if args.no_ops else size.op_cases.items():
            ops.print_table(title, table, machine, with_compile=True)
        if size.training and not args.no_ops:
            gpu_training_peers.print_table(size.training, machine)


if __name__ == "__main__":
    main()
