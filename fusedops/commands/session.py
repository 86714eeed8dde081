"""What `generate` and `batch` share: from the flags to a checkpoint, sampling settings and a loaded engine."""

import argparse
import dataclasses
import importlib.util
import sys
from pathlib import Path
from typing import Any

import torch

from fusedops import models
from fusedops.commands.digests import settings_digest
from fusedops.engine.chat import Conversation
from fusedops.engine.engine import Engine
from fusedops.engine.params import SamplingParams
from fusedops.engine.request import Request
from fusedops.engine.tokenizer import Tokenizer
from fusedops.models.config import read_config
from fusedops.models.finding import DEFAULT_MODEL, resolve
from fusedops.models.loading import usable_device
from fusedops.models.sampling_settings import Settings

_GPU_FILES = ("/dev/nvidiactl", "/dev/kfd")  # NVIDIA's and AMD's drivers make these.
_DECIDING_FLAGS = (
    "dtype", "quant", "fp8_cache", "system", "think", "raw", "max_new_tokens", "sample", "temperature", "top_k",
    "top_p", "min_p", "repetition_penalty", "stop", "seed",
)  # fmt: skip


def say(message: str) -> None:
    print(f"fusedops: {message}", file=sys.stderr)


def sampling_params(args: argparse.Namespace) -> SamplingParams:
    given = {name: getattr(args, name) for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")}
    return SamplingParams(**given, seed=args.seed, max_tokens=args.max_new_tokens, stop=args.stop or ())


def nth_params(params: SamplingParams, index: int) -> SamplingParams:
    """Each prompt of a run gets a seed of its own, so that equal prompts get different samples."""
    return params if params.seed is None else dataclasses.replace(params, seed=(params.seed + index) % 2**64)


def _accelerator() -> str | None:
    if importlib.util.find_spec("torch_npu"):
        importlib.import_module("torch_npu")
    found = torch.accelerator.current_accelerator(check_available=True)
    return found.type if found is not None and found.type in ("cuda", "npu") else None


def choose_device(name: str) -> torch.device:
    device = usable_device((_accelerator() or "cpu") if name == "auto" else name)
    if device.type == "cpu" and torch.cuda.is_available():
        say("running on the CPU although there is a GPU; pass --device auto to use it")
    elif device.type == "cpu" and not torch.backends.cuda.is_built() and any(Path(f).exists() for f in _GPU_FILES):
        say("running on the CPU although there is a GPU, since this build of torch has no GPU support")
    return device


class Session:
    """Making one refuses whatever can be refused before the weights load."""

    def __init__(self, args: argparse.Namespace, *, may_substitute: bool = False) -> None:
        """With `may_substitute`, another model stands in for a default one that the hub does not serve."""
        self.args, self.params = args, sampling_params(args)
        if args.model is None and args.revision is not None:
            raise ValueError("--revision needs --model")
        self._device = choose_device(args.device)
        self._folder = (
            models.default_checkpoint()
            if args.model is None and may_substitute
            else resolve(args.model or DEFAULT_MODEL, args.revision, tokenizer=True)
        )
        self.context = read_config(self._folder).context
        self.tokenizer = Tokenizer(self._folder, self.context)
        self.is_templated = not args.raw and self.tokenizer.has_template
        if args.system is not None and not self.is_templated:
            raise ValueError("--system needs a chat template, but the model has none or --raw was given")
        can_think = self.tokenizer.has_template and self.tokenizer.template.reads("enable_thinking")
        if args.think and not can_think:
            raise ValueError("--think needs a chat template with a switch for thinking")
        self._template_options = {"enable_thinking": args.think} if can_think else {}
        if args.system is not None:
            self.encode_chat([{"role": "user", "content": "Hello"}])  # Some templates refuse a system message.

    def digest(self) -> str:
        """Of the model, and of the flags that decide an answer."""
        flags = {name: getattr(self.args, name) for name in _DECIDING_FLAGS}
        return settings_digest(self._folder, flags)

    def load(self, max_batch: int | None, cache_tokens: int | None = None) -> Engine:
        args = self.args
        is_greedy = args.temperature is None and not args.sample and not self.params._settings(Settings()).temperature
        if is_greedy and (args.think or args.seed is not None):
            say("decoding greedily; to sample, pass --sample for the checkpoint's settings, or --temperature")
        return Engine(
            self._folder,
            self.tokenizer,
            max_batch=max_batch,
            cache_tokens=cache_tokens,
            speculate=args.speculate,
            checkpoint_sampling=args.sample,
            device=self._device,
            dtype=args.dtype,
            quant=args.quant,
            cache_dtype=torch.float8_e4m3fn if args.fp8_cache else None,
            progress=True,
        )

    def encode(self, text: str) -> list[int]:
        """As a user's message, or as it is if there is no template."""
        return (
            self.encode_chat([{"role": "user", "content": text}]) if self.is_templated else self.tokenizer.encode(text)
        )

    def encode_chat(self, messages: Conversation) -> list[int]:
        return self.tokenizer.encode_chat(self._with_system(messages), **self._template_options)

    def request(self, engine: Engine, given: str | Conversation, params: SamplingParams) -> Request:
        """For a prompt, or for the messages of a conversation."""
        if isinstance(given, str) and not self.is_templated:
            return engine.requests.prompt(given, params)
        messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
        return engine.requests.chat(self._with_system(messages), params, self._template_options)

    def _with_system(self, messages: Any) -> Any:
        """A conversation's own system message wins."""
        has_own = any(isinstance(first, dict) and first.get("role") == "system" for first in messages[:1])
        return (
            messages
            if self.args.system is None or has_own
            else [{"role": "system", "content": self.args.system}, *messages]
        )
