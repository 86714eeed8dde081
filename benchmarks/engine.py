"""What `LLM` gains and costs on the CPU: shared prefixes, speculation and many requests."""

import argparse
import functools
import random
import statistics
import tempfile
from pathlib import Path
from typing import Any

from fusedops import LLM, SamplingParams
from fusedops.bench.timing import median_seconds, processor_name, wall_seconds
from fusedops.models.loader import seeded

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
FREE_TEXT = [
    "Write a short story about a lighthouse keeper.",
    "Explain how vaccines work.",
    "What should I see on a weekend in Rome?",
    "Why did the Roman Empire fall?",
]
_ids = functools.partial(random.Random(0).choices, range(100_000))


def prefix(folder: Path) -> None:
    llm, times = LLM(folder), []
    for _ in range(3):
        shared = _ids(k=1000)
        runs = [functools.partial(llm.generate, shared + _ids(k=20), SamplingParams(max_tokens=1)) for _ in range(2)]
        times.append([wall_seconds(run) for run in runs])
    first, second = map(statistics.median, zip(*times, strict=True))
    print(f"first token after 1,000 shared tokens and 20 more: {first:.2f} s, then {second:.2f}: {first / second:.1f}x")


def scale(folder: Path) -> None:
    llm, params = LLM(folder, max_batch=8, cache_tokens=512, quant="int4"), SamplingParams(0.6, max_tokens=4)
    few, many = (
        wall_seconds(functools.partial(llm.generate, [_ids(k=8) for _ in range(n)], params)) for n in (48, 480)
    )
    print(f"48 requests in a pool of 512 tokens: {few:.1f} s; 480: {many:.1f} s, {many / few:.1f} times as long")


def speculation(folder: Path) -> None:
    passage = " ".join(Path(__file__).with_name("alice.txt").read_text().split()[:130])
    works: dict[str, list[Any]] = {
        "copying a passage": [f"{passage}\n\nAgain:\n\n{' '.join(passage.split()[:6])}"],
        "free text": [[{"role": "user", "content": text}] for text in FREE_TEXT],
    }
    llms = {"plain": LLM(SMOLLM2), "lookup": LLM(SMOLLM2, speculate="lookup")}
    for work, prompts in works.items():
        tokens: dict[str, int] = {}

        def answer(name: str, prompts: list[Any] = prompts, tokens: dict[str, int] = tokens) -> None:
            run: Any = llms[name].generate if isinstance(prompts[0], str) else llms[name].chat
            tokens[name] = sum(len(run(prompt, SamplingParams(max_tokens=128))[0].token_ids) for prompt in prompts)

        for name in llms:
            answer(name)  # From now on the prompts are cached, so the times are those of decoding.
        seconds = median_seconds({name: functools.partial(answer, name) for name in llms})
        plain, lookup = (tokens[name] / seconds[name] for name in llms)
        print(f"SmolLM2, {work}: {plain:.0f} tokens/s, and with lookup {lookup:.0f}: {lookup / plain:.2f}x")


def main() -> None:
    sections = {section.__name__: section for section in (prefix, scale, speculation)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=list(sections))
    chosen = parser.parse_args().only
    print(f"{processor_name()}; seeded weights of Qwen3-0.6B's shape, unless a model is named")
    with tempfile.TemporaryDirectory() as scratch:
        seeded.write_seeded_checkpoint(Path(scratch), seeded.QWEN3_0_6B)
        for name in chosen:
            sections[name](Path(scratch))


if __name__ == "__main__":
    main()
