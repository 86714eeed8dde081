"""The two ways in for unmodified models, on seeded bf16 weights of Qwen3-0.6B's shape and on a real encoder.

Compiling takes minutes.
"""

import argparse
import functools
import multiprocessing
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from memory import peak_bytes

import fusedops
from fusedops.bench.engines import cache_argument, load_transformers
from fusedops.bench.ops import check_agreement
from fusedops.bench.timing import Ratio, processor_name, take_turns
from fusedops.models.loader import seeded
from fusedops.ops.composition import fastest_dtype

CONTEXT = 128
NEW_TOKENS = 32
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def report(work: str, tokens: int, turns: dict[str, list[float]]) -> None:
    """Compares the second rival with the first."""
    speeds = "".join(f"{name:>10} {tokens / statistics.median(times):7.1f}/s" for name, times in turns.items())
    theirs, ours = turns.values()
    print(f"{work:28}{speeds}  {Ratio.of(ours, theirs)}", flush=True)


def time_patch(folder: Path) -> None:
    """From the first new token to the last, so that prefill does not count."""
    prompt, llm = torch.randint(1000, (1, 16)), fusedops.LLM(folder)
    stock, patched, compiled = (
        load_transformers(folder),
        *(fusedops.patch(load_transformers(folder), frozen=True) for _ in range(2)),
    )
    check_agreement("patch", patched(prompt).logits, stock(prompt).logits, tolerance=0.1)
    compiled.forward = torch.compile(compiled.forward, backend="fusedops", fullgraph=True, dynamic=False)
    cache = transformers.StaticCache(compiled.config, prompt.shape[1] + 1 + NEW_TOKENS)

    def generate(name: str, count: int) -> None:
        if name == "LLM":
            llm.generate(prompt.tolist(), fusedops.SamplingParams(max_tokens=count, temperature=0, ignore_eos=True))
        elif name == "compiled":
            cache.reset()
            compiled.generate(prompt, max_new_tokens=count, do_sample=False, **{cache_argument(stock): cache})
        else:
            (stock if name == "unpatched" else patched).generate(prompt, max_new_tokens=count, do_sample=False)

    names = ("unpatched", "patched", "compiled", "LLM")
    runs = {f"{name} {n}": functools.partial(generate, name, n) for name in names for n in (1, 1 + NEW_TOKENS)}
    for run in runs.values():
        run()
    turns = take_turns(runs, budget=15)
    decoding = {
        name: [
            whole - first for whole, first in zip(turns[f"{name} {1 + NEW_TOKENS}"], turns[f"{name} 1"], strict=False)
        ]
        for name in names
    }
    for pair in (("unpatched", "patched"), ("LLM", "patched"), ("LLM", "compiled")):
        report("generate, batch 1", NEW_TOKENS, {name: decoding[name] for name in pair})


def time_encoder(_: Path) -> None:
    """Embeds 32 paragraphs of up to 128 tokens."""
    paragraphs = [text for text in Path(__file__).with_name("alice.txt").read_text().split("\n\n") if len(text) > 300]
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    batch = tokenizer(paragraphs[:32], padding=True, truncation=True, max_length=128, return_tensors="pt")
    load = functools.partial(transformers.AutoModel.from_pretrained, ENCODER)
    dtype = fastest_dtype(batch.input_ids, torch.bfloat16)
    models = {"unpatched": load(dtype=dtype), "int8": fusedops.patch(load(dtype=dtype), quant="int8")}

    def embed(model: Any) -> torch.Tensor:
        return (model(**batch).last_hidden_state * batch.attention_mask[:, :, None]).sum(1)

    cosines = torch.cosine_similarity(embed(models["int8"]).float(), embed(models["unpatched"]).float())
    runs = {name: functools.partial(embed, model) for name, model in models.items()}
    report(f"MiniLM, cosine {cosines.min():.4f}", batch.input_ids.numel(), take_turns(runs, rounds=15))


def growth_while_loading(folder: Path) -> int:
    config = fusedops.FusedOpsConfig(quant="int8")
    fusedops.preshuffle(torch.ones(1, 1), quant="int8")  # It loads the kernels.
    load = transformers.Qwen3ForCausalLM.from_pretrained
    imports = peak_bytes()
    load(folder, quantization_config=config)
    return peak_bytes() - imports


def measure_loading(folder: Path) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        growth = pool.submit(growth_while_loading, folder).result()
    stored = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    print(f"from_pretrained with int8 peaks {growth / 1e6:.0f} MB above the imports, {growth / stored:.2f}x the file")


def make_step(model: Any, backend: str, batch: int, tokens: int) -> Callable[[], torch.Tensor]:
    """A prefill, or a decode step on a static cache of random keys. Each call repeats the same work."""
    torch.manual_seed(0)
    ids, compiled = (
        torch.randint(1000, (batch, tokens)),
        torch.compile(model, backend=backend, fullgraph=True, dynamic=False),
    )
    if tokens > 1:
        return lambda: compiled(ids, use_cache=False, logits_to_keep=1).logits

    config = model.config
    cache = transformers.StaticCache(config, CONTEXT + 1)
    for layer in range(config.num_hidden_layers):
        keys, values = torch.randn(2, batch, config.num_key_value_heads, CONTEXT, config.head_dim).bfloat16()
        cache.update(keys, values, layer)
    argument = cache_argument(model)

    def step() -> torch.Tensor:
        for layer in cache.layers:
            layer.cumulative_length.fill_(CONTEXT)  # type: ignore[union-attr]
        return compiled(ids, **{argument: cache}).logits

    return step


def time_backend(folder: Path) -> None:
    model = load_transformers(folder)
    for work, batch, tokens in (("decode, batch 1", 1, 1), ("decode, batch 16", 16, 1), ("prefill of 128", 1, CONTEXT)):
        torch.compiler.reset()
        steps = {backend: make_step(model, backend, batch, tokens) for backend in ("inductor", "fusedops")}
        check_agreement(work, steps["fusedops"](), steps["inductor"](), tolerance=0.1)
        report(f"compiled {work}", batch * tokens, take_turns(steps, rounds=25))


def main() -> None:
    sections = {"patch": time_patch, "encoder": time_encoder, "loading": measure_loading, "backend": time_backend}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=sections)
    only = parser.parse_args().only
    print(f"{processor_name()}, {torch.get_num_threads()} threads, transformers {transformers.__version__}")
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        seeded.write_seeded_checkpoint(Path(scratch), seeded.QWEN3_0_6B)
        for name, section in sections.items():
            if only in (None, name):
                section(Path(scratch))


if __name__ == "__main__":
    main()
