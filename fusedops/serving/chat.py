"""`/v1/chat/completions`."""

import dataclasses
import uuid
from collections.abc import Sequence
from typing import Any

from fusedops.engine.chat import ChatTemplate
from fusedops.engine.params import SamplingParams
from fusedops.engine.request import Request
from fusedops.engine.request_builder import RequestBuilder
from fusedops.serving import logprobs, tools
from fusedops.serving.bodies import ChatBody, Function
from fusedops.serving.calls import Call, Choice, GeneratingCall, Json, params_of_each_answer
from fusedops.serving.reply import Reply


def start(body: ChatBody, builder: RequestBuilder, model: str) -> Call:
    tokenizer = builder.tokenizer_for("a conversation")
    functions = tools.offered(body, tokenizer.vocabulary)
    options = _template_options(body, tokenizer.template, has_tools=bool(functions))
    messages = [each | {"role": "system"} if each.get("role") == "developer" else each for each in body.messages]
    ids = tokenizer.encode_chat(messages, **options)
    params = _params(body, room=min(builder.context, builder.cache_tokens + 1) - len(ids))
    grammar = tools.grammar_for(body, functions, params, tokenizer.vocabulary) if functions else None
    if functions and grammar is None and not body.parallel_tool_calls:
        params = dataclasses.replace(params, stop=[*params.stop, tools.CLOSING])
    continues = bool(options.get("continue_final_message"))
    choices = [
        _ChatChoice(index, builder.answering(ids, own, continues_text=continues, grammar=grammar), builder, functions)
        for index, own in enumerate(params_of_each_answer(params, body.n, builder))
    ]
    return GeneratingCall(
        body, choices, model, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
    )


def _params(body: ChatBody, room: int) -> SamplingParams:
    """Without a limit, an answer may fill the `room` that the context has left."""
    limits = {body.max_tokens, body.max_completion_tokens} - {None}
    if len(limits) > 1:
        raise ValueError("max_tokens and max_completion_tokens differ; give one of them")
    if body.top_logprobs and not body.logprobs:
        raise ValueError("top_logprobs needs logprobs to be true")
    limit: Any = limits.pop() if limits else max(room, body.min_tokens)
    return SamplingParams(**body.sampling(), max_tokens=limit, logprobs=body.top_logprobs if body.logprobs else None)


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
    template.check_options_from_outside(options)
    return options


class _ChatChoice(Choice):
    def __init__(self, index: int, request: Request, builder: RequestBuilder, functions: Sequence[Function]) -> None:
        super().__init__(index, request, builder)
        self._reply, self._calls = Reply(request.thinking, functions), 0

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
        text, scores = self._take()
        parts = self._reply.add(text, is_last=self.has_ended)
        calls = [
            {"index": index, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": call._asdict()}
            for index, call in enumerate(parts.calls, self._calls)
        ]
        self._calls += len(calls)
        message = {"reasoning_content": parts.reasoning, "content": parts.content, "tool_calls": calls}
        reason, likeliest = self.request.finish_reason, self.request.logprob_count
        return {name: part for name, part in message.items() if part}, {
            "index": self.index,
            "logprobs": None if likeliest is None else logprobs.of_chat(scores, likeliest, self._builder),
            "finish_reason": "tool_calls" if reason == "stop" and self._calls else reason,
        }
