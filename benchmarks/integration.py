"""The two ways in for unmodified models, on seeded bf16 weights of Qwen3-0.6B's shape. Compiling takes minutes."""

import argparse
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import fusedops
from fusedops.bench.engines import cache_argument, load_transformers
from fusedops.bench.ops import check_agreement
from fusedops.bench.timing import median_seconds, processor_name
from fusedops.models import seeded

CONTEXT = 128
NEW_TOKENS = 32


def report(work: str, tokens: int, seconds: dict[str, float]) -> None:
    (peer, theirs), (name, ours) = seconds.items()
    print(
        f"{work:28}{peer:>10} {tokens / theirs:6.1f}/s{name:>10} {tokens / ours:6.1f}/s{theirs / ours:7.2f}x",
        flush=True,
    )


def time_patch(folder: Path) -> None:
    """From the first new token to the last, so that prefill does not count."""
    prompt = torch.randint(1000, (1, 16))
    models = {"unpatched": load_transformers(folder), "patched": fusedops.patch(load_transformers(folder))}
    check_agreement("patch", models["patched"](prompt).logits, models["unpatched"](prompt).logits, tolerance=0.1)
    runs = {
        (name, count): functools.partial(model.generate, prompt, max_new_tokens=count, do_sample=False)
        for name, model in models.items()
        for count in (1, 1 + NEW_TOKENS)
    }
    decoder = fusedops.models.load(folder)
    decoder.eos_token_ids = frozenset()
    runs |= {("decoder", n): functools.partial(decoder.generate, prompt.tolist(), n) for n in (1, 1 + NEW_TOKENS)}
    times = dict(zip(runs, median_seconds({str(key): run for key, run in runs.items()}).values(), strict=True))
    for pair in (("unpatched", "patched"), ("decoder", "patched")):
        report("generate, batch 1", NEW_TOKENS, {name: times[name, 1 + NEW_TOKENS] - times[name, 1] for name in pair})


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
        report(f"compiled {work}", batch * tokens, median_seconds(steps, rounds=25))


def main() -> None:
    sections = {"patch": time_patch, "backend": time_backend}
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
