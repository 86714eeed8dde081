"""Response templates for transformers' `ResponseParser`, for checkpoints that have none of their own."""

import functools
import re
from typing import Any

from fusedops.engine.replies.formats import CALL_CLOSING, CALL_OPENING, Calls, ThinkingMarks

_NAME = r"(?P<name>[\w.:-]{1,128})"
_NAMED_CALL = {"function": {"name": "{name}", "arguments": "{content}"}}
# What is not JSON comes back as text, and stays in the content where the caller can see it.
_JSON = {"repeats": True, "content": "json", "content_args": {"allow_non_json": True}}
_WHOLE_CALL = _JSON | {"transform": {"function": "{content}"}}

_TURN, _CHANNEL = r"(?:<\|start\|>assistant)?", r"<\|channel\|>"
_MESSAGE = r" ?(?:<\|constrain\|>)? ?\w{0,32}<\|message\|>"  # A content type, such as json, may come before it.
_CUT_HEADER = r"(?:<\|(?:start|channel|constrain)\|>[^<]{0,200})+\Z"
GPT_OSS_ANALYSIS = "<|channel|>analysis<|message|>"
_GPT_OSS_FIELDS = {
    "thinking": {"open_pattern": _TURN + re.escape(GPT_OSS_ANALYSIS), "close": "<|end|>", "repeats": True},
    # The content is all that no other field holds, less the headers of its channels.
    "content": {"close_pattern": rf"<\|end\|>|{_TURN}{_CHANNEL}(?:final|commentary){_MESSAGE}|{_CUT_HEADER}"},
}

_LLAMA_CALLS = {
    "tool_calls": _WHOLE_CALL
    | {"open_pattern": r'(?:\A|(?<=</think>))\s{0,8}(?=\{\s{0,8}"(?:name|type)")|<\|python_tag\|>'}
}
_MISTRAL_CALLS = {
    "tool_calls": _JSON
    | {
        "open_pattern": rf"\[TOOL_CALLS\] ?{_NAME} ?(?:\[CALL_ID\] ?\w{{0,64}})?(?:\[ARGS\]|(?=\{{))",
        "close_pattern": r"(?=\[TOOL_CALLS\])",
        "transform": _NAMED_CALL,
    },
    "tool_calls_in_a_list": _WHOLE_CALL | {"open_pattern": r"\[TOOL_CALLS\](?=\s{0,8}\[)"},
}
_CALL_FIELDS: dict[Calls, dict[str, Any]] = {
    Calls.QWEN: {
        "tool_calls": _WHOLE_CALL | {"open_pattern": rf"{CALL_OPENING}(?=\s{{0,8}}\{{)", "close": CALL_CLOSING},
        "tool_calls_in_tags": {
            "open_pattern": rf"{CALL_OPENING}\s{{0,8}}<function={_NAME}>",
            "close": CALL_CLOSING,
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
            "transform": _NAMED_CALL,
        },
    },
    Calls.GPT_OSS: {
        # The template writes the recipient before the channel, and the model mostly after it.
        "tool_calls": _JSON
        | {
            "open_pattern": rf"{_TURN}(?: to=functions\.{_NAME} ?{_CHANNEL}\w+|{_CHANNEL}\w+ to=functions\.{_NAME})"
            + _MESSAGE,
            "close": "<|end|>",
            "transform": _NAMED_CALL,
        }
    },
    Calls.LLAMA: _LLAMA_CALLS,
    Calls.UNKNOWN: _LLAMA_CALLS,
    Calls.MISTRAL: _MISTRAL_CALLS,
    Calls.MISTRAL_LIST: _MISTRAL_CALLS,
}


@functools.cache
def template_for(calls: Calls, thinking: ThinkingMarks | None, has_tools: bool) -> Any:
    """Returns it compiled, or None if such a reply is all content. Thinking can come only at the start."""
    from transformers.utils.chat_parsing.response_templates import load_response_template

    fields: dict[str, Any] = dict(_GPT_OSS_FIELDS) if calls is Calls.GPT_OSS else {"content": {}}
    if thinking is not None:
        fields["thinking"] = {"open_pattern": rf"\A\s{{0,8}}{re.escape(thinking.opening)}", "close": thinking.closing}
    if has_tools:
        fields |= _CALL_FIELDS[calls]
    # The parser is never given a prompt, so it has no use for the anchor.
    return load_response_template({"start_anchor": "assistant", "fields": fields}) if len(fields) > 1 else None
