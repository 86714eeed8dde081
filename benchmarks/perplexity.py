"""Perplexity in each weight format, and the KL divergence from the fp32 model.

The text is the opening of Lewis Carroll's Alice's Adventures in Wonderland (1865). Activations are fp32 unless a row
says bf16.
"""

import argparse
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional
from transformers import AutoTokenizer

import fusedops

WINDOW = 1024  # Each window starts from an empty cache.
FORMATS: dict[str, dict[str, Any]] = {
    "bf16": {"dtype": torch.bfloat16},
    **{quant: {"quant": quant} for quant in ("int8", "fp8", "int6", "int5", "int4", "uint4", "mxfp4")},
    "uint4, groups of 128": {"quant": "uint4", "group_size": 128},
    "bf16, FP8 cache": {"dtype": torch.bfloat16, "cache_dtype": torch.float8_e4m3fn},
}


def log_probabilities(model: fusedops.models.Model, ids: list[int]) -> Iterator[torch.Tensor]:
    """Of each next token, a window at a time."""
    for start in range(0, len(ids) - 1, WINDOW):
        (logits,) = model.extend([ids[:-1][start : start + WINDOW]], model.new_cache(1, WINDOW), all_logits=True)
        yield logits.log_softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("alice.txt"))
    parser.add_argument(
        "--others", nargs="+", default=[], help="folders or GGUF files to measure, in place of the formats"
    )
    args = parser.parse_args()

    ids = AutoTokenizer.from_pretrained(args.model).encode(args.text.read_text("utf-8-sig"))
    print(f"{args.model}: {len(ids)} tokens in windows of {WINDOW}")
    exact = list(log_probabilities(fusedops.models.load(args.model, dtype=torch.float32), ids))
    targets = torch.tensor(ids[1:]).split(WINDOW)

    def report(name: str, windows: Iterable[torch.Tensor], baseline: float | None = None) -> float:
        loss = divergence = 0.0
        for own, reference, target in zip(windows, exact, targets, strict=True):
            loss += float(functional.nll_loss(own, target, reduction="sum"))
            divergence += float(functional.kl_div(own, reference, reduction="sum", log_target=True))
        perplexity = math.exp(loss / (len(ids) - 1))
        change = perplexity / (baseline or perplexity) - 1
        print(f"{name:22}{perplexity:10.3f}{change:+9.2%}{divergence / (len(ids) - 1):9.4f}", flush=True)
        return perplexity

    print(f"{'':22}{'perplexity':>10}{'change':>9}{'KL':>9}")
    baseline = report("fp32", exact)
    for name, options in ({Path(other).name: {"source": other} for other in args.others} or FORMATS).items():
        model = fusedops.models.load(**{"source": args.model, "dtype": torch.float32, **options})
        report(name, log_probabilities(model, ids), baseline)


if __name__ == "__main__":
    main()
