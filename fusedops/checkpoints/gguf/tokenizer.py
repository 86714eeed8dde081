"""Builds the tokenizer that a GGUF describes.

transformers' own converter takes seconds longer, and splits text wrongly, without a word, by a rule that it lacks.
"""

from typing import Any

from fusedops.checkpoints.gguf.header import Array, Header
from fusedops.checkpoints.settings import require

_PREFIX = "tokenizer.ggml."
_UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 2, 3, 4, 5  # Types of token.
# llama.cpp ends an answer at these too, since many files name only one of them.
_ENDS_OF_TURN = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|endoftext|>", "<|end_of_text|>")
# With these rules, a word that is a token is not merged from its letters.
_WHOLE_WORDS = ("llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "tekken")


def has_tokenizer(header: Header) -> bool:
    return f"{_PREFIX}tokens" in header.metadata


def _vocabulary(header: Header) -> tuple[list[str], list[int]]:
    tokens, types = header.get(f"{_PREFIX}tokens", Array).items(), header.get(f"{_PREFIX}token_type", Array, None)
    if types is not None and types.length != len(tokens):
        raise ValueError(f"it has {len(tokens)} tokens, and {types.length} types of token")
    return tokens, [1] * len(tokens) if types is None else types.items()


def eos_ids(header: Header) -> list[int]:
    ids = {header.get(f"{_PREFIX}{name}_token_id", int, None) for name in ("eos", "eot", "eom")} - {None}
    if has_tokenizer(header):
        pairs = enumerate(zip(*_vocabulary(header), strict=True))
        ids |= {index for index, (token, kind) in pairs if kind == _CONTROL and token in _ENDS_OF_TURN}
    return sorted(ids)


def load(header: Header) -> Any:
    """Returns transformers' tokenizer."""
    from tokenizers import AddedToken, processors
    from transformers import PreTrainedTokenizerFast

    model, (tokens, types) = header.get(f"{_PREFIX}model", str), _vocabulary(header)
    require("tokenizer model", model, model in ("gpt2", "llama"), "gpt2 or llama")
    for key in ("remove_extra_whitespaces", "precompiled_charsmap"):
        require(key, header.metadata.get(_PREFIX + key), not header.metadata.get(_PREFIX + key), "absent")
    # The ids that only pad the vocabulary have no text.
    vocab = {token: index for index, token in enumerate(tokens) if types[index] != _UNUSED}
    ids = {name: header.get(f"{_PREFIX}{name}_token_id", int, None) for name in ("bos", "eos", "unknown", "padding")}
    bos, eos, unknown, padding = (tokens[i] if i is not None and 0 <= i < len(tokens) else None for i in ids.values())
    backend = _byte_level(header, vocab) if model == "gpt2" else _sentencepiece(header, vocab, tokens, unknown)
    backend.add_tokens(
        [
            AddedToken(token, special=kind != _USER_DEFINED, normalized=False)
            for token, kind in zip(tokens, types, strict=True)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    adds_bos = header.get(f"{_PREFIX}add_bos_token", bool, model == "llama" or _rule(header) in _WHOLE_WORDS)
    before = {"bos": ids["bos"]} if adds_bos and bos else {}
    after = {"eos": ids["eos"]} if header.get(f"{_PREFIX}add_eos_token", bool, False) and eos else {}
    added = [{"id": name, "ids": [index], "tokens": [tokens[index]]} for name, index in (before | after).items()]
    backend.post_processor = processors.TemplateProcessing([*before, "$A", *after], None, added)
    hf = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=bos, eos_token=eos, unk_token=unknown, pad_token=padding
    )
    hf.chat_template = _templates(header)
    return hf


def _rule(header: Header) -> str:
    return header.get(f"{_PREFIX}pre", str, "default")


def _byte_level(header: Header, vocab: dict[str, int]) -> Any:
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
    from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

    rule = _rule(header)
    splits: dict[str, list[Any]] = {"gpt-2": [], "smollm": [pre_tokenizers.Digits(individual_digits=True)]}
    if pattern := GGUF_PRE_TOKENIZER_SPLITS.get(rule):
        splits[rule] = [pre_tokenizers.Split(Regex(pattern), "isolated")]
    require(
        f"{_PREFIX}pre",
        rule,
        rule in splits,
        f"one of {', '.join(dict.fromkeys([*splits, *GGUF_PRE_TOKENIZER_SPLITS]))}",
    )
    merges = [tuple(merge.split(" ")) for merge in header.get(f"{_PREFIX}merges", Array).items()]
    backend = Tokenizer(models.BPE(vocab, merges, ignore_merges=rule in _WHOLE_WORDS))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*splits[rule], as_bytes]), decoders.ByteLevel()
    if "qwen" in rule:  # Qwen's own tokenizers do this, and the file does not say so.
        backend.normalizer = normalizers.NFC()
    return backend


def _sentencepiece(header: Header, vocab: dict[str, int], tokens: list[str], unknown: str | None) -> Any:
    from tokenizers import Tokenizer, decoders, models, normalizers
    from transformers.tokenization_utils_base import generate_merges

    scores = dict(zip(tokens, header.get(f"{_PREFIX}scores", Array).items(), strict=True))
    merges = generate_merges(vocab, {token: scores[token] for token in vocab})
    backend = Tokenizer(models.BPE(vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    adds_space = header.get(f"{_PREFIX}add_space_prefix", bool, True)
    backend.normalizer = normalizers.Sequence([*[normalizers.Prepend("▁")] * adds_space, normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", int(adds_space))]
    backend.decoder = decoders.Sequence(steps)
    return backend


def _templates(header: Header) -> str | dict[str, str] | None:
    key = "tokenizer.chat_template"
    named = {name[len(key) + 1 :]: header.get(name, str) for name in header.metadata if name.startswith(f"{key}.")}
    default = header.get(key, str, None)
    return default if not named else named | ({} if default is None else {"default": default})
