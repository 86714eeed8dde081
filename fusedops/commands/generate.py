"""`fusedops generate`. Answers go to standard output, and everything else to standard error."""

import argparse
import contextlib
import sys
import time
from dataclasses import dataclass

import torch

from fusedops import models
from fusedops.commands.text import Messages, Prompter, read_prompts
from fusedops.models import hub
from fusedops.models.config import read_config
from fusedops.models.sampling import Sampler

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_DEFAULT_PROMPT = "In two sentences, why is the sky blue?"
_CHAT_CONTEXT = 32768  # At most, since an accelerator commits a cache's memory up front.


def run(args: argparse.Namespace) -> None:
    # Whatever can be refused is refused before the weights load.
    Sampler(args.temperature, args.top_k, args.top_p, args.seed)
    texts = args.prompt or [_DEFAULT_PROMPT] if args.prompts_file is None else read_prompts(args.prompts_file)
    folder = models.default_checkpoint() if args.model is None else hub.resolve(args.model, hub.TOKENIZER_FILES)
    context = read_config(folder).context
    prompter = Prompter(folder, raw=args.raw, system=args.system, think=args.think)
    if args.chat and not prompter.templated:
        raise ValueError("--chat needs a chat template, but the model has none or --raw was given")
    prompts = [] if args.chat else [prompter.encode([{"role": "user", "content": text}]) for text in texts]
    for number, prompt in enumerate(prompts, 1):
        if not 0 < len(prompt) < context:
            raise ValueError(f"prompt {number} has {len(prompt)} tokens; the model takes 1 to {context - 1}")

    model = models.load(
        folder,
        device=args.device,
        dtype=DTYPES.get(args.dtype),
        quant=args.quant,
        cache_dtype=torch.float8_e4m3fn if args.fp8_cache else None,
        progress=True,
    )
    speaker = _Speaker(model, prompter, args)
    if args.chat:
        _chat(speaker)
    elif len(prompts) == 1:
        speaker.answer(prompts, stream=True)
    else:
        for first in range(0, len(prompts), args.batch_size):
            batch = slice(first, first + args.batch_size)
            for text, answer in zip(texts[batch], speaker.answer(prompts[batch], stream=False), strict=True):
                print(f"> {text}\n{prompter.decode(answer)}\n", flush=True)


@dataclass
class _Speaker:
    model: models.Model
    prompter: Prompter
    args: argparse.Namespace

    def answer(self, prompts: list[list[int]], *, stream: bool, cache: models.KVCache | None = None) -> list[list[int]]:
        """Generates as far as the context allows, then reports the speed."""
        from transformers import TextStreamer

        args, streamer = self.args, TextStreamer(self.prompter.tokenizer, skip_special_tokens=True)
        held = 0 if cache is None else int(cache.lengths[0])
        room = (self.model.context_length if cache is None else cache.max_len) - held - max(map(len, prompts))
        times = [time.perf_counter()]

        def on_token(row: int, token: int) -> None:
            times.append(time.perf_counter())
            if stream:
                streamer.put(torch.tensor([token]))

        answers = self.model.generate(
            prompts,
            min(args.max_new_tokens, room),
            temperature=args.temperature,
            top_k=args.top_k,
            top_p=args.top_p,
            seed=args.seed,
            on_token=on_token,
            cache=cache,
        )
        if stream:
            streamer.end()
        self._report(prompts, answers, held, times[1] - times[0], times[-1] - times[1])
        return answers

    def _report(
        self, prompts: list[list[int]], answers: list[list[int]], held: int, prefill_time: float, decode_time: float
    ) -> None:
        prompt_tokens = sum(map(len, prompts))
        cached = f" after {held} cached" if held else ""
        parts = [f"prefill: {prompt_tokens} tokens{cached}, {prompt_tokens / prefill_time:.0f} tokens/s"]
        # An answer's first token comes from the prefill.
        steps = [
            [held + len(prompt) + step for prompt, answer in zip(prompts, answers, strict=True) if step < len(answer)]
            for step in range(1, max(map(len, answers)))
        ]
        if steps:
            decoded, read = sum(map(len, steps)), sum(map(self.model.bytes_per_step, steps))
            parts.append(
                f"decode: {decoded} tokens, {decoded / decode_time:.1f} tokens/s, {read / decode_time / 1e9:.1f} GB/s"
            )
        if any(answer[-1] not in self.model.eos_token_ids for answer in answers):
            parts.append("stopped at the token limit")
        print(f"[{' | '.join(parts)}]", file=sys.stderr)


def _chat(speaker: _Speaker) -> None:
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives input() line editing and history)

    cache = speaker.model.new_cache(1, min(speaker.model.context_length, _CHAT_CONTEXT))
    messages: Messages = []
    cached: list[int] = []
    while True:
        try:
            line = input(">>> " if sys.stdin.isatty() else "").lstrip("\ufeff").strip()
        except EOFError:
            return
        if line == "/exit":
            return
        if line == "/reset":
            messages = []
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            prompt = speaker.prompter.encode(asked)
            if len(prompt) >= cache.max_len:
                print(f"[that would pass the {cache.max_len}-token context; /reset starts over]", file=sys.stderr)
                continue
            # A template may rewrite earlier turns (Qwen3's drops their reasoning), so keep only what still matches.
            cached = cached[: _shared_prefix(cached, prompt[:-1])]
            cache.truncate(len(cached))
            try:
                (answer,) = speaker.answer([prompt[len(cached) :]], stream=True, cache=cache)
            except KeyboardInterrupt:
                print("\n[interrupted; this turn is forgotten]", file=sys.stderr)
                continue
            cached = prompt + answer[:-1]
            messages = [*asked, {"role": "assistant", "content": speaker.prompter.decode(answer)}]


def _shared_prefix(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))
