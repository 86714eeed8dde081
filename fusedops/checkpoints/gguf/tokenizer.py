"""Builds the tokenizer that a GGUF describes.

transformers' own converter takes seconds longer, and splits text wrongly, without a word, by a rule that it lacks.
"""

import re
import warnings
from typing import Any

from fusedops.checkpoints.gguf.header import Array, Header
from fusedops.checkpoints.gguf.splitting import SPLITTINGS, Splitting
from fusedops.checkpoints.gguf.vocabulary import (
    BYTE,
    CONTROL,
    NORMAL,
    PREFIX,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    Vocabulary,
)
from fusedops.checkpoints.settings import require

_Merges = list[tuple[str, str]]

_SPACE = "▁"  # As SentencePiece writes it.
_SENTENCEPIECE = Splitting((), adds_bos=True, is_byte_level=False)
_BRACKETED = re.compile(r"<.+>|\[.+\]")


def load(header: Header) -> Any:
    """Returns transformers' tokenizer."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    vocabulary = Vocabulary(header)
    tokens, types, splitting = vocabulary.tokens, vocabulary.types, _splitting(vocabulary)
    for key in ("remove_extra_whitespaces", "precompiled_charsmap"):
        require(key, value := header.metadata.get(PREFIX + key), not value, "absent")
    # The ids that only pad the vocabulary have no text.
    ids = {token: index for index, token in enumerate(tokens) if token and types[index] != UNUSED}
    merges = _sentencepiece_merges(vocabulary, ids) if splitting is _SENTENCEPIECE else _stored_merges(vocabulary, ids)
    named = {role: vocabulary.id_of(role) for role in ("bos", "eos", "unknown", "padding")}
    bos, eos, unknown, padding = (None if i is None or tokens[i] not in ids else tokens[i] for i in named.values())

    fallback = {} if splitting.is_byte_level else {"unk_token": unknown, "fuse_unk": True, "byte_fallback": True}
    backend = Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.whole_words, **fallback))
    _set_text_steps(backend, vocabulary, splitting)
    backend.add_tokens(_added_tokens(header, vocabulary, merges, splitting))
    backend.post_processor = _framing(vocabulary, splitting)
    hf = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=bos, eos_token=eos, unk_token=unknown, pad_token=padding
    )
    hf.chat_template = _templates(header)
    return hf


def _splitting(vocabulary: Vocabulary) -> Splitting:
    model = vocabulary.setting("model", str)
    require("tokenizer model", model, model in ("gpt2", "llama", "gemma4"), "gpt2, llama or gemma4")
    if model == "llama":
        return _SENTENCEPIECE
    name = "gemma4" if model == "gemma4" else vocabulary.setting("pre", str, "")
    if not name:
        advice = "text may be split otherwise than in training; convert the model again"
        warnings.warn(f"this GGUF has no {PREFIX}pre, so {advice}", stacklevel=2)
    require(f"{PREFIX}pre", name, not name or name in SPLITTINGS, "one that llama.cpp has for a model that writes text")
    return SPLITTINGS[name or "default"]


def _stored_merges(vocabulary: Vocabulary, ids: dict[str, int]) -> _Merges:
    """A merge of tokens that the vocabulary lacks could never give an id, so it is left out."""
    pairs = (merge.partition(" ") for merge in vocabulary.setting("merges", Array).items())
    return [(left, right) for left, _, right in pairs if left in ids and right in ids and left + right in ids]


def _sentencepiece_merges(vocabulary: Vocabulary, ids: dict[str, int]) -> _Merges:
    """SentencePiece merges any two neighbours that make a token, and takes the token with the highest score first.

    Without a `tokenizer.model` to read, the converter gives every token the same score. The file's merges then give the
    order, or else the ids do, since SentencePiece numbers its tokens by their scores.
    """
    from transformers.tokenization_utils_base import generate_merges

    pieces = {token: index for token, index in ids.items() if vocabulary.types[index] in (NORMAL, USER_DEFINED)}
    if _has_scores(vocabulary):
        scores = vocabulary.for_each_token("scores", 0.0)
        return generate_merges(pieces, {token: scores[index] for token, index in pieces.items()})
    if (stored := vocabulary.setting("merges", Array, None)) is not None and stored.length:
        return _stored_merges(vocabulary, ids)
    # Runs of spaces have early ids in Llama's and Mistral's vocabularies, but are merged last.
    order = {token: float(-index - len(ids) * (not token.strip(_SPACE))) for token, index in pieces.items()}
    return generate_merges(pieces, order)


def _has_scores(vocabulary: Vocabulary) -> bool:
    pairs = zip(vocabulary.for_each_token("scores", 0.0), vocabulary.types, strict=True)
    return len({score for score, kind in pairs if kind == NORMAL}) > 1


def _set_text_steps(backend: Any, vocabulary: Vocabulary, splitting: Splitting) -> None:
    """Sets what happens to a text before the merges, and how tokens turn back into text."""
    from tokenizers import Regex, decoders, normalizers, pre_tokenizers

    # Older files do not say that Qwen's tokenizers normalise to NFC.
    is_qwen = splitting.is_byte_level and "qwen" in vocabulary.setting("pre", str, "")
    optional = {
        "nfc": normalizers.NFC(), "strip_accents": normalizers.StripAccents(), "lowercase": normalizers.Lowercase(),
    }  # fmt: skip
    steps = [
        step
        for name, step in optional.items()
        if vocabulary.setting(f"normalizer.{name}", bool, is_qwen and name == "nfc")
    ]
    splits: list[pre_tokenizers.PreTokenizer] = [
        pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns
    ]
    if splitting.is_byte_level:
        splits.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
        backend.decoder = decoders.ByteLevel()
    else:
        scheme = _prefix_scheme(vocabulary, splitting)
        if scheme is None:
            steps += [normalizers.Prepend(_SPACE), normalizers.Replace(" ", _SPACE)]
        else:
            splits.insert(0, pre_tokenizers.Metaspace(_SPACE, scheme, split=False))
        to_text = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence(to_text if scheme == "never" else [*to_text, decoders.Strip(" ", 1)])
    if steps:
        backend.normalizer = normalizers.Sequence(steps)
    if splits:
        backend.pre_tokenizer = pre_tokenizers.Sequence(splits)


def _prefix_scheme(vocabulary: Vocabulary, splitting: Splitting) -> str | None:
    """Where a space is put before a text. None is SentencePiece's way, which puts one even before another space."""
    is_sentencepiece = splitting is _SENTENCEPIECE
    scheme = vocabulary.setting("metaspace.prepend_scheme", str, None if is_sentencepiece else "never")
    require("metaspace.prepend_scheme", scheme, scheme in (None, "never", "first", "always"), "never, first or always")
    return "never" if is_sentencepiece and not vocabulary.setting("add_space_prefix", bool, True) else scheme


def _added_tokens(header: Header, vocabulary: Vocabulary, merges: _Merges, splitting: Splitting) -> list[Any]:
    """The tokens that are found in a text as they stand, before it is split. Control tokens are the special ones."""
    from tokenizers import AddedToken

    controls, merged = vocabulary.control_texts(), {left + right for left, right in merges}
    # Without a `tokenizer.model`, the converter also types most control tokens as normal, such as Mistral's [INST].
    has_lost_types = splitting is _SENTENCEPIECE and not _has_scores(vocabulary)
    # Phi-3's tokenizer drops the white space after its marks. The file shows that only by the model's name.
    strips = bool(re.search("phi-?3", header.get("general.name", str, ""), re.IGNORECASE))
    added = []
    for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True):
        if kind in (UNUSED, BYTE) or not token:
            continue
        if kind in (UNKNOWN, CONTROL, USER_DEFINED):
            is_special = kind != USER_DEFINED or token in controls
        elif token in controls and (token not in merged or not splitting.is_byte_level):
            is_special = True  # Qwen has </s> too, but its merges show that it is an ordinary word there.
        elif has_lost_types and token not in merged and _BRACKETED.fullmatch(token):
            is_special = True
        else:
            continue
        rstrip = strips and token not in ("<unk>", "<s>", "<|endoftext|>")
        added.append(AddedToken(token, special=is_special, normalized=False, rstrip=rstrip))
    return added


def _framing(vocabulary: Vocabulary, splitting: Splitting) -> Any:
    """Puts the BOS before a text and the EOS after it, if the model wants them."""
    from tokenizers import processors

    def wanted(role: str, default: bool) -> dict[str, int]:
        index = vocabulary.id_of(role)
        return {role: index} if index is not None and vocabulary.setting(f"add_{role}_token", bool, default) else {}

    before, after = wanted("bos", splitting.adds_bos), wanted("eos", False)
    added = [{"id": role, "ids": [i], "tokens": [vocabulary.tokens[i]]} for role, i in (before | after).items()]
    return processors.TemplateProcessing([*before, "$A", *after], None, added)


def _templates(header: Header) -> str | dict[str, str] | None:
    key = "tokenizer.chat_template"
    names = {name[len(key) + 1 :] or "default": name for name in header.metadata if f"{name}.".startswith(f"{key}.")}
    # An editor's BOM would become the first token of every prompt.
    templates = {name: header.get(stored, str).removeprefix("\ufeff") for name, stored in names.items()}
    return templates if templates.keys() - {"default"} else templates.get("default")
