"""What the commands share: from the flags to a checkpoint, sampling settings and a loaded engine."""

import argparse
import dataclasses
import importlib.util
import sys
from pathlib import Path
from typing import Any

import torch

from fusedops import models
from fusedops.checkpoints.hub import resolve_adapter
from fusedops.commands.digests import settings_digest
from fusedops.engine.chat import Conversation
from fusedops.engine.engine import Engine
from fusedops.engine.params import SamplingParams
from fusedops.engine.request import Request
from fusedops.engine.tokenizer import Tokenizer
from fusedops.models.loader.config import read_config
from fusedops.models.loader.finding import DEFAULT_MODEL, resolve
from fusedops.models.loading import usable_device
from fusedops.models.runtime.sampling_settings import Settings

_GPU_FILES = ("/dev/nvidiactl", "/dev/kfd")  # NVIDIA's and AMD's drivers make these.
# The flags that say how to answer. A line of OpenAI's batch file says all of that itself.
ANSWER_FLAGS = (
    "system", "think", "raw", "max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "stop",
    "seed",
)  # fmt: skip
_DECIDING_FLAGS = ("dtype", "quant", "fp8_cache", "sample", *ANSWER_FLAGS)


def say(message: str) -> None:
    print(f"fusedops: {message}", file=sys.stderr)


def sampling_params(args: argparse.Namespace) -> SamplingParams:
    given = {name: getattr(args, name) for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")}
    max_tokens = args.max_new_tokens or SamplingParams.max_tokens
    return SamplingParams(**given, seed=args.seed, max_tokens=max_tokens, stop=args.stop or ())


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


class Checkpoint:
    """What the model's flags name. Making one downloads it, and reads its config and tokenizer."""

    def __init__(self, args: argparse.Namespace, *, may_substitute: bool = False) -> None:
        """With `may_substitute`, another model stands in for a default one that the hub does not serve."""
        if args.model is None and args.revision is not None:
            raise ValueError("--revision needs --model")
        if args.model is None and args.adapter is not None:
            raise ValueError("--adapter needs --model, which names the model that it was trained on")
        self._args, self._device, self.name = args, choose_device(args.device), args.model or DEFAULT_MODEL
        self.folder = (
            models.default_checkpoint()
            if args.model is None and may_substitute
            else resolve(self.name, args.revision, tokenizer=True)
        )
        self._adapter = None if args.adapter is None else resolve_adapter(args.adapter)
        self.context = read_config(self.folder).context
        self.tokenizer = Tokenizer(self.folder, self.context)

    def digest(self) -> str:
        """Of the model, and of the flags that decide an answer."""
        return settings_digest(
            self.folder, self._adapter, {name: getattr(self._args, name) for name in _DECIDING_FLAGS}
        )

    def load(self, max_batch: int | None, cache_tokens: int | None, *, checkpoint_sampling: bool) -> Engine:
        args = self._args
        return Engine(
            self.folder,
            self.tokenizer,
            max_batch=max_batch,
            cache_tokens=cache_tokens,
            speculate=args.speculate,
            checkpoint_sampling=checkpoint_sampling,
            device=self._device,
            adapter=self._adapter,
            dtype=args.dtype,
            quant=args.quant,
            cache_dtype=torch.float8_e4m3fn if args.fp8_cache else None,
            progress=True,
        )


class Session:
    """Making one refuses whatever can be refused before the weights load."""

    def __init__(self, args: argparse.Namespace, *, may_substitute: bool = False) -> None:
        self.args, self.params = args, sampling_params(args)
        self.checkpoint = Checkpoint(args, may_substitute=may_substitute)
        self.context, self.tokenizer = self.checkpoint.context, self.checkpoint.tokenizer
        self.is_templated = not args.raw and self.tokenizer.has_template
        if args.system is not None and not self.is_templated:
            raise ValueError("--system needs a chat template, but the model has none or --raw was given")
        can_think = self.tokenizer.has_template and self.tokenizer.template.reads("enable_thinking")
        if args.think and not can_think:
            raise ValueError("--think needs a chat template with a switch for thinking")
        self._template_options = {"enable_thinking": args.think} if can_think else {}
        if args.system is not None:
            self.encode_chat([{"role": "user", "content": "Hello"}])  # Some templates refuse a system message.

    def load(self, max_batch: int | None, cache_tokens: int | None = None) -> Engine:
        args = self.args
        is_greedy = args.temperature is None and not args.sample and not self.params._settings(Settings()).temperature
        if is_greedy and (args.think or args.seed is not None):
            say("decoding greedily; to sample, pass --sample for the checkpoint's settings, or --temperature")
        return self.checkpoint.load(max_batch, cache_tokens, checkpoint_sampling=args.sample)

    def encode(self, text: str) -> list[int]:
        """As a user's message, or as it is if there is no template."""
        return (
            self.encode_chat([{"role": "user", "content": text}]) if self.is_templated else self.tokenizer.encode(text)
        )

    def encode_chat(self, messages: Conversation) -> list[int]:
        return self.tokenizer.encode_chat(self._with_system(messages), **self._template_options)

    def request(self, engine: Engine, text: str, params: SamplingParams) -> Request:
        """As a user's message, or as it is if there is no template."""
        if not self.is_templated:
            return engine.requests.prompt(text, params)
        return self.chat_request(engine, [{"role": "user", "content": text}], params, {})

    def chat_request(
        self, engine: Engine, messages: Conversation, params: SamplingParams, template_options: dict[str, Any]
    ) -> Request:
        """The options win over the flags."""
        return engine.requests.chat(self._with_system(messages), params, self._template_options | template_options)

    def _with_system(self, messages: Any) -> Any:
        """A conversation's own system message wins."""
        has_own = any(isinstance(first, dict) and first.get("role") == "system" for first in messages[:1])
        return (
            messages
            if self.args.system is None or has_own
            else [{"role": "system", "content": self.args.system}, *messages]
        )
