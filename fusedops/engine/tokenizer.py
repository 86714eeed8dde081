"""From text and conversations to token ids, by the checkpoint's tokenizer and chat template."""

from pathlib import Path
from typing import Any

from fusedops.engine.chat import ChatTemplate, Conversation
from fusedops.engine.text import Vocabulary, is_unicode
from fusedops.models.loader.tokenizer_files import load_tokenizer

# Text has about four characters to a token. Longer text than this is refused without the cost of tokenising it.
MAX_CHARACTERS_PER_TOKEN = 32
# Tokenising takes hundreds of bytes a token. So a long text is first counted in parts, to see whether it can fit.
_PART_CHARACTERS = 1 << 16
_TOKENS_PER_CUT = 64  # The most that cutting a text is taken to add.


class Tokenizer:
    def __init__(self, folder: Path, context: int) -> None:
        self.hf: Any = load_tokenizer(folder)
        if not hasattr(self.hf, "backend_tokenizer"):
            raise ValueError(f"cannot use the tokenizer in {folder}: {type(self.hf).__name__} is not supported")
        self.vocabulary, self.template = Vocabulary(self.hf.backend_tokenizer), ChatTemplate(self.hf)
        self._context = context

    @property
    def has_template(self) -> bool:
        return self.hf.chat_template is not None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        self._check(text)
        return self.hf.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def encode_chat(self, conversation: Conversation, /, **options: Any) -> list[int]:
        """The ids of the conversation, up to where the assistant's answer begins."""
        messages = self.template.checked(conversation, options)
        ids = self.encode(self.template.apply(messages, options), add_special_tokens=False)
        # Only transformers' own tokenising can tell a special token that a user typed from one of the template's.
        sanitises = options.get("sanitize_control_tokens", getattr(self.hf, "sanitize_control_tokens", False))
        return self.template.apply(messages, options, tokenize=True) if sanitises else ids

    def _check(self, text: str) -> None:
        limit = MAX_CHARACTERS_PER_TOKEN * self._context
        if len(text) > limit:
            raise ValueError(f"the prompt has {len(text)} characters; the limit for {self._context} tokens is {limit}")
        if not is_unicode(text):
            raise ValueError("the prompt is not valid UTF-8")
        if len(text) <= max(self._context, _PART_CHARACTERS):
            return
        least_tokens = 0
        for start in range(0, len(text), _PART_CHARACTERS):
            part = self.hf.encode(text[start : start + _PART_CHARACTERS], add_special_tokens=False, verbose=False)
            least_tokens += len(part) - _TOKENS_PER_CUT
            if least_tokens > self._context:
                raise ValueError(f"the prompt has more tokens than the model's context of {self._context}")
