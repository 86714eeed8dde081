"""The official client talks with a scripted model of each family, through the makers' own chat templates."""

import json

import openai
import pytest
from support.chat_models import Actor, family_tokenizer, write_babbler

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
DESCRIBED = {"type": "function", "function": WEATHER["function"] | {"description": "Tells the weather."}}
ARGUMENTS = '{"city": "Oslo"}'
JSON_CALL = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
TAGGED_CALL = "\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n"
ANALYSIS = ["<|channel|>", "analysis", "<|message|>", "Hmm.", "<|end|>", "<|start|>", "assistant", "<|channel|>"]

# What a family's model writes before any answer, for a call, and just before its words.
SCRIPTS = {
    "qwen3": (["<think>", "Hmm.", "</think>", "\n\n"], ["<tool_call>", f"\n{JSON_CALL}\n", "</tool_call>"], []),
    "qwen3.5": (["Hmm.", "</think>", "\n\n"], ["<tool_call>", TAGGED_CALL, "</tool_call>"], []),
    "smollm3": (["<think>", "Hmm.", "</think>"], ["<tool_call>", f"\n{JSON_CALL}\n", "</tool_call>"], []),
    "gpt-oss": (
        ANALYSIS,
        ["commentary to=functions.weather ", "<|constrain|>", "json", "<|message|>", ARGUMENTS, "<|call|>"],
        ["final", "<|message|>"],
    ),
    "llama": ([], ["<|python_tag|>", JSON_CALL.replace("arguments", "parameters"), "<|eom_id|>"], []),
    "mistral": (["[THINK]", "Hmm.", "[/THINK]"], ["[TOOL_CALLS]", "weather", "[ARGS]", ARGUMENTS], []),
    "mistral-7b": ([], ["[TOOL_CALLS]", f" [{JSON_CALL}]"], []),
}


@pytest.mark.parametrize("family", SCRIPTS)
def test_three_turns_with_thinking_and_a_call(client_of, tmp_path, chat, family):
    thinking, call, header = SCRIPTS[family]
    actor = Actor(tmp_path, family, [thinking + call, [*thinking, *header, "It rains."]])
    client, messages = client_of(actor.folder), [{"role": "user", "content": "Is it raining in Oslo?"}]

    def turn(script):
        (choice,) = chat(client, messages=messages, tools=[WEATHER], **actor.playing(script)).choices
        messages.append(choice.message)
        assert getattr(choice.message, "reasoning_content", None) == ("Hmm." if thinking else None)
        return choice.message, choice.finish_reason

    message, reason = turn(0)
    (made,) = message.tool_calls
    assert (made.function.name, made.function.arguments, message.content, reason) == (
        "weather",
        ARGUMENTS,
        None,
        "tool_calls",
    )
    for asked in ({"role": "tool", "tool_call_id": made.id, "content": "Rain."}, {"role": "user", "content": "Sure?"}):
        messages.append(asked)
        message, reason = turn(1)
        assert (message.content, message.tool_calls, reason) == ("It rains.", None, "stop")


@pytest.mark.parametrize("family", ["qwen3", "gpt-oss", "llama", "mistral", "mistral-7b", "other"])
def test_a_model_with_no_sense_is_held_to_its_familys_form(client_of, tmp_path, family):
    write_babbler(tmp_path, max_position_embeddings=4096)
    shows_tools = {"chat_template": "{{ tools | tojson }}{{ messages[0].content }}[/INST]"}
    hf = family_tokenizer(family) if family != "other" else family_tokenizer("r1", **shows_tools)
    hf.save_pretrained(tmp_path)
    # It soon closes its thinking, and ends as soon as it may.
    closing = [hf.convert_tokens_to_ids(mark) for mark in ("</think>", "[/THINK]", "<|end|>") if mark in hf.get_vocab()]
    biases = dict.fromkeys([*closing, hf.eos_token_id, hf.encode("]")[0]], 30)
    ask = {"model": "small", "messages": [{"role": "user", "content": "Hi"}], "n": 12, "seed": 0, "temperature": 2}
    client, ask = client_of(tmp_path), ask | {"tools": [DESCRIBED], "logit_bias": biases}

    for choice in client.chat.completions.create(**ask, tool_choice="required").choices:
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        assert {call.function.arguments for call in choice.message.tool_calls} == {ARGUMENTS}

    # An answer in JSON begins just as Llama's calls do.
    schema = CITY | {"properties": {"name": {"const": "Oslo"}}, "required": ["name"]}
    ask["response_format"] = {"type": "json_schema", "json_schema": {"name": "city", "schema": schema}}
    if family == "other":
        with pytest.raises(openai.BadRequestError, match="could not be read"):
            client.chat.completions.create(**ask)
        return
    messages = [choice.message for choice in client.chat.completions.create(**ask | {"n": 32}).choices]
    assert {each.tool_calls[0].function.arguments if each.tool_calls else each.content for each in messages} == {
        ARGUMENTS,
        json.dumps({"name": "Oslo"}),
    }
