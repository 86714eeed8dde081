"""Training steps at Qwen3-0.6B's shape, against the stock model in its fastest dtype. LoRA needs `peft`.

Each rival has a process of its own, so that its memory can be told apart, and they take turns.
"""

import argparse
import contextlib
import functools
import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from memory import peak_bytes, reset_peak

import fusedops
from fusedops.bench.engines import load_transformers
from fusedops.bench.timing import Ratio, processor_name, take_turns
from fusedops.models.loader import seeded
from fusedops.ops.composition import fastest_dtype

TINY = {"num_hidden_layers": 1, "vocab_size": 300}
Step = Callable[[torch.Tensor], float]


def compiled_step(model: Any, is_ours: bool) -> Step:
    """The forward and backward passes, with a gradient for every weight."""
    model.train()
    backend = "fusedops" if is_ours else "inductor"
    loss_of = torch.compile(lambda ids: model(ids, labels=ids, use_cache=False).loss, backend=backend, fullgraph=True)

    def step(ids: torch.Tensor) -> float:
        (loss := loss_of(ids)).backward()
        model.zero_grad()
        return loss.item()

    return step


def lora_step(base: Any, is_ours: bool) -> Step:
    """Rank 16 on every projection, with gradient checkpointing and AdamW. Ours is as in the LoRA example."""
    import peft

    if is_ours:
        fusedops.patch(base, quant="int8")
    base.gradient_checkpointing_enable()
    torch.manual_seed(0)
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])

    def step(ids: torch.Tensor) -> float:
        if is_ours:
            hidden = base.model(ids, use_cache=False).last_hidden_state
            loss = fusedops.linear_cross_entropy(hidden[:, :-1], base.lm_head.weight.packed, ids[:, 1:])
        else:
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


# What makes the step, the changes to the model's shape, and the tokens.
WORKLOADS: dict[str, tuple[Callable[[Any, bool], Step], dict[str, int], int]] = {
    "compiled": (compiled_step, {"num_hidden_layers": 4}, 2048),
    "lora": (lora_step, {}, 256),
}


@functools.cache
def prepared(workload: str, folder: Path, is_ours: bool) -> Step:
    return WORKLOADS[workload][0](load_transformers(folder, fastest_dtype(torch.empty(0), torch.bfloat16)), is_ours)


def run_step(workload: str, folder: Path, is_ours: bool, tokens: int) -> tuple[float, int]:
    """The loss, and the process's peak memory during the step."""
    step = prepared(workload, folder, is_ours)
    reset_peak()
    return step(torch.arange(tokens)[None]), peak_bytes()


def compare(workload: str, tiny: bool) -> None:
    _, shape, tokens = WORKLOADS[workload]
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        seeded.write_seeded_checkpoint(Path(scratch), seeded.QWEN3_0_6B | shape | (TINY if tiny else {}))
        context, tokens = multiprocessing.get_context("spawn"), 16 if tiny else tokens
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in ("stock", "fusedops")}
        results = {}

        def run(name: str) -> None:
            results[name] = pools[name].submit(run_step, workload, Path(scratch), name != "stock", tokens).result()

        for name in pools:
            run(name)
        if abs(results["fusedops"][0] / results["stock"][0] - 1) > 0.02:
            raise RuntimeError(f"the first losses differ: {results}")
        turns = take_turns({name: functools.partial(run, name) for name in pools}, rounds=3)
    for name, (_, peak) in results.items():
        print(f"{workload}, {tokens} tokens, {name:9}{min(turns[name]):6.1f} s at best, peak {peak / 1e6:5.0f} MB")
    memory = results["fusedops"][1] / results["stock"][1]
    print(f"{workload}: speed {Ratio.of(turns['fusedops'], turns['stock'])}, memory {memory:.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=WORKLOADS)
    parser.add_argument("--tiny", action="store_true", help="one layer, only to show that this runs")
    args = parser.parse_args()
    print(f"{processor_name()}, {torch.get_num_threads()} threads, {fastest_dtype(torch.empty(0), torch.bfloat16)}")
    for workload in [args.only] if args.only else WORKLOADS:
        compare(workload, args.tiny)


if __name__ == "__main__":
    main()
