"""Keeps users' text as text in a chat, so that only the chat template can write a token such as `<|im_start|>`.

transformers' own `sanitize_control_tokens` looks for whole tokens in the values of the messages. It misses a token in a
key, or one that the template joins from two texts. So the chat is rendered a second time, with the character that opens
a control token masked in all that the user gave. The control tokens of that rendering are the template's own.
"""

import itertools
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from fusedops.engine.messages import Message, with_strings
from fusedops.engine.text import any_of

Render = Callable[[list[Message], Mapping[str, Any]], str]

_FIRST_MASK = 0x3400  # A block of rare ideographs. They are printable, so neither JSON nor repr() escapes them.


def _is_bracketed(text: str) -> bool:
    return text[0] in "<["


class ControlTokens:
    def __init__(self, hf_tokenizer: Any, template: str, reply_marks: Collection[str]) -> None:
        """An assistant writes the `reply_marks` itself, around its thinking and calls, so its content keeps them."""
        named = {*(getattr(hf_tokenizer, "chat_control_tokens", None) or ()), *reply_marks}
        ids = {
            token.content: index
            for index, token in hf_tokenizer.added_tokens_decoder.items()
            if (token.special or token.content in named or (token.content in template and _is_bracketed(token.content)))
            and len(token.content.strip()) > 1  # Whitespace and single characters have no other spelling.
            and index != hf_tokenizer.unk_token_id
        }
        self._hf, self._ids, self._openers = hf_tokenizer, set(ids.values()), sorted({text[0] for text in ids})
        # A letter is masked only where a whole token follows, since the template has to recognise roles and keys.
        starts = {re.escape(text[0] if _is_bracketed(text) else text) for text in ids}
        self._any_start = re.compile("|".join(sorted(starts)) or "(?!)")
        self._any_token, self._any_reply_mark = any_of(ids), any_of(reply_marks)

    def encode(
        self, messages: list[Message], options: Mapping[str, Any], render: Render, encode: Callable[[str], list[int]]
    ) -> list[int]:
        """A chat in which no one spells a control token gets just the ids of `encode`."""
        from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens

        text = render(messages, options)
        ids, used = encode(text), set(text)
        unused = (mask for mask in map(chr, itertools.count(_FIRST_MASK)) if mask not in used and mask.isprintable())
        masks = dict(zip(self._openers, unused, strict=False))
        masked_chat = self._masked(messages, options, masks)
        masked = text if masked_chat == (messages, options) else render(*masked_chat)

        parts = self._any_token.split(masked)
        own_tokens = parts[1::2]
        if self._any_token.findall(text) != own_tokens:
            unmask = str.maketrans({mask: opener for opener, mask in masks.items()})
            parts[::2] = [mark_control_tokens(part.translate(unmask), self._any_token) for part in parts[::2]]
            ids = encode_marked_chat(self._hf, "".join(parts))
        # A tokenizer that normalises text before it looks for its added tokens can make one of other characters.
        if sum(map(self._ids.__contains__, ids)) > len(own_tokens):
            raise ValueError("a message has text that this model's tokenizer can only read as a control token")
        return ids

    def _masked(
        self, messages: list[Message], options: Mapping[str, Any], masks: dict[str, str]
    ) -> tuple[list[Message], dict[str, Any]]:
        def mask(text: str) -> str:
            return self._any_start.sub(lambda start: masks[start[0][0]] + start[0][1:], text)

        def mask_around_marks(text: str) -> str:
            parts = self._any_reply_mark.split(text)
            parts[::2] = map(mask, parts[::2])
            return "".join(parts)

        def masked_value(message: Message, key: str) -> Any:
            is_reply = (message["role"], key) == ("assistant", "content")
            return with_strings(message[key], mask_around_marks if is_reply else mask)

        return (
            [{with_strings(key, mask): masked_value(message, key) for key in message} for message in messages],
            {name: value if name == "chat_template" else with_strings(value, mask) for name, value in options.items()},
        )
