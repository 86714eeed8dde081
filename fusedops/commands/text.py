"""Between text and token ids: prompt files, the tokenizer and its chat template."""

import sys
from pathlib import Path
from typing import Any

from fusedops.models.files import one_line, read_json

Messages = list[dict[str, str]]


def read_prompts(name: str) -> list[str]:
    """One prompt a line, without the blank lines."""
    data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    try:
        lines = [line.decode("utf-8-sig").strip() for line in data.splitlines()]
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8 text ({error.reason}); save it as UTF-8") from error
    if b"\0" in data:
        raise ValueError(f"{name} is not UTF-8 text (it holds NUL bytes); save it as UTF-8")
    if not any(lines):
        raise ValueError(f"{name} holds no prompts")
    return [line for line in lines if line]


class Prompter:
    """Encodes messages with the model's chat template, or as they are if it has none or `raw` is set."""

    def __init__(self, folder: Path, *, raw: bool, system: str | None, think: bool) -> None:
        self.tokenizer = _load_tokenizer(folder)
        self.templated = not raw and self.tokenizer.chat_template is not None
        if system is not None and not self.templated:
            raise ValueError("--system needs a chat template, but the model has none or --raw was given")
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._think = think

    def encode(self, messages: Messages) -> list[int]:
        messages = self._opening + messages
        if any("\ud800" <= letter <= "\udfff" for message in messages for letter in message["content"]):
            raise ValueError("the prompt is not valid UTF-8")
        if not self.templated:
            return self.tokenizer.encode(messages[-1]["content"], verbose=False)
        text = self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, enable_thinking=self._think
        )
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True)


def _load_tokenizer(folder: Path) -> Any:
    from transformers import AutoConfig, AutoTokenizer

    # Without these, transformers makes an empty tokenizer and says nothing.
    if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise FileNotFoundError(f"{folder} has no tokenizer.json")
    try:
        # Given the config, transformers does not read the file again, which it cannot if that has a BOM.
        return AutoTokenizer.from_pretrained(folder, config=AutoConfig.for_model(**read_json(folder / "config.json")))
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise ValueError(f"cannot load the tokenizer in {folder}: {one_line(error)}") from error
