"""`/v1/chat/completions`."""

import json
import secrets
import string
from typing import Any

from fusedops.engine.chat import ChatTemplate
from fusedops.engine.params import SamplingParams
from fusedops.engine.replies.reader import Kind
from fusedops.engine.replies.tools import ToolCall
from fusedops.engine.request import Request
from fusedops.engine.request_builder import RequestBuilder
from fusedops.serving import limits, logprobs, tools
from fusedops.serving.bodies import ChatBody
from fusedops.serving.calls import Call, Choice, GeneratingCall, Json, sampling_params

_CALL_ID_LENGTH = 9  # Mistral's chat templates take back only an id of so many letters and digits.


def start(body: ChatBody, builder: RequestBuilder, model: str) -> Call:
    tokenizer = builder.tokenizer_for("a conversation")
    callable_tools = tools.callable_in(body, tokenizer.reply_format)
    options = _template_options(body, tokenizer.template, has_tools=callable_tools is not None)
    messages = [each | {"role": "system"} if each.get("role") == "developer" else each for each in body.messages]
    ids = tokenizer.encode_chat(messages, **options)
    limits.check_body_limit(len(ids) * body.n, limits.MAX_PROMPT_TOKENS, "tokens of prompts")
    params = _params(body, builder, room=min(builder.context, builder.cache_tokens + 1) - len(ids))
    rules = builder.rules(params, is_chat=True, tools=callable_tools)
    requests = builder.answers(ids, rules, continues_text=bool(options.get("continue_final_message")), count=body.n)
    choices = [_ChatChoice(index, request, builder) for index, request in enumerate(requests)]
    return GeneratingCall(
        body, choices, model, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
    )


def _params(body: ChatBody, builder: RequestBuilder, room: int) -> SamplingParams:
    """Without a limit, an answer may fill the `room` that the context has left."""
    lengths = {body.max_tokens, body.max_completion_tokens} - {None}
    if len(lengths) > 1:
        raise ValueError("max_tokens and max_completion_tokens differ; give one of them")
    if body.top_logprobs and not body.logprobs:
        raise ValueError("top_logprobs needs logprobs to be true")
    limit = lengths.pop() if lengths else max(room, body.min_tokens)
    return sampling_params(body, builder, max_tokens=limit, logprobs=body.top_logprobs if body.logprobs else None)


def _template_options(body: ChatBody, template: ChatTemplate, *, has_tools: bool) -> dict[str, Any]:
    options = dict(body.chat_template_kwargs)
    if "tools" in options:
        raise ValueError("tools belongs in the body itself, not in chat_template_kwargs")
    if has_tools:
        options["tools"] = [
            tool.model_dump(exclude_unset=True, exclude={"function": {"strict"}}) for tool in body.tools
        ]
    if body.reasoning_effort == "none" and template.reads("enable_thinking"):
        options["enable_thinking"] = False
    elif body.reasoning_effort is not None:
        options["reasoning_effort"] = body.reasoning_effort
    if body.verbosity is not None and template.reads("verbosity"):
        options["verbosity"] = body.verbosity
    template.check_options_from_outside(options)
    return options


class _ChatChoice(Choice):
    def __init__(self, index: int, request: Request, builder: RequestBuilder) -> None:
        super().__init__(index, request, builder)
        self._parts = self._calls = 0

    def whole(self) -> Json:
        message, choice = self._read()
        for call in message.get("tool_calls", ()):
            del call["index"]
        content = None if "tool_calls" in message else ""
        return choice | {"message": {"role": "assistant", "content": content, "refusal": None} | message}

    def delta(self) -> Json | None:
        message, choice = self._read()
        has_news = message or self.has_ended or (choice["logprobs"] or {}).get("content")
        return choice | {"delta": message} if has_news else None

    def opening(self) -> Json:
        """OpenAI's client needs each choice to begin in order, with a chunk that has no text."""
        return {"index": self.index, "logprobs": None, "finish_reason": None, "delta": {"role": "assistant"}}

    def _read(self) -> tuple[Json, Json]:
        """What is new of the message, and the choice's other fields."""
        scores = self._take()
        parts = self.request.reply().parts[self._parts :]
        calls = [_described(*each) for each in enumerate((call for part in parts for call in part.calls), self._calls)]
        self._parts, self._calls = self._parts + len(parts), self._calls + len(calls)
        message = {
            "reasoning_content": "".join(part.text for part in parts if part.kind is Kind.REASONING),
            "content": "".join(part.text for part in parts if part.kind is Kind.CONTENT),
            "tool_calls": calls,
        }
        reason, likeliest = self._finish_reason, self.request.logprob_count
        return {name: part for name, part in message.items() if part}, {
            "index": self.index,
            "logprobs": None if likeliest is None else logprobs.of_chat(scores, likeliest, self._builder),
            "finish_reason": "tool_calls" if reason == "stop" and self._calls else reason,
        }


def _described(index: int, call: ToolCall) -> Json:
    own_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_CALL_ID_LENGTH))
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"index": index, "id": own_id, "type": "function", "function": function}
