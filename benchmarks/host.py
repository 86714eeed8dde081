"""The host's time for a decode step of `LLM`, with the model's own work left out. A GPU cannot run faster than this.

It runs a GPU's scheduling on the CPU: padded steps, each started before the last one's tokens are read.
"""

import argparse
import random
import shutil
import statistics
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from fusedops import LLM, SamplingParams
from fusedops.bench.timing import processor_name, wall_seconds
from fusedops.checkpoints import hub
from fusedops.models import devices
from fusedops.models.loader import seeded
from fusedops.models.runtime import executors
from fusedops.models.runtime.program import Program
from fusedops.models.runtime.sampling import Sampled

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 2, "vocab_size": 49152}
PROMPT_TOKENS, STEPS = 512, 256
# Text draws most of its tokens from a few thousand.
_TOKENS = torch.randint(300, 5300, (1 << 16,), dtype=torch.int32, generator=torch.Generator().manual_seed(0))


def any_tokens(*_: Any) -> Sampled:
    first = random.randrange(len(_TOKENS) - 2048)
    return Sampled(_TOKENS[first : first + 2048])


class NoGraph:
    """Takes the place of a CUDA graph, whose replay costs the host one launch."""

    def __init__(self, *_: Any) -> None:
        pass

    replay = any_tokens


def seconds_a_step(llm: LLM, batch: int) -> float:
    """A short run is taken off a long one, so that reading the prompts does not count."""

    def run(new_tokens: int) -> float:
        prompts = [random.choices(range(300, 5300), k=PROMPT_TOKENS) for _ in range(batch)]
        return wall_seconds(lambda: llm.generate(prompts, SamplingParams(0.6, max_tokens=new_tokens, ignore_eos=True)))

    return (run(64 + STEPS) - run(64)) / STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 256])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    torch.set_num_threads(1)
    print(f"{processor_name()}; sampled requests after {PROMPT_TOKENS} tokens, with their text")
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.dict(devices.TRAITS, cpu=devices.TRAITS["cuda"]._replace(chunk_tokens=(8192, 8192))),
        mock.patch.object(Program, "run", any_tokens),
        mock.patch.object(executors, "Graph", NoGraph),
    ):
        seeded.write_seeded_checkpoint(Path(scratch), seeded.QWEN3_0_6B | SIZES)
        for path in hub.download(TOKENIZER, ["tokenizer*"], None).glob("tokenizer*"):
            shutil.copy(path, scratch)
        llm = LLM(scratch, cache_tokens=1 << 18)
        for batch in args.batches:
            seconds = statistics.median(seconds_a_step(llm, batch) for _ in range(args.rounds))
            print(f"batch {batch}: {seconds * 1e3:.3f} ms a step", flush=True)


if __name__ == "__main__":
    main()
