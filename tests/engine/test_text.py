"""Text in and out: against transformers on real weights, and the incremental decoder by itself."""

import shutil
from unittest import mock

import pytest
import tokenizers
import torch
import transformers
from hypothesis import example, given
from hypothesis import strategies as st
from support.checkpoints import LETTERS, SMOLLM2, edit_json

from fusedops import LLM, SamplingParams
from fusedops.engine.text import TextStops, TextStream, Vocabulary
from fusedops.engine.tokenizer import Tokenizer
from fusedops.models.loader.finding import resolve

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
    assert llm._engine.loop.scheduler.running == []


def test_a_stop_string_that_is_a_special_token(llm):
    prompt = "<|im_start|>user\nSay hi.<|im_end|>\n<|im_start|>assistant\nHi!<|im_end|>\n"
    free, stopped, spanning = (
        llm.generate(prompt, SamplingParams(max_tokens=6, ignore_eos=True, stop=stop))[0]
        for stop in ("im_start", "<|im_start|>", "<|im_start|>us")
    )
    assert (llm.tokenizer.decode(free.token_ids[:2]), free.finish_reason) == ("<|im_start|>user", "length")
    assert (stopped.token_ids, stopped.text, stopped.finish_reason) == (free.token_ids[:1], "", "stop")
    assert (spanning.token_ids, spanning.text) == (free.token_ids[:2], "")


def streamed(tokenizer, ids, stops=(), continued=()):
    vocabulary = Vocabulary(tokenizer)
    stream = TextStream(vocabulary, TextStops(vocabulary, stops) if stops else None, continued)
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


@given(prompt=texts.filter(len), answer=texts, by_bytes=st.booleans())
@example(prompt="a漢漢漢", answer=" a", by_bytes=True)
@example(prompt="a\ufffd", answer=" a", by_bytes=True)
def test_prompt_plus_answer_is_the_text_of_all_the_ids(llm, prompt, answer, by_bytes):
    tokenizer = byte_fallback_tokenizer() if by_bytes else llm.tokenizer.backend_tokenizer
    first, rest = tokenizer.encode(prompt).ids, tokenizer.encode(answer).ids
    assert prompt + "".join(streamed(tokenizer, rest, continued=first)) == tokenizer.decode(first + rest)


@pytest.mark.parametrize(
    "run", ["Ġword", "<|im_start|>", None, "¢"], ids=["words", "special", "unknown ids", "stray bytes"]
)
def test_a_long_run_takes_linear_time(llm, run):
    ids_of = llm.tokenizer.convert_tokens_to_ids
    backend, decoded, ids = (
        llm.tokenizer.backend_tokenizer,
        [],
        [ids_of(run) if run else 10**6] * 2000 + [ids_of("Ġword")],
    )
    vocabulary = Vocabulary(backend)
    vocabulary.decode = lambda ids: (decoded.append(len(ids)), backend.decode(ids))[1]
    stream = TextStream(vocabulary, TextStops(vocabulary, ["never"]))
    for each in ids:
        stream.add(each)
    assert 0 < sum(decoded) < 32 * len(ids)
    assert "".join(stream.pieces) == llm.tokenizer.decode(ids, skip_special_tokens=True)


def test_a_text_with_far_too_many_tokens_is_never_tokenised_whole():
    tokenizer = Tokenizer(resolve(SMOLLM2, tokenizer=True), 262_144)
    with (
        mock.patch.object(tokenizer.hf, "encode", wraps=tokenizer.hf.encode) as encode,
        pytest.raises(ValueError, match="more tokens than the model's context"),
    ):
        tokenizer.encode("1,2,3,4," * 1_000_000)
    assert sum(len(call.args[0]) for call in encode.call_args_list) < 400_000
    assert len(tokenizer.encode(" word" * 70_000)) == 70_000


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
