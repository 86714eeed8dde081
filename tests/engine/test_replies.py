"""A reply comes apart into thinking, content and calls, in each family's format and wherever its text is cut."""

import functools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.chat_models import Actor, family_tokenizer, write_reciter

from fusedops import LLM, SamplingParams
from fusedops.engine.replies.formats import format_of
from fusedops.engine.replies.reply import Reply, ReplyRules, syntax_after
from fusedops.engine.replies.tools import Tools
from fusedops.engine.stops import StopStrings
from fusedops.engine.text import TextStream, Vocabulary

TYPES = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "unit": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "version": {"$ref": "#/$defs/Version"},
    "level": {"anyOf": [{"allOf": [{"$ref": "#/$defs/Version"}]}, {"type": "null"}]},
    "anything": {},
}
SCHEMAS = {"weather": {"properties": TYPES, "$defs": {"Version": {"enum": ["3.10", "3.11"]}}}}
QUESTION = [{"role": "user", "content": "Hi"}]
SPELLED = "\0"  # In a text here, it keeps the tokenizer from finding a mark, and is then left out.

# As a checkpoint would have it, with marks of its own.
OWN_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "reasoning_content": {"open": "<plan>", "close_pattern": r"</plan>\s*"},
        "tool_calls": {
            "open_pattern": r"<run (?P<name>\w+)>",
            "close_pattern": r"</run>|<\|im_end\|>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close_pattern": r"<\|im_end\|>"},
    },
}


def in_json(**arguments):
    return f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': arguments})}\n</tool_call>"


def in_tags(**arguments):
    tags = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in arguments.items())
    return f"<tool_call>\n<function=weather>\n{tags}</function>\n</tool_call>"


@functools.cache
def reading(family):
    own = {"words": ["<plan>", "</plan>"], "response_template": OWN_TEMPLATE}
    hf = family_tokenizer("qwen3", **own) if family == "own" else family_tokenizer(family)
    reply_format = format_of(hf)
    prompt = hf.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    return hf, reply_format, Vocabulary(hf.backend_tokenizer, reply_format.marks), prompt


def parts_of(text, family="qwen3", stops=(), is_single=False):
    """It reads the text whole, and a token at a time."""
    hf, reply_format, vocabulary, prompt = reading(family)
    ids = [token for piece in text.split(SPELLED) for token in hf.encode(piece)] + [hf.eos_token_id]
    syntax = syntax_after(prompt, reply_format, vocabulary, Tools(SCHEMAS, is_single=is_single), has_grammar=False)
    eos_text = hf.convert_ids_to_tokens if family == "own" else None
    rules, results = ReplyRules(syntax, StopStrings(stops) if stops else None, eos_text=eos_text), []
    for pieces in ([ids], [[token] for token in ids]):
        reply = Reply(TextStream(vocabulary), rules)
        for piece in pieces:
            reply.read(piece, [hf.eos_token_id], is_last=piece[-1] == hf.eos_token_id)
        results.append((reply.reasoning, reply.content, [call.arguments for call in reply.calls]))
        assert reply.stopped or "".join(part.text for part in reply.parts) == text.replace(SPELLED, "")
    assert results[0] == results[1]
    return results[0]


ANALYSIS = "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("family", "text", "expected"),
    [
        ("qwen3", "\nHello <think> <\n", ("", "\nHello <think> <\n", [])),
        ("qwen3", "<think>\nA\n\nB\n</think>\n\nHello", ("A\n\nB", "Hello", [])),
        ("qwen3", "<think>\nCut off", ("Cut off", "", [])),
        ("qwen3", f"<think>A </{SPELLED}think> B</think>C", ("A </think> B", "C", [])),
        ("qwen3", f"<think>{in_json()}</think>{in_json(days=1)}", (in_json(), "", [{"days": 1}])),
        ("qwen3", f"<think>Hmm.\n{in_json(days=1)}\n{in_json()}", ("Hmm.", "", [{"days": 1}, {}])),
        ("qwen3", "<think>I write <tool_call> and", ("I write <tool_call> and", "", [])),
        ("qwen3", f"Sure.\n\n{in_json(days=1)}\n{in_json()}", ("", "Sure.", [{"days": 1}, {}])),
        ("qwen3", in_json(city=in_json(city='"')), ("", "", [{"city": in_json(city='"')}])),
        ("qwen3", in_json(anything="12").removesuffix("</tool_call>"), ("", "", [{"anything": "12"}])),
        ("qwen3", in_json().replace("<tool", f"<{SPELLED}tool"), ("", in_json(), [])),
        ("qwen3.5", "Hmm.\n</think>\n\nHello", ("Hmm.", "Hello", [])),
        ("qwen3.5", f"Hmm.\n{in_tags(days=1)}", ("Hmm.", "", [{"days": 1}])),
        ("qwen3", in_tags(city="12", days=12, unit=None), ("", "", [{"city": "12", "days": 12, "unit": None}])),
        ("qwen3", in_tags(version="3.10", level="3.10"), ("", "", [{"version": "3.10", "level": "3.10"}])),
        ("qwen3", in_tags(city=" a\n", anything=[1]), ("", "", [{"city": " a\n", "anything": [1]}])),
        ("qwen3", in_tags(city="</function>\n</tool_call>"), ("", "", [{"city": "</function>\n</tool_call>"}])),
        *(
            ("qwen3", bad, ("", bad, []))
            for bad in (
                in_json()[:20],
                in_json().replace("weather", "x"),
                "<tool_call>[]</tool_call>",
                in_json(days=float("nan")),
                in_tags(city="a", days=1)[:-40],
            )
        ),
        ("gpt-oss", f"{ANALYSIS}<|channel|>final<|message|>a", ("Hmm.", "a", [])),
        ("gpt-oss", f"{ANALYSIS}<|channel|>fin", ("Hmm.", "", [])),
        ("gpt-oss", "<|channel|>final <|constrain|>json<|message|>{}", ("", "{}", [])),
        (
            "gpt-oss",
            f'{ANALYSIS} to=functions.weather<|channel|>commentary json<|message|>{{"days": 1}}',
            ("Hmm.", "", [{"days": 1}]),
        ),
        (
            "gpt-oss",
            f"{ANALYSIS}<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{}",
            ("Hmm.", "Looking.", [{}]),
        ),
        ("llama", '{"name": "weather", "parameters": {"city": "}"}}', ("", "", [{"city": "}"}])),
        ("llama", '<|python_tag|>{"type": "function", "name": "weather", "parameters": {}}', ("", "", [{}])),
        ("llama", '{"name": "Oslo", "rain": true}', ("", '{"name": "Oslo", "rain": true}', [])),
        ("llama", 'Write {"name": "weather"}', ("", 'Write {"name": "weather"}', [])),
        (
            "mistral",
            '[THINK]Hmm.[/THINK]Sure.[TOOL_CALLS]weather[ARGS]{"days": 1}[TOOL_CALLS]weather[ARGS]{}',
            ("Hmm.", "Sure.", [{"days": 1}, {}]),
        ),
        (
            "mistral",
            f'[TOOL_CALLS]weather[ARGS]{{"city": "[TOOL{SPELLED}_CALLS]"}}',
            ("", "", [{"city": "[TOOL_CALLS]"}]),
        ),
        ("mistral", "[THINK]Hmm.[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{}", ("Hmm.", "", [{}])),
        (
            "mistral-7b",
            '[TOOL_CALLS] [{"name": "weather", "arguments": {"days": 1}, "id": "a"}, {"name": "weather"}]',
            ("", "", [{"days": 1}, {}]),
        ),
        ("own", '<plan>Hmm.</plan> Sure.<run weather>{"days": 1}', ("Hmm.", "Sure.", [{"days": 1}])),
        ("own", "<run weather>{</run>!<run weather>{}</run>", ("", "<run weather>{</run>!", [{}])),
    ],
)
def test_the_parts(family, text, expected):
    assert parts_of(text, family) == expected


def test_a_single_call_ends_the_reply_only_once_it_is_whole():
    text = f"{in_json(city='</tool_call>')}\n{in_json()}Done."
    assert parts_of(text, is_single=True) == ("", "", [{"city": "</tool_call>"}])


def test_a_stop_string_applies_only_to_the_content():
    text = f"<think>a END</think>EN{in_json(city='END')}D, END and more"
    assert parts_of(text, stops=["END"]) == ("a END", "END, ", [{"city": "END"}])


WORDS = {
    "qwen3": ["<think>", "</think>", "<tool_call>", "</tool_call>", in_json(days=1), in_tags(days=2)],
    "gpt-oss": [ANALYSIS, "<|channel|>", "final", "<|message|>", "<|end|>", "commentary to=functions.weather", "{}"],
    "mistral": ["[THINK]", "[/THINK]", "[TOOL_CALLS]", "weather", "[ARGS]", "{}", "["],
    "llama": ["<|python_tag|>", '{"name"', ': "weather"}'],
}


@given(st.data(), st.sampled_from(sorted(WORDS)))
def test_the_cuts_change_nothing_and_no_text_is_lost(data, family):
    words = data.draw(st.lists(st.sampled_from([*WORDS[family], "\n", "<", "a ", '"']), max_size=8))
    reasoning, content, _ = parts_of("".join(words), family)
    assert len(reasoning) + len(content) <= len("".join(words))


def test_a_stop_string_in_the_thinking_ends_a_text_but_not_a_chat(tmp_path):
    llm = LLM(write_reciter(tmp_path, ["<think>", "One. Two", "</think>", "Yes. No"]))
    params = SamplingParams(stop=".")
    (chat,), (text,) = llm.chat(QUESTION, params), llm.generate("a", params)
    assert (chat.reasoning, chat.answer, chat.finish_reason) == ("One. Two", "Yes", "stop")
    assert chat.text == "".join(llm.stream(QUESTION, params)) == "<think>One. Two</think>Yes"
    assert text.text == "<think>One"
    assert llm.chat(QUESTION, SamplingParams(stop="</think>"))[0].text == "<think>One. Two"


def test_gpt_oss_thinks_freely_and_answers_under_the_constraint(tmp_path):
    script = ["<|channel|>", "analysis", "<|message|>", "Hmm.", "<|end|>", "<|start|>", "assistant"]
    actor = Actor(tmp_path, "gpt-oss", [[*script, "<|channel|>", "final", "<|message|>", "Perhaps."]])
    params = [SamplingParams(**actor.playing(0), choices=choices) for choices in (None, ["yes"])]
    free, held = LLM(actor.folder).chat([QUESTION] * 2, params)
    assert (free.reasoning, free.answer, free.finish_reason) == ("Hmm.", "Perhaps.", "stop")
    assert (held.reasoning, held.answer, held.finish_reason) == ("Hmm.", "yes", "stop")


def test_a_checkpoints_own_template_reads_its_replies(tmp_path):
    script = ["<plan>", "Hmm.", "</plan>", "Sure.", '<run weather>{"days": 1}']
    actor = Actor(tmp_path, "qwen3", [script], response_template=OWN_TEMPLATE)
    llm, tools = LLM(actor.folder), [{"type": "function", "function": {"name": "weather"}}]
    (free,) = llm.chat(QUESTION, SamplingParams(**actor.playing(0)), tools=tools)
    call = {"type": "function", "function": {"name": "weather", "arguments": {"days": 1}}}
    assert (free.reasoning, free.answer, free.tool_calls) == ("Hmm.", "".join(script[3:]), [call])
    (held,) = llm.chat(QUESTION, SamplingParams(**actor.playing(0), choices=["yes"]))
    assert (held.reasoning, held.answer) == ("Hmm.", "yes")
