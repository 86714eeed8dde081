"""Log-probabilities of a prompt, scores and embeddings, against transformers."""

import json

import pytest
import tokenizers
import torch
import transformers
from support.chat_models import write_babbler
from support.checkpoints import HYBRID, random_prompt, their_logits

from fusedops import LLM, SamplingParams

TEXTS = ["a", "The quick brown fox.", "é" * 300]


@pytest.fixture(scope="module")
def reference(babbler):
    return transformers.AutoModelForCausalLM.from_pretrained(babbler)


@pytest.mark.parametrize("length", [1, 2, 600])
@pytest.mark.parametrize("max_tokens", [0, 3])
def test_the_log_probabilities_of_a_prompt(babbler, reference, length, max_tokens):
    llm, prompt = LLM(babbler, speculate="lookup"), [token % 256 for token in random_prompt(length)]
    (plain,) = llm.generate(prompt, SamplingParams(1.0, seed=1, max_tokens=max_tokens))  # This caches the prompt.
    (scored,) = llm.generate(prompt, SamplingParams(1.0, seed=1, max_tokens=max_tokens, prompt_logprobs=2))
    assert (scored.token_ids, scored.finish_reason, scored.logprobs) == (plain.token_ids, "length", None)
    assert (scored.prompt_tokens, scored.prompt_logprobs[0], plain.prompt_logprobs) == (length, None, None)
    rows = their_logits(reference, prompt).log_softmax(1)[:-1]
    for token, entry, row in zip(prompt[1:], scored.prompt_logprobs[1:], rows, strict=True):
        assert entry == pytest.approx({i: float(row[i]) for i in (token, *row.topk(2).indices.tolist())}, abs=1e-3)


def test_the_score_of_a_reply_and_of_a_whole_text(babbler, reference):
    llm, conversation = LLM(babbler), [{"role": "user", "content": "Hi"}]

    def expected(context, text):
        ids, rest = llm.tokenizer.encode(context), llm.tokenizer.encode(text)
        rows = their_logits(reference, ids + rest, len(ids) - 1).log_softmax(1)
        return pytest.approx(float(rows[range(len(rest)), rest].sum()), abs=1e-3)

    templated = llm.tokenizer.apply_chat_template(conversation, tokenize=False, enable_thinking=False)
    assert llm.score([(conversation, "Yes")], enable_thinking=False) == [expected(templated, "Yes")]
    assert llm.score([("", "Yes"), ([], "Yes")]) == [expected("<|im_end|>", "Yes")] * 2
    with pytest.raises(TypeError, match="enable_thinking"):
        llm.score([("a", "b")], enable_thinking=False)


def write_embedder(folder, pooling=None, last_module="Normalize", **fields):
    """As Qwen3-Embedding is published: a bare decoder, a tokenizer that ends each text, and its pooling's files."""
    model = write_babbler(folder, **fields).model
    model.save_pretrained(folder)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing("$A <|im_end|>", None, [("<|im_end|>", 257)])
    backend.save(str(folder / "tokenizer.json"))
    paths = {"Transformer": "", "Pooling": "1_Pooling", last_module: f"2_{last_module}"}
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in paths.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    last_token = {"word_embedding_dimension": 96, "pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling or last_token))
    return model


@torch.no_grad()
def embedded(model, ids):
    return torch.nn.functional.normalize(model(torch.tensor([ids])).last_hidden_state[0, -1], dim=0)


@pytest.mark.parametrize("fields", [{"tie_word_embeddings": True}, {}, HYBRID], ids=["tied", "headless", "recurrent"])
def test_embeddings(tmp_path, fields):
    model, llm = write_embedder(tmp_path, **fields), LLM(tmp_path)
    ids = [llm.tokenizer.encode(text) for text in TEXTS]
    assert {each[-1] for each in ids} == {257}
    expected = torch.stack([embedded(model, each) for each in [*ids, [7]]])
    for _ in range(2):  # The second time, the texts are cached.
        torch.testing.assert_close(llm.embed([*TEXTS, [7]]), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(llm.embed([7]), expected[-1:], atol=1e-4, rtol=0)
    assert llm.embed([]).shape == (0, 96)


def test_an_embedding_and_a_scored_prompt_beside_a_decoding_request(babbler, reference, cpu_or_gpu):
    llm, params = LLM(babbler, device=cpu_or_gpu, max_batch=4, cache_tokens=512), SamplingParams(max_tokens=6)
    (expected,), stream = llm.generate("a", params), llm.stream("a", params)
    first = next(stream)
    torch.testing.assert_close(llm.embed([[5, 6]])[0], embedded(reference.model, [5, 6]), atol=1e-4, rtol=0)
    (scored,) = llm.generate([5, 6], SamplingParams(max_tokens=2, prompt_logprobs=0))
    assert scored.prompt_logprobs[1] == pytest.approx(
        {6: their_logits(reference, [5]).log_softmax(1)[0, 6].item()}, abs=1e-3
    )
    assert first + "".join(stream) == expected.text


def test_a_model_without_a_head_only_embeds_even_when_saved(tmp_path):
    write_embedder(tmp_path / "given")
    given = LLM(tmp_path / "given")
    given.model.save(tmp_path / "saved")
    saved = LLM(tmp_path / "saved")
    assert torch.equal(saved.embed(TEXTS), given.embed(TEXTS))
    for llm in (given, saved):
        assert "no head" in llm.generate("a")[0].error
        with pytest.raises(ValueError, match="no head"):
            llm.score([("a", "b")])
        with pytest.raises(ValueError, match="no head"):
            llm.model.prefill([[1]], 2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"pooling": {"pooling_mode_mean_tokens": True, "pooling_mode_lasttoken": True}}, "pooling_mode_mean_tokens"),
        ({"pooling": {"pooling_mode": "cls"}}, "'cls'"),
        ({"pooling": {"word_embedding_dimension": 96}}, "'mean'"),
        ({"last_module": "Dense"}, "'Dense'"),
    ],
)
def test_another_pooling_is_refused(tmp_path, options, cause):
    write_embedder(tmp_path, **options)
    with pytest.raises(ValueError, match=cause):
        LLM(tmp_path).embed("a")


@pytest.mark.parametrize(("text", "cause"), [("", "text 1: the prompt is empty"), ("a" * 1025, "context holds 1024")])
def test_a_text_that_cannot_be_embedded(babbler, text, cause):
    with pytest.raises(ValueError, match=cause):
        LLM(babbler).embed(["a", text])
