"""What a line of `fusedops batch` may have beside its prompt, and OpenAI's batch file."""

import json

import openai
import peft
import pytest
import transformers

from fusedops import LLM, SamplingParams

QUESTION = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "clock"}}]


def openai_line(custom_id, route="chat/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": f"/v1/{route}", "body": {"model": "any"} | body}


OPENAI_LINES = [
    openai_line("a", messages=QUESTION, n=3, seed=1, max_tokens=9, reasoning_effort="none"),
    openai_line("é", "completions", prompt="ab"),
    openai_line("c", "embeddings", input=["ab", "c"]),
]


@pytest.fixture
def batch(run, babbler, tmp_path):
    def batch(lines, *options, status=0):
        (tmp_path / "in").write_text("".join(f"{json.dumps(x) if isinstance(x, dict) else x}\n" for x in lines))
        err = run(
            "batch", tmp_path / "in", "--output", tmp_path / "out", "--model", babbler, *options, status=status
        ).err
        return (
            list(map(json.loads, (tmp_path / "out").read_bytes().splitlines())) if (tmp_path / "out").exists() else err
        )

    return batch


def test_the_fields_of_a_line(batch, babbler):
    lines = [
        {
            "messages": QUESTION,
            "tools": TOOLS,
            "chat_template_kwargs": {"enable_thinking": True},
            "metadata": {"a": [1]},
        },
        {"prompt": "Hi", "raw": True, "metadata": None},
        {"prompt": "Hi", "choices": ["yes"]},
    ]
    llm, params = LLM(babbler), SamplingParams(max_tokens=8)
    first, second, third = batch(lines, "--max-new-tokens", 8)
    (expected,) = llm.chat(QUESTION, params, tools=TOOLS, enable_thinking=True)
    assert (first["token_ids"], first["prompt_tokens"]) == (expected.token_ids, expected.prompt_tokens)
    assert (second["token_ids"], third["answer"]) == (llm.generate("Hi", params)[0].token_ids, "yes")
    assert (first["metadata"], second["metadata"], "metadata" in third) == ({"a": [1]}, None, False)


def test_fields_that_cannot_be_honoured(batch):
    bad = {
        "raw is for a prompt": {"messages": QUESTION, "raw": True},
        "raw must be true or false": {"prompt": "a", "raw": "yes"},
        "tools needs the chat template": {"prompt": "a", "raw": True, "tools": TOOLS},
        "mood: the model's chat template never reads it": {"prompt": "a", "chat_template_kwargs": {"mood": 1}},
        "Invalid type": {"prompt": "a", "json_schema": {"type": "x"}},
    }
    for cause, result in zip(bad, batch([line | {"metadata": 7} for line in bad.values()], status=1), strict=True):
        assert (cause in result["error"], result["metadata"]) == (True, 7)


def test_openais_file_gets_openais_results(batch, babbler):
    results, llm = batch(OPENAI_LINES, "--batch-size", 2), LLM(babbler)
    assert [(r["custom_id"], r["response"]["status_code"], r["error"]) for r in results] == [
        (i, 200, None) for i in "aéc"
    ]
    kinds = openai.types.chat.ChatCompletion, openai.types.Completion, openai.types.CreateEmbeddingResponse
    chat, text, vectors = (kind.model_validate(r["response"]["body"]) for kind, r in zip(kinds, results, strict=True))
    expected = llm.chat(
        [QUESTION] * 3, [SamplingParams(1.0, seed=s, max_tokens=9) for s in (1, 2, 3)], enable_thinking=False
    )
    assert [choice.message.content for choice in chat.choices] == [completion.text for completion in expected]
    assert text.choices[0].text == llm.generate("ab", SamplingParams(max_tokens=16))[0].text
    assert [each.embedding for each in vectors.data] == llm.embed(["ab", "c"]).tolist()


def test_bad_lines_of_openais_file_spare_the_others(batch):
    good = OPENAI_LINES[1]
    bad_lines = ['{"custom_id": "a", ', good | {"url": "/v1/responses"}, good | {"custom_id": 1}, {"prompt": "a"}]
    bad_bodies = [openai_line("d", messages=QUESTION, **fields) for fields in ({"audio": 1}, {"stream": True})]
    *results, last = batch([*bad_lines, *bad_bodies, good], status=1)
    for result, cause in zip(results, ["line 1: it is not valid JSON", "url", "custom_id", "prompt"], strict=False):
        assert (cause in result["error"]["message"], result["response"]) == (True, None)
    assert [result["response"]["body"]["error"]["param"] for result in results[4:]] == ["audio", "stream"]
    assert last["response"]["status_code"] == 200


@pytest.mark.parametrize("junk", [["id,prompt"], ["[]", "{}", '{"custom_id": "a", ']])
@pytest.mark.parametrize("good", [OPENAI_LINES[1], {"prompt": "a", "max_tokens": 1}], ids=["openai", "plain"])
def test_junk_at_the_top_of_a_file_spoils_only_its_own_lines(batch, junk, good):
    assert [bool(result["error"]) for result in batch([*junk, good, good], status=1)] == [True] * len(junk) + [
        False
    ] * 2


def test_an_adapter_answers_and_counts_in_the_digest(batch, run, babbler, tmp_path):
    settings = peft.LoraConfig(r=4, lora_alpha=64, target_modules="all-linear", init_lora_weights=False)
    base = transformers.AutoModelForCausalLM.from_pretrained(babbler)
    peft.get_peft_model(base, settings).save_pretrained(adapter := tmp_path / "adapter")
    params, line = SamplingParams(max_tokens=16), {"prompt": "ab", "raw": True, "max_tokens": 16}
    (plain,), (adapted,) = (LLM(babbler, adapter=each).generate("ab", params) for each in (None, adapter))
    assert batch([line], "--adapter", adapter)[0]["token_ids"] == adapted.token_ids != plain.token_ids
    options = ["--model", babbler, "--adapter", adapter, "--raw", "--max-new-tokens", 16]
    assert run("generate", *options, "--prompt", "ab").out == f"{adapted.text}\n"
    resumed = run("batch", tmp_path / "in", "--output", tmp_path / "out", "--model", babbler, "--resume", status=1)
    assert "another model or other flags" in resumed.err


def test_a_flag_that_the_bodies_would_ignore_is_refused(batch):
    assert "--temperature is not for OpenAI's batch file" in batch(OPENAI_LINES, "--temperature", 0, status=1)


@pytest.mark.parametrize("kept_bytes", [0, 30, 200])
def test_openais_file_resumes(batch, tmp_path, kept_bytes):
    expected = batch(OPENAI_LINES)
    first, second, _ = (tmp_path / "out").read_bytes().splitlines(keepends=True)
    (tmp_path / "out").write_bytes(first + second[:kept_bytes])
    results = batch(OPENAI_LINES, "--resume")
    assert [results[0], results[2]] == [expected[0], expected[2]]
    assert results[1]["response"]["body"]["choices"] == expected[1]["response"]["body"]["choices"]
    assert batch([OPENAI_LINES[0] | {"body": {}}, *OPENAI_LINES], "--resume", status=1) == results
