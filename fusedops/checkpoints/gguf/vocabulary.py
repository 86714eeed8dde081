"""A GGUF's tokens and their roles. Many files mislabel them, so some are known by their text, as in llama.cpp."""

from typing import Any

from fusedops.checkpoints.gguf.header import Array, Header

PREFIX = "tokenizer.ggml."
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # The types of token.

# These end an answer in any vocabulary that has them. A file has room to name only some of its own.
_ENDS = {
    "<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|eot|>", "<|end|>", "<|return|>",
    "<|call|>", "<|calls|>", "<|flush|>", "<end_of_turn>", "<end_of_utterance>", "</s>", "<eos>", "<turn|>",
    "<|tool_response>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~[", "<|ifm|im_end|>", "<\uff5cend▁of▁sentence\uff5c>",
}  # fmt: skip
# These marks of fill-in-the-middle end an answer too, unless the file gives another id for the same role.
_ENDS_OF_CODE = {
    "fim_pad": {"<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"},
    "fim_rep": {"<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"},
    "fim_sep": {"<|file_sep|>", "<|plamo:file_separator|>"},
}
# Its other marks end nothing, but are control tokens as well.
_MARKS_OF_CODE = {
    *(mark.format(part) for mark in ("<|fim_{}|>", "<fim-{}>", "<fim_{}>", "<|code_{}|>", "<|{}|>", "<|plamo:fim_{}|>")
      for part in ("prefix", "suffix", "middle")),
    *(mark.format(part) for mark in ("<{}>", "▁<{}>") for part in ("PRE", "SUF", "MID")),
    *(f"<\uff5cfim▁{part}\uff5c>" for part in ("begin", "hole", "end")),
}  # fmt: skip
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # For a file that gives none.


def has_tokenizer(header: Header) -> bool:
    return f"{PREFIX}tokens" in header.metadata


class Vocabulary:
    def __init__(self, header: Header) -> None:
        self._header = header
        self.tokens: list[str] = self.setting("tokens", Array).items() if has_tokenizer(header) else []
        self.types: list[int] = self.for_each_token("token_type", NORMAL)

    def setting(self, name: str, kind: Any, default: Any = ...) -> Any:
        return self._header.get(PREFIX + name, kind, default)

    def for_each_token(self, name: str, default: Any) -> list[Any]:
        if (values := self.setting(name, Array, None)) is None:
            return [default] * len(self.tokens)
        if values.length < len(self.tokens):
            raise ValueError(f"it has {len(self.tokens)} tokens, and {values.length} entries in {PREFIX}{name}")
        return values.items()[: len(self.tokens)]

    def id_of(self, role: str) -> int | None:
        """Some files write -1, or the largest integer, for a role that no token has."""
        default = _SENTENCEPIECE_IDS.get(role) if self.setting("model", str, None) == "llama" else None
        for index in (self.setting(f"{role}_token_id", int, None), default):
            if index is not None and (0 <= index < len(self.tokens) or not self.tokens):
                return index
        return None

    def end_ids(self) -> list[int]:
        """The ids at which llama.cpp ends an answer."""
        named = (self.id_of(role) for role in ("eos", "eot", "eom", *_ENDS_OF_CODE))
        texts, ids = self._end_texts(), {index for index in named if index is not None}
        ids |= {index for index, token in enumerate(self.tokens) if token in texts}
        if not self.tokens:
            return sorted(ids)
        ends = {self.tokens[index]: index for index in ids}
        # In gpt-oss and Solar Open, <|end|> closes only one message of a turn.
        if ends.keys() & {"<|call|>", "<|calls|>"} and ends.keys() & {"<|return|>", "<|flush|>"}:
            ids.discard(ends.get("<|end|>", -1))
        return sorted(ids - {ends.get("</s>")} if self._has_html_tags() else ids)

    def control_texts(self) -> set[str]:
        """The texts that are control tokens whatever type the file gives them."""
        return (self._end_texts() | _MARKS_OF_CODE) - ({"</s>"} if self._has_html_tags() else set())

    def _end_texts(self) -> set[str]:
        texts = _ENDS.union(*(marks for role, marks in _ENDS_OF_CODE.items() if self.id_of(role) is None))
        return texts | {"<|user|>", "<|observation|>"} if self.setting("pre", str, None) == "flint" else texts

    def _has_html_tags(self) -> bool:
        """In Gemma, PLaMo and Beam, </s> is the tag of HTML. Each is known by a token that only it has."""
        marks = ("<|tool_response>", "<|plamo:eos|>", '<rfl:parameter name="', "<start_of_turn>")
        return any(mark in self.tokens for mark in marks)
