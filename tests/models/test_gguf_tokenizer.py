"""A GGUF's tokenizer splits as the model's own does, and its answers end where llama.cpp's do."""

import json

import pytest
import transformers
from support.checkpoints import make_model
from support.gguf_files import write_gguf
from support.gguf_vocabularies import (
    BYTE_TOKENS,
    RECORDED_SPLITS,
    comparable,
    token_lengths,
    write_telling_vocabulary,
    write_vocabulary,
)

from fusedops import LLM, SamplingParams
from fusedops.checkpoints.gguf.header import read_header
from fusedops.checkpoints.gguf.splitting import SPLITTINGS
from fusedops.checkpoints.gguf.vocabulary import Vocabulary
from fusedops.models.loader.tokenizer_files import load_tokenizer

RECORD = {rule: lengths for rules, lengths in json.loads(RECORDED_SPLITS.read_text()).items() for rule in rules.split()}
ENDS = [
    "<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|eot|>", "<|end|>", "<|return|>",
    "<|call|>", "<|calls|>", "<|flush|>", "<end_of_turn>", "<end_of_utterance>", "</s>", "<eos>", "<turn|>", "<EOT>",
    "<|tool_response>", "_<EOT>", "[EOT]", "[EOS]", "[e~[", "<|ifm|im_end|>", "<\uff5cend▁of▁sentence\uff5c>", "<PAD>",
    "<|fim_pad|>", "<|repo_name|>", "<reponame>", "<|file_sep|>",
]  # fmt: skip
PIECES = ["▁▁", "bc", "▁a", "ab", "▁abc", "▁", "a", "b", "c"]  # As in SentencePiece, earlier ids merge first.


def byte_level(tmp_path, marks, kind=1, **settings):
    """The marks have the ids from 3 on."""
    settings = {"pre": "qwen2", "merges": ["a b"], "token_type": [1, 1, 1, *[kind] * len(marks)]} | settings
    return write_vocabulary(tmp_path / "vocab.gguf", ["a", "b", "ab", *marks], **settings)


def sentencepiece(tmp_path, marks=(), kind=1, **settings):
    """As the converter writes one without a `tokenizer.model`."""
    tokens = ["<unk>", "<s>", "</s>", *BYTE_TOKENS, *PIECES, *marks]
    types = [3, 3, 3, *[6] * 256, *[1] * len(PIECES), *[kind] * len(marks)]
    settings = {"token_type": types, "scores": [-1000.0] * len(tokens)} | settings
    return load_tokenizer(write_vocabulary(tmp_path / "vocab.gguf", tokens, "llama", **settings))


def end_ids(path):
    return Vocabulary(read_header(path)).end_ids()


@pytest.mark.parametrize("rule", SPLITTINGS)
def test_a_pre_tokenizer_gives_what_llama_cpp_gave(tmp_path, rule):
    path = write_telling_vocabulary(tmp_path / "vocab.gguf", rule, text := comparable(rule))
    assert token_lengths(path, load_tokenizer(path).encode(text)) == RECORD[rule]


def test_a_file_without_a_pre_tokenizer_gets_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="convert the model again"):
        assert load_tokenizer(write_vocabulary(tmp_path / "vocab.gguf", ["a", "b", "ab"], merges=["a b"])).encode("ab")


@pytest.mark.parametrize("mark", ENDS)
@pytest.mark.parametrize("kind", [1, 4], ids=["normal", "user-defined"])
def test_an_end_of_turn_is_known_by_its_text(tmp_path, mark, kind):
    hf = load_tokenizer(path := byte_level(tmp_path, [mark], kind))
    assert (end_ids(path), hf.encode(f"a{mark}"), hf.decode([0, 3], skip_special_tokens=True)) == ([3], [0, 3], "a")


@pytest.mark.parametrize(
    ("marks", "settings", "expected"),
    [
        (["<|end|>", "<|return|>", "<|call|>"], {}, [4, 5]),
        (["<|end|>", "<|calls|>", "<|flush|>"], {"eos_token_id": 3}, [4, 5]),
        (["</s>", "<|tool_response>"], {}, [4]),
        (["</s>", "<start_of_turn>", "<end_of_turn>"], {}, [5]),
        (["<|user|>", "<|fim_prefix|>"], {}, []),
        (["<|user|>"], {"pre": "flint"}, [3]),
        (["x", "y", "z", "[PAD]"], {"eot_token_id": 3, "eom_token_id": 4, "fim_pad_token_id": 5}, [3, 4, 5]),
        (["x"], {"eos_token_id": 2**32 - 1}, []),
    ],
)
def test_ends_that_depend_on_the_rest_of_the_file(tmp_path, marks, settings, expected):
    assert end_ids(byte_level(tmp_path, marks, 3, **settings)) == expected


def test_the_marks_of_gpt_oss_stay_special(tmp_path):
    marks = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"]
    added = load_tokenizer(byte_level(tmp_path, marks, 3)).added_tokens_decoder.values()
    assert [token.content for token in added if token.special] == marks


def test_an_end_that_the_merges_make_is_an_ordinary_word_in_a_text(tmp_path):
    path = byte_level(tmp_path, ["</s>", "</", "s>", "<", "/", "s", ">"], merges=["< /", "s >", "</ s>", "no such"])
    assert (end_ids(path), load_tokenizer(path).tokenize("</s>")) == ([3], ["</", "s", ">"])


def test_generation_stops_at_an_end_that_is_typed_as_normal(tmp_path):
    model, prompt = make_model(), [1, 2, 3]
    first, second = (
        LLM(write_gguf(model, tmp_path / "a.gguf")).generate(prompt, SamplingParams(max_tokens=2))[0].token_ids
    )

    def describe(writer):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("qwen2")
        writer.add_token_list(["<|end|>" if index == second else f"w{index}" for index in range(300)])
        writer.add_token_merges(["w1 0"])

    (answer,) = LLM(write_gguf(model, tmp_path / "b.gguf", edit=describe)).generate(prompt)
    assert (answer.text, answer.finish_reason) == (f"w{first}", "stop")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "▁abc ▁a b ▁ ▁a"),
        ({"scores": [0.0] * 268}, "▁abc ▁a b ▁ ▁a"),
        ({"merges": ["a b", "▁ ▁", "▁ a"]}, "▁ ab c ▁ ab ▁▁ a"),
        ({"scores": [0.0] * 259 + [-9.0, -8.0, -7.0, *[-1.0] * 6], "merges": ["b c"]}, "▁ ab c ▁ ab ▁ ▁a"),
    ],
    ids=["ids", "zeros", "merges", "scores"],
)
def test_the_order_of_sentencepieces_merges(tmp_path, settings, expected):
    assert sentencepiece(tmp_path, **settings).tokenize("abc ab  a") == expected.split()


@pytest.mark.parametrize("scheme", ["first", "always", "never"])
def test_the_space_before_a_text_is_the_sources(tmp_path, scheme):
    ours = sentencepiece(tmp_path, metaspace__prepend_scheme=scheme)
    source = transformers.LlamaTokenizer(
        ours.get_vocab(), [("b", "c"), ("▁", "a"), ("a", "b"), ("▁a", "bc")], legacy=scheme == "always",
        add_prefix_space=scheme != "never",
    )  # fmt: skip
    for text in ("abc</s>ab", " ab", "<s> a"):
        assert ours.encode(text) == [1, *(ids := source.encode(text, add_special_tokens=False))]
        assert ours.decode(ids) == source.decode(ids)


def test_control_tokens_whose_types_were_lost(tmp_path):
    hf = sentencepiece(tmp_path, ["[INST]", "[", "]", "[]"])
    assert hf.decode(ids := hf.encode("[INST][]"), skip_special_tokens=True) == "[]"
    assert hf.convert_ids_to_tokens(ids) == ["<s>", "[INST]", "▁", "[]"]


def test_no_merge_makes_a_control_token(tmp_path):
    hf = sentencepiece(tmp_path, ["<", "s", ">", "<s"])
    assert hf.tokenize("<s>", split_special_tokens=True) == ["▁", "<s", ">"]


def test_phi3_drops_the_space_after_its_marks(tmp_path):
    hf = sentencepiece(tmp_path, ["<|end|>"], 4, name="Phi3")
    assert hf.convert_ids_to_tokens(hf.encode("<|end|>\na")) == ["<s>", "<|end|>", "▁a"]


def test_normalisers_follow_the_file(tmp_path):
    hf = load_tokenizer(byte_level(tmp_path, ["Ã", "¡"], pre="gpt-2", normalizer__nfc=True, normalizer__lowercase=True))
    assert hf.decode(hf.encode("A\u0301B")) == "áb"
