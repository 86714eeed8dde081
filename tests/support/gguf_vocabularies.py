"""GGUF files that hold only a made-up vocabulary, and a way to see where a tokenizer splits a text."""

import re
from pathlib import Path

import gguf
from transformers.convert_slow_tokenizer import bytes_to_unicode

from fusedops.checkpoints.gguf.splitting import SPLITTINGS
from fusedops.models.loader.tokenizer_files import load_tokenizer

RECORDED_SPLITS = Path(__file__).parents[1] / "models" / "data" / "llama_cpp_splits.json"
# Any two pre-tokenizers that differ split this in different places.
TELLING_TEXT = (
    "He's OK, I'LL say we'VE camelCase x_y1 (a.b) .net $5+`7`=1234567 12 3.14159 ½²\n\n\tgo!\n/usr;\r\n"
    "      東京タワー한국어、ไทย हिन्दी q\u0303z می\u200c\u062e\u0648\u0627\u0647\u0645 привет 😀… !!\n \n  end  "
)
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


def comparable(rule, text=TELLING_TEXT):
    """Takes out of a text what llama.cpp splits otherwise than the model's own pattern, which is the one we have."""
    if rule in ("flint", "youtu", "tiny_aya", "cohere2moe", "kimi-k2"):  # It ignores case in these, and Kimi's marks.
        text = re.sub("[\u0303\u093e-\u094d]", "", text.lower())
    if any("Lu}\\p{Lt}" in pattern for pattern in SPLITTINGS[rule].patterns):  # It sees only ASCII's lower case.
        text = re.sub("[\u0430-\u044f]", "", text)
    if rule in ("afmoe", "tiny_aya", "cohere2moe"):  # It leaves a number's first digits on the text before them.
        text = re.sub(r"(?<=[^\da-z])(?=\d)", "x", text.replace("½²", ""))
    return text


def write_vocabulary(path, tokens, model="gpt2", **settings):
    """The settings are keys under `tokenizer.ggml`, with two underscores for a dot."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(settings.pop("name", "test"))
    for key, value in ({"model": model, "tokens": tokens} | settings).items():
        kind = gguf.GGUFValueType.UINT32 if key.endswith("_id") else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"tokenizer.ggml.{key.replace('__', '.')}", value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def write_telling_vocabulary(path, rule, text):
    """Its merges grow a token from any place in the text, so its tokens end only where the pre-tokenizer splits.

    It also has a word that no merge makes, which shows whether whole words are looked up first.
    """
    letter_of, is_byte_level = bytes_to_unicode(), SPLITTINGS[rule].is_byte_level
    letters = "".join(letter_of[byte] for byte in text.encode()) if is_byte_level else text.replace(" ", "▁")
    merges = {}
    for start in range(len(letters)):
        for end in range(start + 2, min(start + 24, len(letters)) + 1):
            merges.setdefault(letters[start:end], f"{letters[start : end - 1]} {letters[end - 1]}")
    merges = {token: merge for token, merge in merges.items() if not token.startswith(letters[:2])}
    alphabet = list(letter_of.values()) if is_byte_level else [*BYTE_TOKENS, *sorted(set(letters))]
    tokens = ["<s>", "<mask>", *alphabet, letters[:2], *merges]
    return write_vocabulary(
        path, tokens, pre=rule, merges=list(merges.values()), bos_token_id=0, eos_token_id=0,
        token_type=[3, 3, *[1] * (len(tokens) - 2)],
    )  # fmt: skip


def token_lengths(path, ids):
    """A short record of the ids, in which the BOS is 0."""
    tokens = load_tokenizer(path).convert_ids_to_tokens(ids)
    return " ".join(str(len(token) if index else 0) for index, token in zip(ids, tokens, strict=True))
