"""From text and conversations to token ids, by the checkpoint's tokenizer and chat template."""

import functools
from pathlib import Path
from typing import Any

from fusedops.engine.chat import Chat, ChatTemplate, Conversation
from fusedops.engine.control_tokens import ControlTokens
from fusedops.engine.replies.formats import format_of
from fusedops.engine.text import Vocabulary, is_unicode
from fusedops.models.loader.tokenizer_files import load_tokenizer

# Text has about four characters to a token. Longer text than this is refused without the cost of tokenising it.
MAX_CHARACTERS_PER_TOKEN = 32
# Tokenising takes hundreds of bytes a token. So a long text is first counted in parts, to see whether it can fit.
_PART_CHARACTERS = 1 << 16
_TOKENS_PER_CUT = 64  # The most that cutting a text is taken to add.


class TooLongError(ValueError):
    """The prompt does not fit. OpenAI's clients know this error by a code of its own."""


class Tokenizer:
    def __init__(self, folder: Path, context: int) -> None:
        self.hf: Any = load_tokenizer(folder)
        if not hasattr(self.hf, "backend_tokenizer"):
            raise ValueError(f"cannot use the tokenizer in {folder}: {type(self.hf).__name__} is not supported")
        self.template, self.reply_format = ChatTemplate(self.hf), format_of(self.hf)
        self.vocabulary = Vocabulary(self.hf.backend_tokenizer, self.reply_format.marks)
        self._control_tokens = functools.lru_cache(8)(
            functools.partial(ControlTokens, self.hf, reply_marks=self.reply_format.marks_in_content)
        )
        self._context = context

    @property
    def has_template(self) -> bool:
        return self.hf.chat_template is not None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        self._check(text)
        return self.hf.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def encode_chat(self, conversation: Conversation, /, **options: Any) -> list[int]:
        """The ids of the conversation, up to where the assistant's answer begins."""
        return self.encode_checked(self.template.checked(conversation, options))

    def encode_checked(self, chat: Chat) -> list[int]:
        encode = functools.partial(self.encode, add_special_tokens=False)
        if (sanitises := chat.options.get("sanitize_control_tokens")) is False:
            return encode(self.template.render(*chat))
        if sanitises not in (None, True):
            raise ValueError(f"sanitize_control_tokens must be true or false, got {sanitises!r:.80}")
        try:
            return self._control_tokens(self.template.source(chat.options)).encode(*chat, self.template.render, encode)
        except RecursionError:
            raise ValueError("the conversation is nested too deeply") from None

    def _check(self, text: str) -> None:
        limit = MAX_CHARACTERS_PER_TOKEN * self._context
        if len(text) > limit:
            raise TooLongError(
                f"the prompt has {len(text)} characters; the limit for {self._context} tokens is {limit}"
            )
        if not is_unicode(text):
            raise ValueError("the prompt is not valid UTF-8")
        if len(text) <= max(self._context, _PART_CHARACTERS):
            return
        least_tokens = 0
        for start in range(0, len(text), _PART_CHARACTERS):
            part = self.hf.encode(text[start : start + _PART_CHARACTERS], add_special_tokens=False, verbose=False)
            least_tokens += len(part) - _TOKENS_PER_CUT
            if least_tokens > self._context:
                raise TooLongError(f"the prompt has more tokens than the model's context of {self._context}")
