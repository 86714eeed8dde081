"""The official client gets the answers of `LLM`."""

import dataclasses
import json
import re
import typing
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
import torch
import typing_extensions
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_create_params
from support.chat_models import write_reciter

from fusedops import LLM, SamplingParams
from fusedops.serving import bodies

QUESTION = [{"role": "user", "content": "Hi"}]
ASK = {"model": "small", "messages": QUESTION}
NO_THINKING = {"reasoning_effort": "none"}
SETTINGS = {"temperature": 0.9, "top_p": 0.9, "seed": 5, "max_tokens": 20, "frequency_penalty": 0.3, "stop": ["q"]}


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Łódź"]
    rain: bool


WEATHER = openai.pydantic_function_tool(Weather, name="weather")
LOOSE_WEATHER = {"type": "function", "function": {"name": "weather"}}
CLOCK = {"type": "function", "function": {"name": "clock", "description": "Tells the time."}}


@pytest.fixture(scope="module")
def llm(babbler):
    return LLM(babbler)


def test_a_chat(client, llm, chat):
    response = chat(client, **SETTINGS, **NO_THINKING, n=3, logprobs=True, top_logprobs=2, user="me")
    params = [SamplingParams(**SETTINGS | {"seed": seed}, logprobs=2) for seed in (5, 6, 7)]
    expected = llm.chat([QUESTION] * 3, params, enable_thinking=False)
    for choice, completion in zip(response.choices, expected, strict=True):
        assert (choice.message.role, choice.message.content) == ("assistant", completion.text)
        assert choice.finish_reason == completion.finish_reason
        for entry, own in zip(choice.logprobs.content, completion.logprobs, strict=False):
            assert entry.logprob == next(iter(own.values()))
            assert [top.logprob for top in entry.top_logprobs] == sorted(own.values(), reverse=True)[:2]
    usage = expected[0].prompt_tokens, sum(len(completion.token_ids) for completion in expected)
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == usage


def test_the_bytes_of_the_tokens_spell_the_answer(client, chat):
    (choice,) = chat(client, **NO_THINKING, logprobs=True, extra_body={"choices": ["a 😀"]}).choices
    assert (
        b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == choice.message.content == "a 😀"
    )


def test_many_clients_at_once(client, llm):
    def ask(seed):
        return client.completions.create(model="small", prompt="ab", seed=seed, temperature=1).choices[0].text

    with ThreadPoolExecutor(12) as pool:
        texts = list(pool.map(ask, range(24)))
    params = [SamplingParams(1.0, seed=seed, max_tokens=16) for seed in range(24)]
    assert texts == [completion.text for completion in llm.generate(["ab"] * 24, params)]


def test_several_answers_differ_by_default(client):
    choices = client.completions.create(model="small", prompt="ab", n=3, seed=-1).choices
    assert len({choice.text for choice in choices}) == 3


@pytest.mark.parametrize("prompt", [["ab", "c"], [[64, 65], [66]]])
def test_completions(client, llm, prompt):
    body = {"model": "small", "prompt": prompt, "n": 2, **SETTINGS}
    params = [dataclasses.replace(SamplingParams(**SETTINGS), seed=seed) for seed in (5, 6)]
    expected = [completion.text for completion in llm.generate(["ab", "ab", "c", "c"], params * 2)]
    whole, texts = client.completions.create(**body), [""] * 4
    for chunk in client.completions.create(**body, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert [choice.text for choice in whole.choices] == texts == expected
    assert whole.usage.prompt_tokens == 3


def test_an_echo_scores_the_prompt(client, llm):
    (choice,) = client.completions.create(model="small", prompt="aéb", echo=True, logprobs=1, max_tokens=0).choices
    assert (choice.text, choice.logprobs.tokens) == ("aéb", ["a", "\\xc3", "\\xa9", "b"])
    assert (choice.logprobs.text_offset, choice.logprobs.token_logprobs[0]) == ([0, 1, 2, 2], None)
    assert sum(choice.logprobs.token_logprobs[1:]) == pytest.approx(llm.score([("a", "éb")])[0])


@pytest.mark.parametrize(("options", "width"), [({}, 96), ({"encoding_format": "float", "dimensions": 8}, 8)])
def test_embeddings(client, llm, options, width):
    response = client.embeddings.create(model="small", input=["ab", "c"], **options)
    expected = torch.nn.functional.normalize(llm.embed(["ab", "c"])[:, :width])
    torch.testing.assert_close(torch.tensor([each.embedding for each in response.data]), expected)
    assert response.usage.total_tokens == 3


def test_structured_output(client):
    (choice,) = client.chat.completions.parse(**ASK, **NO_THINKING, response_format=Weather).choices
    assert isinstance(choice.message.parsed, Weather)
    (choice,) = client.chat.completions.create(
        **ASK, **NO_THINKING, response_format={"type": "json_object"}, max_tokens=1
    ).choices
    assert (choice.message.content, choice.finish_reason) == ("{", "length")


def test_thinking_and_a_call_are_kept_apart_and_can_be_sent_back(client_of, tmp_path, chat):
    call = '\n{"name": "weather", "arguments": {"city": "Oslo"}}\n'
    script = ["<think>", "\nHmm.\n", "</think>", "\n\nLet me look.\n", "<tool_call>", call, "</tool_call>", "Done."]
    client = client_of(write_reciter(tmp_path, script))
    (choice,) = chat(client, tools=[CLOCK, LOOSE_WEATHER], parallel_tool_calls=False).choices
    message = choice.message
    assert (message.reasoning_content, message.content, choice.finish_reason) == ("Hmm.", "Let me look.", "tool_calls")
    (made,) = message.tool_calls
    assert (made.type, made.function.name, made.function.arguments) == ("function", "weather", '{"city": "Oslo"}')

    earlier = [{"role": "developer", "content": "Be brief."}, *QUESTION, message.model_dump(exclude={"parsed"})]
    result = {"role": "tool", "tool_call_id": made.id, "content": "Rain."}
    (choice,) = chat(client, messages=[*earlier, result], tools=[LOOSE_WEATHER], tool_choice="none").choices
    assert (choice.message.content, choice.finish_reason) == ("".join(script[3:]).lstrip(), "stop")


@pytest.mark.parametrize(
    "options",
    [
        {"tool_choice": {"type": "function", "function": {"name": "weather"}}},
        {"tool_choice": "required", "parallel_tool_calls": False},
        {"logit_bias": {"260": 100, "257": 50}},  # The model would open a call, and then end at once.
        {"logit_bias": {"260": 100, "257": 50}, "response_format": {"type": "json_object"}},
    ],
)
def test_a_forced_or_strict_call_follows_its_schema(client, chat, options):
    choices = chat(client, tools=[WEATHER, CLOCK], n=8, seed=1, temperature=4, **NO_THINKING, **options).choices
    for choice in choices:
        ((call,), reason) = choice.message.tool_calls, choice.finish_reason
        assert (reason, choice.message.content) == ("tool_calls", None)
        arguments = json.loads(call.function.arguments)
        assert Weather(**arguments) if call.function.name == "weather" else arguments == {}
    names = {choice.message.tool_calls[0].function.name for choice in choices}
    assert names == ({"weather"} if isinstance(options.get("tool_choice"), dict) else {"weather", "clock"})


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"audio": {"voice": "x"}}, "audio: this field is not supported"),
        ({"store": True}, "store"),
        ({"n": 129}, "n: .* 128"),
        ({"n": True}, "n: "),
        ({"stop": [1]}, "stop.0"),
        ({"temperature": -1}, "temperature must be"),
        ({"top_logprobs": 1}, "needs logprobs"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        ({"reasoning_effort": "high"}, "reasoning_effort: the model's chat template never reads it"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot have chat_template"),
        ({"chat_template_kwargs": {"conversation": 1}}, "conversation: "),
        ({"response_format": {"type": "json_schema"}}, "must have json_schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}}, "cannot be compiled"),
        ({"tools": [{"type": "custom"}]}, "tools.0"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools.0.function.name: Field required"),
        ({"tools": [CLOCK], "tool_choice": LOOSE_WEATHER}, "not in tools"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}, "image_url"),
        ({"messages": [{"role": "user", "content": "a" * 2000}], "stream": True}, "the prompt has 2018 tokens"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(client, fields, cause):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(**ASK, extra_body=fields)
    assert re.search(cause, refusal.value.body["message"])


def test_tools_are_refused_for_a_model_whose_calls_cannot_be_read(client_of, tiny):
    with pytest.raises(openai.BadRequestError, match=r"tools: .* could not be read"):
        client_of(tiny).chat.completions.create(**ASK, tools=[CLOCK])


def test_there_is_one_model(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("small").id] == ["small"]
    with pytest.raises(openai.NotFoundError, match="only the model 'small'"):
        client.chat.completions.create(**ASK | {"model": "owner/other"})


def test_a_failure_on_the_way_reaches_the_client(client_of, babbler, chat):
    client = client_of(babbler, cache_tokens=32)
    with pytest.raises(openai.APIError, match="raise cache_tokens"):
        chat(client, max_tokens=100, extra_body={"ignore_eos": True})
    assert chat(client, extra_body={"ignore_eos": True}).choices[0].finish_reason == "length"


# These ask for what a text model on its own cannot do, or are the forms of tools that OpenAI has retired.
REFUSED = {"audio", "moderation", "web_search_options", "functions", "function_call"}
REFUSED_VALUES = {"modalities": ["audio"]}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (chat_create_params.CompletionCreateParamsStreaming, bodies.ChatBody),
        (completion_create_params.CompletionCreateParamsStreaming, bodies.CompletionBody),
        (embedding_create_params.EmbeddingCreateParams, bodies.EmbeddingBody),
        (openai.types.chat.ChatCompletionStreamOptionsParam, bodies.StreamOptions),
        (openai.types.chat.ChatCompletionFunctionToolParam, bodies.Tool),
        (openai.types.chat.ChatCompletionAllowedToolChoiceParam, bodies.AllowedTools),
        (openai.types.shared_params.FunctionDefinition, bodies.Function),
        (openai.types.shared_params.response_format_json_schema.JSONSchema, bodies.JsonSchema),
    ],
    ids=lambda kind: kind.__name__,
)
def test_each_field_of_openais_types_is_honoured_harmless_or_refused_on_purpose(theirs, ours):
    honoured = {field.alias or name: field.annotation for name, field in ours.model_fields.items()}
    hints = typing_extensions.get_type_hints(theirs)
    assert hints.keys() - honoured.keys() - set(bodies.HARMLESS_FIELDS) <= REFUSED
    for name in hints.keys() & honoured.keys() - {"model", "stream", "reasoning_effort"}:
        assert literals_in(hints[name]) - literals_in(honoured[name]) == set(REFUSED_VALUES.get(name, ()))


def literals_in(hint):
    parts = typing.get_args(hint)
    return set(parts) if typing.get_origin(hint) is typing.Literal else set().union(*map(literals_in, parts))


def test_what_real_clients_add(client):
    extras = {"verbosity": "low", "service_tier": "flex", "prediction": {"type": "content", "content": "a"}}
    options = {"include_usage": True, "include_obfuscation": True}
    with client.chat.completions.with_streaming_response.create(
        **ASK, **extras, max_tokens=2.0, n=1.0, stream=True, stream_options=options, extra_body={"ignore_eos": True}
    ) as response:
        *chunks, last = [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]
    assert {chunk["usage"] for chunk in chunks} == {None}
    assert {(len(json.dumps(chunk["choices"][0])) + len(chunk["obfuscation"])) % 32 for chunk in chunks} == {0}
    assert last["usage"]["completion_tokens"] == 2


def test_only_the_allowed_tools_are_called(client, chat):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}}
    choices = chat(client, tools=[WEATHER, CLOCK], tool_choice=choice, n=4, temperature=4, **NO_THINKING).choices
    assert {call.function.name for choice in choices for call in choice.message.tool_calls} == {"clock"}


@pytest.mark.parametrize("length", [2000, 100_000])
def test_an_overlong_prompt_has_openais_code(client, length):
    text = "a" * length
    for ask, param in (
        (
            lambda: client.chat.completions.create(model="small", messages=[{"role": "user", "content": text}]),
            "messages",
        ),
        (lambda: client.completions.create(model="small", prompt=text), "prompt"),
        (lambda: client.embeddings.create(model="small", input=text), "input"),
    ):
        with pytest.raises(openai.BadRequestError) as refusal:
            ask()
        assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", param)


def test_the_responses_api_is_said_to_be_absent(client):
    with pytest.raises(openai.NotFoundError, match="does not have the Responses API"):
        client.responses.create(model="small", input="Hi")


def test_an_answer_that_breaks_its_constraint_is_an_error(client, chat):
    with pytest.raises(openai.APIError, match="breaks its constraint") as refusal:
        chat(client, **NO_THINKING, stop="b", extra_body={"choices": ["abc"]})
    assert refusal.value.code == "constraint_not_met"
