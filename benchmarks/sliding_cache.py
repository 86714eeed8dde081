"""One long request on seeded weights of Gemma-3-1B's shape: `LLM` against itself with a cache that keeps every key.

The two take turns step by step, and must give the same bits. Linux only.
"""

import argparse
import ctypes
import mmap
import random
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

from torch import Tensor

from fusedops import LLM, Completion, SamplingParams
from fusedops.bench.timing import Ratio, processor_name
from fusedops.models.decoder import Decoder
from fusedops.models.layers import state
from fusedops.models.layers.page_groups import PageGroups
from fusedops.models.loader import seeded

NEW_TOKENS = 64
_TINY = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 256}


@dataclass
class Rival:
    llm: LLM
    groups: PageGroups
    seconds: dict[str, list[float]] = field(default_factory=lambda: {"prefill": [], "decode": []})
    most_pages: int = 0
    completion: Completion | None = None

    def step(self) -> None:
        phase, start = "prefill" if self.completion is None else "decode", time.perf_counter()
        self.completion = next(iter(self.llm.step().values()), None)
        self.seconds[phase].append(time.perf_counter() - start)
        self.most_pages = max(self.most_pages, self.llm._engine.loop.scheduler.pool.held)

    @property
    def held_bytes(self) -> int:
        token_bytes = state.page_token_bytes(self.llm.model._decoder.declarations(), self.groups)
        return self.most_pages * self.llm._engine.loop.scheduler.pool.page_size * token_bytes

    @property
    def resident_bytes(self) -> int:
        """This also counts the idle pages that are kept for their prefixes."""
        layers = self.llm._engine.loop._runner._program.state
        return sum(map(resident_bytes_of, {tensor for layer in layers for tensor in layer}))


def resident_bytes_of(tensor: Tensor) -> int:
    start, pages = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE, tensor.nbytes // mmap.PAGESIZE
    flags = (ctypes.c_ubyte * pages)()
    if ctypes.CDLL(None).mincore(ctypes.c_void_p(start), ctypes.c_size_t(pages * mmap.PAGESIZE), flags):
        raise OSError("mincore failed")
    return (pages - bytes(flags).count(0)) * mmap.PAGESIZE


def compare(folder: Path, tokens: int) -> None:
    llm = LLM(folder)
    with mock.patch.object(Decoder, "page_groups", return_value=PageGroups()):
        keeping = Rival(LLM(folder), PageGroups())
    freeing = Rival(llm, llm.model._decoder.page_groups())
    prompt = random.Random(0).choices(range(llm.model.vocab_size), k=tokens - NEW_TOKENS)
    for rival in (freeing, keeping):
        rival.llm.model.generate([prompt[:400]], 2)  # A warm-up.
        rival.llm.add(prompt, SamplingParams(max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=1))
    turn = [freeing, keeping]
    while freeing.completion is None or freeing.completion.finish_reason is None:
        for rival in turn:
            rival.step()
        turn.reverse()
    if freeing.completion != keeping.completion:
        raise RuntimeError("the two caches gave different answers")

    for name, ours, theirs in (
        ("pages held", freeing.held_bytes, keeping.held_bytes),
        ("resident in the cache", freeing.resident_bytes, keeping.resident_bytes),
    ):
        print(f"{name}: {ours / 1e6:.0f} MB against {theirs / 1e6:.0f} MB, {ours / theirs:.2f}x")
    for phase, count in (("prefill", len(prompt)), ("decode", NEW_TOKENS - 1)):
        own, other = freeing.seconds[phase], keeping.seconds[phase]
        print(f"{phase}: {count / sum(own):.1f} tokens/s against {count / sum(other):.1f}, {Ratio.of(own, other)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16384, help="of the prompt and the answer together")
    parser.add_argument("--layers", type=int, default=26, help="every sixth has full attention")
    parser.add_argument("--tiny", action="store_true", help="narrow weights, with the same cache")
    args = parser.parse_args()
    print(f"{processor_name()}: {args.tokens} tokens through {args.layers} layers")
    with tempfile.TemporaryDirectory() as scratch:
        fields = seeded.GEMMA_3_1B | {"num_hidden_layers": args.layers} | (_TINY if args.tiny else {})
        seeded.write_seeded_checkpoint(Path(scratch), fields)
        compare(Path(scratch), args.tokens)


if __name__ == "__main__":
    main()
