"""A continuous-batching engine for Qwen3, made of nothing but fusedops' public ops over a paged KV cache.

Each step takes the whole prompt of every new request and one token of every running one, in a single batch.
`fusedops.LLM` adds chunked prefill, prefix reuse, preemption, sampling and replay to the same idea.
"""

import argparse
import collections
import itertools
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

import fusedops

PAGE_SIZE = 16


@dataclass
class Request:
    tokens: list[int]
    end: int  # The length at which it is finished.
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # The tokens whose keys and values are in the pages.


class Qwen3:
    def __init__(self, folder: Path) -> None:
        self.config: Any = AutoConfig.from_pretrained(folder)
        self.tensors = {name: t for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}
        self.embedding = self.tensors["model.embed_tokens.weight"]
        self.head = fusedops.preshuffle(self.tensors.get("lm_head.weight", self.embedding))
        self.layers = [self._layer(f"model.layers.{i}.") for i in range(self.config.num_hidden_layers)]
        dim, theta = self.config.head_dim, self.config.rope_parameters["rope_theta"]
        self.frequencies = theta ** -(torch.arange(0, dim, 2) / dim)

    def _layer(self, prefix: str) -> dict[str, Any]:
        def packed(*names: str) -> fusedops.PackedWeight:
            return fusedops.preshuffle(torch.cat([self.tensors.pop(f"{prefix}{name}_proj.weight") for name in names]))

        norms = ("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm")
        return {name: self.tensors[f"{prefix}{name}.weight"] for name in norms} | {
            "qkv": packed("self_attn.q", "self_attn.k", "self_attn.v"),
            "out": packed("self_attn.o"),
            "gate_up": packed("mlp.gate", "mlp.up"),
            "down": packed("mlp.down"),
        }

    def new_cache(self, pages: int) -> Tensor:
        shape = len(self.layers), 2, pages, self.config.num_key_value_heads, PAGE_SIZE, self.config.head_dim
        return torch.empty(shape, dtype=self.embedding.dtype)

    def forward(self, requests: list[Request], cache: Tensor) -> Tensor:
        """Runs the tokens that are not yet cached, and returns the logits after each request's last."""
        new = [(request, at) for request in requests for at in range(request.cached, len(request.tokens))]
        slots = torch.tensor([request.pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for request, at in new])
        angles = torch.tensor([at for _, at in new])[:, None] * self.frequencies
        cos, sin = angles.cos(), angles.sin()
        q_starts = torch.tensor([0, *itertools.accumulate(len(r.tokens) - r.cached for r in requests)])
        seq_lens = torch.tensor([len(request.tokens) for request in requests])
        table = torch.nn.utils.rnn.pad_sequence([torch.tensor(request.pages) for request in requests], batch_first=True)
        config, dtype, eps = self.config, self.embedding.dtype, self.config.rms_norm_eps
        heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]

        residual = self.embedding[[request.tokens[at] for request, at in new]].float()
        for layer, (keys, values) in zip(self.layers, cache, strict=True):
            x = fusedops.rms_norm(residual, layer["input_layernorm"], eps=eps, out_dtype=dtype)
            q, k, v = fusedops.preshuffle_gemm(x, layer["qkv"]).unflatten(1, (-1, config.head_dim)).split(heads, 1)
            norms = {"q_weight": layer["self_attn.q_norm"], "k_weight": layer["self_attn.k_norm"], "eps": eps}
            q = fusedops.qk_norm_rope_cache(q, k, v, cos, sin, keys, values, slots, **norms)
            x = fusedops.flash_varlen_attention(q, keys, values, q_starts, seq_lens, block_table=table)
            residual = fusedops.out_proj_residual(x.flatten(1), layer["out"], residual)
            x = fusedops.rms_norm(residual, layer["post_attention_layernorm"], eps=eps, out_dtype=dtype)
            fusedops.down_proj_writeback(fusedops.swiglu_gemm(x, layer["gate_up"]), layer["down"], residual)
        x = fusedops.rms_norm(residual[q_starts[1:] - 1], self.tensors["model.norm.weight"], eps=eps, out_dtype=dtype)
        return fusedops.preshuffle_gemm(x, self.head, out_dtype=torch.float32)


class Engine:
    def __init__(self, model: Qwen3, pages: int) -> None:
        self.model, self.cache, self.free_pages = model, model.new_cache(pages), list(range(pages))

    def generate(self, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        """Greedily. A request starts once there are pages for all of it, so it never has to be preempted."""
        requests = [Request(list(prompt), len(prompt) + new_tokens) for prompt in prompts]
        waiting, running = collections.deque(requests), list[Request]()
        while waiting or running:
            while waiting and (needed := math.ceil(waiting[0].end / PAGE_SIZE)) <= len(self.free_pages):
                waiting[0].pages = [self.free_pages.pop() for _ in range(needed)]
                running.append(waiting.popleft())
            if not running:
                raise ValueError(f"a request of {waiting[0].end} tokens does not fit in the cache")
            for request, token in zip(running, self.model.forward(running, self.cache).argmax(1).tolist(), strict=True):
                request.cached = len(request.tokens)
                request.tokens.append(token)
            self.free_pages += [page for r in running if len(r.tokens) >= r.end for page in r.pages]
            running = [request for request in running if len(request.tokens) < request.end]
        return [request.tokens[len(prompt) :] for request, prompt in zip(requests, prompts, strict=True)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a dense Qwen3 checkpoint, with its tokenizer")
    parser.add_argument("prompts", nargs="+")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.folder)
    for answer in Engine(Qwen3(args.folder), pages=256).generate(tokenizer(args.prompts).input_ids, 32):
        print(repr(tokenizer.decode(answer)))
