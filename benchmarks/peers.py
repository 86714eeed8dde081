"""`LLM`, llama.cpp and OpenVINO in turn, on the same seeded weights and the same threads.

The weights have Qwen3-0.6B's shape, or Qwen3.5-0.8B's or Gemma-3-1B's for the works of those names. Needs the `peers`
extra. Each peer first tries its settings, and is then timed with its fastest for prefill and its fastest for decode.
"""

import argparse
import functools
import math
import random
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

import openvino_engine
import torch

import fusedops
from fusedops.bench.timing import Machine, Timings, median_seconds, wall_seconds
from fusedops.models.layers.delta_net import DeltaNet
from fusedops.models.loader import seeded
from fusedops.models.loader.config import Config, read_config
from fusedops.models.loader.inventory import tensors_of


class Work(NamedTuple):
    quant: str | None
    batch: int
    context: int
    prefill_rounds: int = 0
    model: str = "Qwen3"
    is_gguf: bool = False  # `quant` is then a type of llama.cpp's, and both read the same file.
    group_size: int = 32  # Ours. OpenVINO's 4-bit weights have groups of 128.


WORKS = {
    "bf16": Work(None, 1, 512, 21),
    "int8": Work("int8", 1, 512, 21),
    "int4": Work("int4", 1, 512, 21),
    "int4-groups-of-128": Work("int4", 1, 512, 21, group_size=128),
    "bf16-batch": Work(None, 16, 16),
    "int8-batch": Work("int8", 16, 16),
    "bf16-long": Work(None, 1, 4096),
    "int4-long": Work("int4", 1, 4096, 3),
    "Q4_K_M": Work("Q4_K_M", 1, 512, 5, is_gguf=True),
    "Q8_0": Work("Q8_0", 1, 512, 5, is_gguf=True),
    "qwen3_5": Work(None, 1, 512, 5, model="Qwen3.5"),
    "gemma3": Work(None, 1, 512, 3, model="Gemma 3"),
}
SHAPES = {"Qwen3": seeded.QWEN3_0_6B, "Qwen3.5": seeded.QWEN3_5_0_8B, "Gemma 3": seeded.GEMMA_3_1B}
STEPS, DECODE_ROUNDS = 6, 9  # A turn's decode steps go on from those of the last.
TRIAL_TOKENS = 512  # Settings are tried on prompts of at most this length.
# How far a rival's first tokens may lie below the bf16 model's best, as a share of how far a random token does.
WORST_SHORTFALL = {None: 0.05, "int8": 0.1, "Q8_0": 0.1, "int4": 0.6, "Q4_K_M": 0.6}
OURS = "fusedops"


class Engine(Protocol):
    def prefill(self, prompts: list[list[int]]) -> list[int]:
        """Drops any earlier requests, and runs these until each has its first token. Returns those."""

    def decode(self, steps: int) -> None:
        """Goes on with them, greedily."""


class Fused:
    def __init__(self, folder: Path, work: Work) -> None:
        if work.is_gguf:
            import llama_cpp_engine

            folder = llama_cpp_engine.gguf_file(folder, str(work.quant))
        quant = None if work.is_gguf else work.quant
        self.llm = fusedops.LLM(folder, quant=quant, group_size=work.group_size, max_batch=16, cache_tokens=8192)
        self._ids: list[int] = []

    def prefill(self, prompts: list[list[int]]) -> list[int]:
        for id in self._ids:
            self.llm.cancel(id)
        params = fusedops.SamplingParams(temperature=0, max_tokens=1000, ignore_eos=True)
        self._ids, started = [self.llm.add(prompt, params) for prompt in prompts], dict[int, fusedops.Completion]()
        while len(started) < len(prompts):
            started |= self.llm.step()
        assert not any(completion.cached_tokens for completion in started.values())
        return [started[id].token_ids[0] for id in self._ids]

    def decode(self, steps: int) -> None:
        for _ in range(steps):
            self.llm.step()


def fresh_prompts(batch: int, length: int) -> list[list[int]]:
    """No two are alike, so that no cache of prefixes helps."""
    return [random.choices(range(100_000), k=length) for _ in range(batch)]


def flops(config: Config, batch: int, tokens: int, mean_keys: float) -> int:
    """For `tokens` new tokens in each row, with logits for the last."""
    model = config.architecture
    weights = sum(math.prod(tensor.shape) for tensor in tensors_of(model) if "proj" in tensor.name)
    attention = sum(
        4 * each.heads * each.head_dim * min(mean_keys, each.window or mean_keys) for each in model.attentions
    )
    # The recurrence takes three products with the state. A chunked form does more, and gets no credit for it.
    delta_nets = [block.attention for block in model.blocks if isinstance(block.attention, DeltaNet)]
    per_token = 2 * weights + attention + sum(6 * each.values * each.key_dim for each in delta_nets)
    return int(batch * (tokens * per_token + 2 * model.vocab * model.hidden))


def peer_settings(work: Work, folder: Path, openvino: Path | None) -> Iterator[dict[str, Callable[[], Engine]]]:
    """For each peer, a way to start it with each of its settings."""
    if work.model == "Gemma 3":  # Neither peer has a converter for it here, so it is held only against the machine.
        return
    import llama_cpp_engine

    size = work.batch, work.context + STEPS * (DECODE_ROUNDS + 4)
    yield {
        f"llama.cpp: {kind}{', flash attention' * flash}": functools.partial(
            llama_cpp_engine.LlamaCpp, folder, kind, flash, *size
        )
        for kind in llama_cpp_engine.KINDS.get(work.quant, [str(work.quant)])
        for flash in (False, True)
    }
    if openvino is not None and work.model == "Qwen3" and not work.is_gguf:
        yield {
            f"OpenVINO: {name}": functools.partial(openvino_engine.OpenVino, openvino, folder, work.quant, name)
            for name in openvino_engine.SETTINGS
        }


def check_tokens(name: str, engine: Engine, work: Work, prompts: list[list[int]], logits: torch.Tensor) -> None:
    """This also warms the engine up."""
    batches = [prompts[first : first + work.batch] for first in range(0, len(prompts), work.batch)]
    tokens = [token for batch in batches for token in engine.prefill(batch)]
    best = logits.amax(-1)
    shortfall = (best - logits[range(len(tokens)), tokens]).sum() / (best - logits.mean(-1)).sum()
    if not shortfall <= WORST_SHORTFALL[work.quant]:
        raise RuntimeError(f"the tokens of {name} fall short of the model's best by {shortfall:.0%}")
    engine.decode(1)


def fastest_settings(engines: dict[str, Engine], work: Work) -> tuple[str, str]:
    """For prefill, and for decode."""
    prompts = fresh_prompts(work.batch, min(work.context, TRIAL_TOKENS))
    prefill = {name: wall_seconds(functools.partial(engine.prefill, prompts)) for name, engine in engines.items()}
    decode = median_seconds({name: functools.partial(engine.decode, 2) for name, engine in engines.items()}, rounds=5)
    return min(prefill, key=prefill.__getitem__), min(decode, key=decode.__getitem__)


def report(work: str, tokens: int, timings: Timings, moved_bytes: int, operations: int) -> None:
    print(f"{work}: {tokens / timings.seconds[OURS]:.1f}, {timings.share(OURS, moved_bytes, operations)}")
    for name, seconds in timings.seconds.items():
        if name != OURS:
            print(f"    {timings.ratio(OURS, name)} against {tokens / seconds:.1f} of {name}", flush=True)


def run(work: Work, folder: Path, machine: Machine, openvino: Path | None) -> None:
    config, ours, short_prompts = read_config(folder), Fused(folder, work), fresh_prompts(max(work.batch, 4), 16)
    logits, _ = (fusedops.models.load(folder) if work.quant else ours.llm.model).prefill(short_prompts, 16)
    check_tokens(OURS, ours, work, short_prompts, logits)
    prefilling: dict[str, Engine] = {OURS: ours}
    decoding = dict(prefilling)
    for settings in peer_settings(work, folder, openvino):
        engines = {name: start() for name, start in settings.items()}
        for name, engine in engines.items():
            check_tokens(name, engine, work, short_prompts, logits)
        for chosen, name in zip((prefilling, decoding), fastest_settings(engines, work), strict=True):
            chosen[name] = engines[name]

    def prefill(engine: Engine) -> None:
        engine.prefill(fresh_prompts(work.batch, work.context))

    precision = work.quant or ("16-bit" if work.model == "Qwen3" else work.model)
    precision += f" in groups of {work.group_size}" if work.quant == "int4" else ""
    if work.prefill_rounds:
        turns = {name: functools.partial(prefill, engine) for name, engine in prefilling.items()}
        timings, operations = (
            machine.time(turns, work.prefill_rounds, math.inf),
            flops(config, work.batch, work.context, work.context / 2),
        )
        report(f"prefill, {precision}, {work.context} tokens", work.context, timings, 0, operations)
    for name, engine in decoding.items():
        if not (work.prefill_rounds and name in prefilling):
            prefill(engine)
        engine.decode(1)
    timings = machine.time(
        {name: functools.partial(e.decode, STEPS) for name, e in decoding.items()}, DECODE_ROUNDS, math.inf
    )
    keys = work.context + STEPS * DECODE_ROUNDS // 2
    moved, operations = ours.llm.model.bytes_per_step([keys] * work.batch), flops(config, work.batch, 1, keys)
    title = f"decode, {precision}, {work.batch} x {work.context} tokens"
    report(title, STEPS * work.batch, timings, STEPS * moved, STEPS * operations)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--openvino", type=Path, metavar="PYTHON", help="that of an environment with OpenVINO")
    args = parser.parse_args()

    machine = Machine()
    random.seed(0)
    print(f"{machine.describe()}; tokens a second, and the median of paired ratios with their range")
    for model, fields in SHAPES.items():
        if works := [WORKS[name] for name in args.only if WORKS[name].model == model]:
            with tempfile.TemporaryDirectory() as scratch:
                seeded.write_seeded_checkpoint(Path(scratch), fields)
                for work in works:
                    run(work, Path(scratch), machine, args.openvino)


if __name__ == "__main__":
    main()
