"""Perplexity in each weight format, on the opening of Lewis Carroll's Alice's Adventures in Wonderland (1865)."""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

import fusedops

WINDOW = 1024  # Each window starts from an empty cache.
FORMATS: dict[str, dict[str, Any]] = {
    "bf16": {},
    **{quant: {"quant": quant} for quant in ("int8", "fp8", "int4", "uint4", "mxfp4")},
    "bf16, FP8 cache": {"cache_dtype": torch.float8_e4m3fn},
}


def perplexity(model: fusedops.models.Model, ids: list[int]) -> float:
    losses = []
    for start in range(0, len(ids) - 1, WINDOW):
        window = ids[start : start + WINDOW + 1]
        (logits,) = model.extend([window[:-1]], model.new_cache(1, WINDOW), all_logits=True)
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(window[1:]), reduction="none"))
    return float(torch.cat(losses).mean().exp())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("alice.txt"))
    args = parser.parse_args()

    ids = AutoTokenizer.from_pretrained(args.model).encode(args.text.read_text("utf-8-sig"))
    print(f"{args.model}: {len(ids)} tokens in windows of {WINDOW}")
    results = {}
    for name, options in FORMATS.items():
        results[name] = perplexity(fusedops.models.load(args.model, dtype=torch.bfloat16, **options), ids)
        print(f"{name:18}{results[name]:8.3f}{results[name] / results['bf16'] - 1:+8.2%}", flush=True)


if __name__ == "__main__":
    main()
