"""llama.cpp as a rival: writes a Qwen3 checkpoint as GGUF, and drives the library through its C API."""

import ctypes
import json
import weakref
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch
from safetensors.torch import load_file

from fusedops.bench.engines import STEPS

_SILENCE = llama_cpp.llama_log_callback(lambda *_: None)
llama_cpp.llama_log_set(_SILENCE, None)
llama_cpp.llama_backend_init()


def _write_gguf(folder: Path, path: Path, kind: str) -> None:
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "qwen3")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("no_vocab")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        name = names.get_name(name, try_suffixes=(".weight",))
        if tensor.dim() == 1 or kind == "F16":
            writer.add_tensor(name, (tensor.float() if tensor.dim() == 1 else tensor.half()).numpy())
        else:
            writer.add_tensor(name, tensor.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def load(folder: Path, kind: str) -> Any:
    """`kind` is F16, BF16, Q8_0 or Q4_0. llama.cpp's own quantiser makes the last two, with its usual mix."""
    path, source = folder / f"{kind}.gguf", folder / f"{'BF16' if kind == 'BF16' else 'F16'}.gguf"
    if not source.exists():
        _write_gguf(folder, source, source.stem)
    if not path.exists():
        params = llama_cpp.llama_model_quantize_default_params()
        params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(params)):
            raise RuntimeError(f"llama.cpp could not quantise to {kind}")
    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    if not model:
        raise RuntimeError(f"llama.cpp could not load {path}")
    return model


class LlamaCpp:
    def __init__(self, model: Any, prompts: list[list[int]], flash_attention: bool) -> None:
        self._prompts, self._length = prompts, len(prompts[0])
        self._vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        params = llama_cpp.llama_context_default_params()
        params.n_seq_max = len(prompts)
        params.n_ctx = params.n_batch = len(prompts) * (self._length + STEPS)
        params.n_threads = params.n_threads_batch = torch.get_num_threads()
        params.flash_attn_type = int(flash_attention)
        self._context = llama_cpp.llama_init_from_model(model, params)
        self._batch = llama_cpp.llama_batch_init(params.n_batch, 0, 1)
        weakref.finalize(self, llama_cpp.llama_free, self._context)

    def prefill(self) -> torch.Tensor:
        return torch.tensor(self._run(self._prompts, 0))

    def decode(self) -> None:
        tokens = [prompt[-1:] for prompt in self._prompts]
        for step in range(STEPS):
            tokens = self._run(tokens, self._length - 1 + step).argmax(-1, keepdims=True).tolist()

    def _run(self, rows: list[list[int]], start: int) -> np.ndarray:
        """Replaces whatever each row holds from `start` on."""
        batch = self._batch
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), -1, start, -1)
        entries = [(row, i, token) for row, tokens in enumerate(rows) for i, token in enumerate(tokens)]
        for at, (row, i, token) in enumerate(entries):
            batch.token[at], batch.pos[at], batch.logits[at] = token, start + i, i + 1 == len(rows[row])
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, row
        batch.n_tokens = len(entries)
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp could not decode")
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), (len(rows), self._vocab))
