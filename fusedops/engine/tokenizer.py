"""From text and conversations to token ids, by the checkpoint's tokenizer and chat template."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fusedops.models.checkpoints.files import one_line, read_json

Conversation = Sequence[Mapping[str, Any]]

# Text has about four characters to a token. Longer text than this is refused without the cost of tokenising it.
MAX_CHARACTERS_PER_TOKEN = 32

_SURROGATE = re.compile("[\ud800-\udfff]")  # What Python makes of bytes that are not UTF-8.


def is_unicode(text: str) -> bool:
    return text.isascii() or not _SURROGATE.search(text)


def has_tokenizer(folder: Path) -> bool:
    """Without these files, transformers makes an empty tokenizer and says nothing."""
    return any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))


class _Mark(NamedTuple):
    """Where a special token lies in a text, and among its ids."""

    start: int
    end: int
    index: int  # type: ignore[assignment]


class Tokenizer:
    def __init__(self, folder: Path, context: int) -> None:
        from transformers import AutoConfig, AutoTokenizer

        if not has_tokenizer(folder):
            raise FileNotFoundError(f"{folder} has no tokenizer.json")
        try:
            # Given the config, transformers does not read the file again, which it cannot if that has a BOM.
            config = AutoConfig.for_model(**read_json(folder / "config.json"))
            self.hf: Any = AutoTokenizer.from_pretrained(folder, config=config)
            self.backend = self.hf.backend_tokenizer
        except Exception as error:  # The tokenizers library raises plain Exception.
            raise ValueError(f"cannot load the tokenizer in {folder}: {one_line(error)}") from error
        self._context = context
        self._special_ids = {i for i, token in self.hf.added_tokens_decoder.items() if token.special}
        self._last_chat: tuple[str, list[int], list[_Mark]] = "", [], []

    @property
    def has_template(self) -> bool:
        return self.hf.chat_template is not None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        self._check(text)
        return self.hf.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def encode_chat(self, conversation: Conversation, **template_options: Any) -> list[int]:
        """The ids of the conversation, up to where the assistant's answer begins."""
        if not self.has_template:
            raise ValueError("the model has no chat template")
        is_list = isinstance(conversation, Sequence) and len(conversation) > 0
        if not is_list or not all(isinstance(message, Mapping) and "role" in message for message in conversation):
            raise ValueError('a conversation must be a list of messages, such as [{"role": "user", "content": "Hi"}]')
        options = {"add_generation_prompt": not template_options.get("continue_final_message"), **template_options}
        try:
            text = self.hf.apply_chat_template(list(conversation), tokenize=False, **options)
        except Exception as error:  # A template can raise anything.
            raise ValueError(f"the chat template refused the messages: {one_line(error)}") from error
        self._check(text)
        return self._encode_after_last_chat(text)

    def _check(self, text: str) -> None:
        limit = MAX_CHARACTERS_PER_TOKEN * self._context
        if len(text) > limit:
            raise ValueError(f"the prompt has {len(text)} characters; the limit for {self._context} tokens is {limit}")
        if not is_unicode(text):
            raise ValueError("the prompt is not valid UTF-8")

    def _encode_after_last_chat(self, text: str) -> list[int]:
        """Each turn of a chat repeats the earlier ones. No token spans a special one, so what the last text shares with
        this one, up to such a token, keeps its ids."""
        last_text, last_ids, marks = self._last_chat
        kept = next((n for n in reversed(range(len(marks))) if text.startswith(last_text[: marks[n].end])), None)
        offset, _, count = _Mark(0, 0, 0) if kept is None else marks[kept]
        encoded = self.hf(text[offset:], add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        new_marks = [
            _Mark(offset + start, offset + end, count + index)
            for index, (token, (start, end)) in enumerate(
                zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
            )
            if token in self._special_ids
        ]
        ids = last_ids[:count] + encoded["input_ids"]
        self._last_chat = text, ids, marks[: kept or 0] + new_marks
        return ids
