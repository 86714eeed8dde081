"""Training steps of SmolLM2-135M, against the stock model in its fastest dtype. LoRA needs `peft`.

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
from fusedops.bench.ops import check_agreement
from fusedops.bench.timing import Ratio, processor_name, take_turns
from fusedops.models.loader import seeded
from fusedops.ops.composition import fastest_dtype

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = seeded.QWEN3_0_6B | {"num_hidden_layers": 1, "vocab_size": 300}
TOKENS, NEW_TOKENS = 2048, 32
Step = Callable[[torch.Tensor], float]


def step_of(model: Any) -> Step:
    """The forward and backward passes, and the update of `Trainer`'s default optimizer."""
    parameters = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=1e-5, fused=True)

    def step(ids: torch.Tensor) -> float:
        (loss := model(ids, labels=ids, use_cache=False).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def full_step(model: Any, is_ours: bool) -> Step:
    return step_of(fusedops.patch(model, fused_loss=True) if is_ours else model)


def lora_step(base: Any, is_ours: bool) -> Step:
    """Rank 16 on every projection, with gradient checkpointing. Ours is over int8."""
    import peft

    if is_ours:
        fusedops.patch(base, "int8", fused_loss=True)
    base.gradient_checkpointing_enable()
    torch.manual_seed(0)
    return step_of(peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear")))


def compiled_step(model: Any, is_ours: bool) -> Step:
    """Only four layers, since compiling takes minutes. The rival is Inductor."""
    del model.model.layers[4:]
    step = full_step(model, is_ours)
    model.compile(backend="fusedops" if is_ours else "inductor", fullgraph=True)
    return step


WORKLOADS: dict[str, Callable[[Any, bool], Step]] = {"full": full_step, "lora": lora_step, "compiled": compiled_step}


def load(source: Any) -> Any:
    return load_transformers(source, fastest_dtype(torch.empty(0), torch.bfloat16))


@functools.cache
def prepared(workload: str, source: str, is_ours: bool) -> Step:
    return WORKLOADS[workload](load(source), is_ours)


def run_step(workload: str, source: str, is_ours: bool, tokens: int) -> tuple[float, int]:
    """The loss, and the process's peak memory during the step."""
    step = prepared(workload, source, is_ours)
    reset_peak()
    return step(torch.arange(tokens)[None]), peak_bytes()


def compare(workload: str, source: str, tokens: int) -> None:
    with contextlib.ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in ("stock", "fusedops")}
        results = {}

        def run(name: str) -> None:
            results[name] = pools[name].submit(run_step, workload, source, name != "stock", tokens).result()

        for name in pools:
            run(name)
        if abs(results["fusedops"][0] / results["stock"][0] - 1) > 0.02:
            raise RuntimeError(f"the first losses differ: {results}")
        turns = take_turns({name: functools.partial(run, name) for name in pools}, rounds=3)
    for name, (_, peak) in results.items():
        print(f"{workload}, {tokens} tokens, {name:9}{min(turns[name]):6.1f} s at best, peak {peak / 1e6:5.0f} MB")
    memory = results["fusedops"][1] / results["stock"][1]
    print(f"{workload}: speed {Ratio.of(turns['fusedops'], turns['stock'])}, memory {memory:.2f}x", flush=True)


def compare_decoding(source: str) -> None:
    """What it costs `generate`, as in GRPO, that the weights can still train. The prompt is one token."""
    models = {"stock": load(source), "unfrozen": fusedops.patch(load(source))}
    models["frozen"] = fusedops.patch(load(source), frozen=True)
    prompt, settings = torch.tensor([[100]]), {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    with torch.no_grad():
        for name in ("unfrozen", "frozen"):
            check_agreement(name, models[name](prompt).logits, models["stock"](prompt).logits, tolerance=0.1)
    runs = {
        name: functools.partial(each.generate, prompt, do_sample=False, **settings) for name, each in models.items()
    }
    for run in runs.values():
        run()
    turns = take_turns(runs, rounds=7)
    print("decode:", ", ".join(f"{name} {NEW_TOKENS / min(times):.1f} tokens/s" for name, times in turns.items()))
    for rival in ("frozen", "stock"):
        print(f"decode: unfrozen against {rival}, speed {Ratio.of(turns['unfrozen'], turns[rival])}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[*WORKLOADS, "decode"])
    parser.add_argument("--tiny", action="store_true", help="one layer, only to show that this runs")
    args = parser.parse_args()
    print(f"{processor_name()}, {torch.get_num_threads()} threads, {fastest_dtype(torch.empty(0), torch.bfloat16)}")
    with tempfile.TemporaryDirectory() as scratch:
        source, tokens = (scratch, 16) if args.tiny else (SMOLLM2, TOKENS)
        if args.tiny:
            seeded.write_seeded_checkpoint(Path(scratch), TINY)
        for workload in [args.only] if args.only else [*WORKLOADS, "decode"]:
            compare_decoding(source) if workload == "decode" else compare(workload, source, tokens)


if __name__ == "__main__":
    main()
