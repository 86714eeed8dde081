"""Text in and out: against transformers on real weights, and the incremental decoder by itself."""

import shutil
from unittest import mock

import pytest
import tokenizers
import torch
import transformers
from checkpoints import LETTERS, SMOLLM2, edit_json
from hypothesis import given
from hypothesis import strategies as st

from fusedops import LLM, SamplingParams
from fusedops.engine.text import TextStream

QUESTIONS = [
    "What is the capital of France?",
    "Write two lines about rain.\nThen stop.",
    "Count to five in Chinese: 一, 二,",
]


def asking(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def llm():
    return LLM(SMOLLM2, dtype="float32", max_batch=4)


@pytest.fixture(scope="module")
def theirs():
    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)


@pytest.mark.slow
def test_greedy_chat_is_transformers_text(llm, theirs):
    completions = llm.chat([asking(text) for text in QUESTIONS], SamplingParams(max_tokens=24))
    for text, completion in zip(QUESTIONS, completions, strict=True):
        inputs = llm.tokenizer.apply_chat_template(asking(text), add_generation_prompt=True, return_tensors="pt")
        ids = theirs.generate(**inputs, max_new_tokens=24, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert completion.token_ids == ids.tolist()
        assert completion.text == llm.tokenizer.decode(ids, skip_special_tokens=True).rstrip("\ufffd")
    assert (completions[0].text, completions[0].finish_reason) == ("The capital of France is Paris.", "stop")
    assert "".join(llm.stream(asking(QUESTIONS[2]), SamplingParams(max_tokens=24))) == completions[2].text


def test_scores_are_transformers(llm, theirs):
    pairs = [("The capital of France is", " Paris"), ("The capital of France is", " a kind of soup."), ("Par", "is")]
    expected = []
    for context, continuation in pairs:
        first, rest = llm.tokenizer.encode(context), llm.tokenizer.encode(continuation)
        with torch.no_grad():
            logprobs = theirs(torch.tensor([first + rest])).logits[0, len(first) - 1 : -1].log_softmax(1)
        expected.append(float(logprobs[range(len(rest)), rest].sum()))
    assert llm.score(pairs) == pytest.approx(expected, abs=1e-3)


def test_a_stop_string_across_tokens(llm):
    prompt, params = "one, two, three,", SamplingParams(max_tokens=12, stop=["ive, s", "never"])
    (completion,) = llm.generate(prompt, params)
    assert (completion.text, completion.finish_reason, len(completion.token_ids)) == (" four, f", "stop", 5)
    assert list(llm.stream(prompt, params)) == [" four", ",", " f"]


def test_closing_a_stream_cancels_its_request(llm):
    stream = llm.stream("one, two, three,")
    assert next(stream) == " four"
    stream.close()
    assert llm.step() == {}
    assert llm._loop.scheduler.running == []


def test_a_long_chat_tokenises_each_turn_about_once(llm):
    tokenizer, messages, seen = llm._intake.tokenizer, [], []
    call = type(tokenizer.hf).__call__
    with mock.patch.object(
        type(tokenizer.hf), "__call__", lambda hf, text, **o: (seen.append(len(text)), call(hf, text, **o))[1]
    ):
        for turn in range(400):
            messages += [{"role": "user", "content": f" question {turn} "}]
            ids = tokenizer.encode_chat(messages)
            messages += [{"role": "assistant", "content": f"\nanswer {turn}"}]
    assert ids == llm.tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    assert sum(seen) < 11 * sum(seen[:40])
    messages[4]["content"] = "An earlier turn, rewritten."
    assert (
        tokenizer.encode_chat(messages)
        == llm.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )


def streamed(tokenizer, ids, stops=(), continued=()):
    stream = TextStream(tokenizer, stops, continued)
    for token in ids:
        if not stream.stopped:
            stream.add(token)
    stream.finish()
    return stream.pieces


def byte_fallback_tokenizer():
    """As Llama 2's: a word's token holds its leading space, and the decoder strips the text's first one."""
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁": 256, "a": 257, "▁a": 258}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    steps = tokenizers.normalizers
    tokenizer.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    steps = tokenizers.decoders
    tokenizer.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    return tokenizer


texts = st.text("ab é\n漢🙂", max_size=30)


@given(text=texts, stop=st.text("ab é🙂", min_size=1, max_size=4), by_bytes=st.booleans())
def test_a_stream_shows_no_part_of_a_character_or_of_a_stop_string(llm, text, stop, by_bytes):
    tokenizer = byte_fallback_tokenizer() if by_bytes else llm.tokenizer.backend_tokenizer
    ids = tokenizer.encode(text).ids
    assert "".join(streamed(tokenizer, ids, [stop])) == text.partition(stop)[0]
    assert text.startswith("".join(streamed(tokenizer, ids[:-1])))


@given(ids=st.lists(st.sampled_from([0x41, 0xE6, 0xBC, 0xA2, 0xFF, 258]), max_size=12))
def test_bytes_that_are_not_text_do_not_end_a_stream(ids):
    assert "".join(streamed(byte_fallback_tokenizer(), [257, *ids, 258, 258])).endswith(" a a")


def test_a_continuation_keeps_its_leading_space():
    tokenizer = byte_fallback_tokenizer()
    assert streamed(tokenizer, [258, 258], continued=[258]) == [" a", " a"]
    assert streamed(tokenizer, [258, 258]) == ["a", " a"]
    assert streamed(tokenizer, [257], continued=[258, 0xE6]) == ["a"]


def test_a_long_line_is_never_decoded_again(llm):
    """The decoder's state is the tokens that it decodes at each step."""
    stream = TextStream(llm.tokenizer.backend_tokenizer, ["never"])
    for token in llm.tokenizer.encode(" word" * 4000):
        stream.add(token)
        assert len(repr(stream._undecoded) + stream._held) < 10
    assert stream.pieces == [" word"] * 4000


def test_the_tokenizers_eos_ends_an_answer(tiny, tmp_path):
    (free,) = LLM(tiny).generate("hello", SamplingParams(max_tokens=20))
    index = next(i for i in range(3, 20) if free.text[i] not in free.text[:i] + "hello")
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "tokenizer_config.json", eos_token=free.text[index])
    (ended,) = LLM(tmp_path).generate("hello", SamplingParams(max_tokens=20))
    assert (ended.text, ended.token_ids[-1], ended.finish_reason) == (
        free.text[:index],
        LETTERS.index(free.text[index]),
        "stop",
    )


def test_bad_text_is_refused_before_it_is_tokenised(tiny):
    llm = LLM(tiny)
    with mock.patch.object(llm.tokenizer, "encode", side_effect=AssertionError):
        long, broken = llm.generate(["x" * 6401, "caf\udce9"])
    assert long.error == "the prompt has 6401 characters; the limit for 200 tokens is 6400"
    assert (broken.text, broken.error) == ("", "the prompt is not valid UTF-8")
    good, bad = llm.chat([asking("hello"), [{"content": "hello"}]], SamplingParams(max_tokens=2))
    assert (len(good.text), bad.error.startswith("a conversation must be a list of messages")) == (2, True)
    with pytest.raises(ValueError, match="the prompt is empty"):
        list(llm.stream(""))
