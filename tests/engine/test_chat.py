"""What a caller passes either reaches the model or is refused."""

import shutil

import pytest
import tokenizers
from support.checkpoints import edit_json

from fusedops import LLM, SamplingParams

# Like Qwen3's, it takes any content but a string for an empty one, and skips a role that it does not know.
TEMPLATE = """
{%- for tool in tools or [] %}{{ tool.name }};{% endfor %}
{%- for message in messages if message.role in ["system", "user", "assistant", "tool"] %}
{{- message.role }}:{{ message.content if message.content is string else "" }}
{%- for call in message.tool_calls or [] %}{{ call.function.name }}({{ call.function.arguments.city }}){% endfor %};
{%- endfor %}
{%- if enable_thinking %}think{% endif %}"""
HI = [{"role": "user", "content": "hi"}]
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "rome"}'}}


@pytest.fixture(scope="module")
def llm(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("chat") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return LLM(folder)


def said(content, role="user", **more):
    return {"role": role, "content": content, **more}


@pytest.mark.parametrize(
    ("messages", "options", "text"),
    [
        ([said([{"type": "text", "text": "hi"}, {"type": "text", "text": " you"}])], {}, "user:hi you;"),
        ([said("hi", tool_calls=None, refusal=None, annotations=[])], {"documents": None}, "user:hi;"),
        ([said("hi", name="ann"), said("so", "assistant", reasoning_content="hm")], {}, "user:hi;assistant:so;"),
        (
            [*HI, said(None, "assistant", refusal="no"), said([{"a": 1}], "tool")],
            {},
            'user:hi;assistant:no;tool:[{"a": 1}];',
        ),
        ([said("", "system"), *HI], {"enable_thinking": True}, "system:;user:hi;think"),
        (
            [*HI, said(None, "assistant", tool_calls=[CALL]), said("sun", "tool", tool_call_id="1", name="weather")],
            {"tools": [{"name": "weather"}]},
            "weather;user:hi;assistant:weather(rome);tool:sun;",
        ),
        (HI, {"chat_template": "{{ tone }} {{ messages[0].content }}", "tone": "dry"}, "dry hi"),
    ],
)
def test_messages_in_openais_form(llm, messages, options, text):
    params = SamplingParams(max_tokens=4, logprobs=0)
    (answer,), (expected,) = llm.chat(messages, params, **options), llm.generate(text, params)
    assert answer.error is None
    assert answer.logprobs == [pytest.approx(entry, abs=1e-4) for entry in expected.logprobs]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "user"}, "it has no content"),
        (said(None), "it has no content"),
        (said([]), "its content must be a string or a list of text parts"),
        (said({"text": "hi"}), "its content must be"),
        (said(7), "its content must be"),
        (said([{"type": "image_url", "image_url": {"url": "a"}}]), "a part of type 'image_url'"),
        (said([{"type": "text"}]), "must have a string as its text"),
        (said([{"type": "text", "text": "hi", "frobnicate": 2}]), "'frobnicate'"),
        (said("hi", frobnicate=2), "never reads 'frobnicate'"),
        (said("hi", "developer"), "leaves out the content of this 'developer' message"),
        (said("", "assistant", tool_calls=[{"function": {"arguments": "{"}}]), "not valid JSON"),
    ],
    ids=str,
)
def test_what_the_model_would_not_see_is_an_error(llm, message, cause):
    good, bad = llm.chat([HI, [*HI, message]], SamplingParams(max_tokens=1))
    assert (good.error, bad.finish_reason) == (None, "error")
    assert bad.error.startswith("message 1: ")
    assert cause in bad.error


@pytest.mark.parametrize("method", ["chat", "stream", "add"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 2}, "'max_tokens': it belongs in SamplingParams"),
        ({"frobnicate": 2}, "'frobnicate': the model's chat template never reads it"),
        ({"tools": [{"name": "weather"}]}, "'tools'"),
        ({"truncation": True}, "'truncation'"),
        ({"content": "hi"}, "'content'"),
    ],
)
def test_a_keyword_that_the_template_never_reads(tiny, method, options, message):
    with pytest.raises(TypeError, match=message):
        getattr(LLM(tiny), method)(HI, **options)


@pytest.mark.parametrize("method", ["stream", "add"])
@pytest.mark.parametrize("name", ["max_tokens", "enable_thinking"])
def test_a_keyword_with_a_plain_prompt(llm, method, name):
    with pytest.raises(TypeError, match=name):
        getattr(llm, method)("hi", **{name: 2})


def test_a_keyword_that_nothing_loads_with():
    with pytest.raises(TypeError, match="frobnicate"):
        LLM("someone/model", frobnicate=2)


@pytest.mark.parametrize(
    "make", [lambda llm: llm.tokenizer("hi"), lambda llm: HI[0], lambda llm: b"hi", lambda llm: {1}]
)
def test_a_container_that_is_no_prompt_is_a_type_error_in_every_method(llm, make):
    given, model = make(llm), llm.model
    calls = [llm.generate, llm.chat, llm.stream, llm.add, llm.score, lambda x: llm.score([(x, "a")])]
    calls += [lambda x: model.generate(x, 1), lambda x: model.prefill(x, 9)]
    calls += [lambda x: model.extend(x, model.new_cache(2, 9)), lambda x: model.decode(x, model.new_cache(2, 9))]
    for call in calls:
        with pytest.raises(TypeError, match=f"cannot be a {type(given).__name__}"):
            call(given)


def test_one_pair_is_not_taken_for_a_list_of_pairs(llm):
    with pytest.raises(TypeError, match="each pair must be a context and a continuation"):
        llm.score(("ab", "cd"))


def test_the_same_chat_gives_the_same_ids(tiny, tmp_path):
    """A special token that is normalised takes the space that the normaliser puts before a text."""
    folder = shutil.copytree(tiny, tmp_path / "model")
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.normalizer = tokenizers.normalizers.Prepend("a")
    backend.add_special_tokens([tokenizers.AddedToken(":", normalized=True, special=True)])
    backend.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=...)
    llm, messages = LLM(folder), [said("a: b")]
    expected = llm.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert [llm._engine.requests.tokenizer.encode_chat(messages) for _ in range(2)] == [expected] * 2
