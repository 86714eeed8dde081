"""llama.cpp as a rival: writes a Qwen3 or Qwen3.5 checkpoint as GGUF, and drives the library through its C API."""

import ctypes
import json
import random
import weakref
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch
from safetensors.torch import load_file
from tokenizers import pre_tokenizers

from fusedops.models.layers.delta_net import DeltaNet
from fusedops.models.loader.config import read_config

KINDS = {None: ("F16", "BF16"), "int8": ("Q8_0",), "int4": ("Q4_0",)}  # By our name for the format.

_SILENCE = llama_cpp.llama_log_callback(lambda *_: None)
llama_cpp.llama_log_set(_SILENCE, None)
llama_cpp.llama_backend_init()


def _describe_delta_layers(writer: Any, folder: Path) -> None:
    architecture = read_config(folder).architecture
    sizes = next(block.attention for block in architecture.blocks if isinstance(block.attention, DeltaNet))
    pairs = len(architecture.attentions[0].rope.frequencies)
    assert sizes.heads == sizes.key_heads, "llama.cpp wants grouped value heads in another order"
    writer.add_ssm_conv_kernel(sizes.taps)
    writer.add_ssm_state_size(sizes.key_dim)
    writer.add_ssm_group_count(sizes.key_heads)
    writer.add_ssm_time_step_rank(sizes.heads)
    writer.add_ssm_inner_size(sizes.values)
    writer.add_rope_dimension_count(2 * pairs)
    writer.add_rope_dimension_sections([pairs - 2 * (pairs // 3), pairs // 3, pairs // 3, 0])


def _describe_tokenizer(writer: Any, size: int) -> None:
    """A made-up one that is as large as the real one, so that it takes as long to load."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    rng, tokens, merges = random.Random(0), list(letters), dict[str, str]()
    while len(tokens) < size - 1:
        start, letter = rng.choice(tokens), rng.choice(letters)
        if start + letter not in merges:
            merges[start + letter] = f"{start} {letter}"
            tokens.append(start + letter)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([*tokens, "<|im_end|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * len(tokens) + [gguf.TokenType.CONTROL])
    writer.add_token_merges(list(merges.values()))
    writer.add_eos_token_id(size - 1)


def _hybrid_tensor(name: str, tensor: torch.Tensor) -> tuple[str, torch.Tensor]:
    """llama.cpp stores the decay rates rather than their logarithms, and norm weights with their 1 added."""
    if name.endswith("A_log"):
        return name, -tensor.float().exp()
    if name.endswith("conv1d.weight"):
        return name, tensor.float().flatten(1)
    if name.endswith("norm.weight") and "linear_attn" not in name:
        return name, 1 + tensor.float()
    return name.replace("dt_bias", "dt_proj.bias"), tensor


def _write_gguf(folder: Path, path: Path, kind: str) -> None:
    config = json.loads((folder / "config.json").read_text())
    is_hybrid = "linear_num_key_heads" in config
    architecture = gguf.MODEL_ARCH.QWEN35 if is_hybrid else gguf.MODEL_ARCH.QWEN3
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
    writer.add_vocab_size(config["vocab_size"])
    _describe_tokenizer(writer, config["vocab_size"])
    if is_hybrid:
        _describe_delta_layers(writer, folder)

    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        name, tensor = _hybrid_tensor(name, tensor) if is_hybrid else (name, tensor)
        name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if tensor.dim() == 1 or tensor.dtype == torch.float32:
            writer.add_tensor(name, tensor.float().numpy())
        elif kind == "F16":
            writer.add_tensor(name, tensor.half().numpy())
        else:
            writer.add_tensor(name, tensor.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_file(folder: Path, kind: str) -> Path:
    """`kind` is F16, BF16, or a type such as Q4_K_M, which llama.cpp's own quantiser makes with its usual mix."""
    path, source = folder / f"{kind}.gguf", folder / f"{'BF16' if kind == 'BF16' else 'F16'}.gguf"
    if not source.exists():
        _write_gguf(folder, source, source.stem)
    if not path.exists():
        params = llama_cpp.llama_model_quantize_default_params()
        params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(params)):
            raise RuntimeError(f"llama.cpp could not quantise to {kind}")
    return path


def _load(path: Path) -> Any:
    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    if not model:
        raise RuntimeError(f"llama.cpp could not load {path}")
    return model


def _free(context: Any, model: Any) -> None:
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)


class LlamaCpp:
    def __init__(self, folder: Path, kind: str, flash_attention: bool, batch: int, max_length: int) -> None:
        model = _load(gguf_file(folder, kind))
        self._vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        params = llama_cpp.llama_context_default_params()
        params.n_seq_max = batch
        params.n_ctx = params.n_batch = batch * max_length
        params.n_threads = params.n_threads_batch = torch.get_num_threads()
        params.flash_attn_type = int(flash_attention)
        self._context = llama_cpp.llama_init_from_model(model, params)
        self._batch = llama_cpp.llama_batch_init(params.n_batch, 0, 1)
        self._end = 0
        self._chosen: list[int] = []
        weakref.finalize(self, _free, self._context, model)

    def prefill(self, prompts: list[list[int]]) -> list[int]:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        self._chosen = self._run(prompts, 0).argmax(-1).tolist()
        return self._chosen

    def decode(self, steps: int) -> None:
        for _ in range(steps):
            self._chosen = self._run([[token] for token in self._chosen], self._end).argmax(-1).tolist()

    def _run(self, rows: list[list[int]], start: int) -> np.ndarray:
        batch, self._end = self._batch, start + len(rows[0])
        entries = [(row, i, token) for row, tokens in enumerate(rows) for i, token in enumerate(tokens)]
        for at, (row, i, token) in enumerate(entries):
            batch.token[at], batch.pos[at], batch.logits[at] = token, start + i, i + 1 == len(rows[row])
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, row
        batch.n_tokens = len(entries)
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp could not decode")
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), (len(rows), self._vocab))
