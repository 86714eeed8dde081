"""Holds a GGUF's tokenizer against llama.cpp's: its vocabulary files, its pre-tokenizers and its ends of answers."""

import contextlib
import json
import os
import random
import re
from pathlib import Path

import llama_cpp
import llama_cpp_engine
import pytest
import tokenizers
import transformers
from support.gguf_vocabularies import (
    RECORDED_SPLITS,
    TELLING_TEXT,
    comparable,
    token_lengths,
    write_telling_vocabulary,
    write_vocabulary,
)
from support.llama_cpp_source import SOURCE, convert

from fusedops.checkpoints.gguf.header import read_header
from fusedops.checkpoints.gguf.splitting import SPLITTINGS
from fusedops.checkpoints.gguf.vocabulary import Vocabulary
from fusedops.models.loader.tokenizer_files import load_tokenizer

ALICE = Path(llama_cpp_engine.__file__).with_name("alice.txt").read_text()
CODE = (SOURCE / "src" / "llama-vocab.cpp").read_text(errors="replace")
FILES = {path.stem.removeprefix("ggml-vocab-"): path for path in sorted(SOURCE.glob("models/ggml-vocab-*.gguf"))}
SEPARATOR = "\n__ggml_vocab_test__\n"
OF_ENCODERS = ("bert-bge", "nomic-bert-moe")
# These normalise text in ways of their own, for encoders and for speech.
REFUSED_RULES = {"mmbert", "whitespace", "nemotron-3.5-embed", "soprano"}


@contextlib.contextmanager
def their_vocabulary(path):
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = True
    model = llama_cpp.llama_model_load_from_file(bytes(path), params)
    assert model
    yield llama_cpp.llama_model_get_vocab(model)
    llama_cpp.llama_model_free(model)


def their_ids(vocabulary, text):
    data = text.encode()
    ids = (llama_cpp.llama_token * (3 * len(data) + 8))()
    return ids[: llama_cpp.llama_tokenize(vocabulary, data, len(data), ids, len(ids), True, True)]


def their_ends(vocabulary):
    return [i for i in range(llama_cpp.llama_vocab_n_tokens(vocabulary)) if llama_cpp.llama_vocab_is_eog(vocabulary, i)]


def expected_ids(path):
    """The texts of llama.cpp's own test, and the ids that it expects."""
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = Path(f"{path}.out").read_text().splitlines()
    return {text: list(map(int, line.split())) for text, line in zip(texts, lines, strict=True)}


@pytest.mark.filterwarnings("ignore:this GGUF has no tokenizer.ggml.pre")
@pytest.mark.parametrize("name", [name for name in FILES if name not in OF_ENCODERS])
def test_a_vocabulary_file(name):
    ours = load_tokenizer(path := FILES[name])
    if name == "qwen35":  # Its texts have loose accents, which Qwen's own tokenizer composes and llama.cpp does not.
        assert ours.encode("e\u0301") == ours.encode("é")
        ours.backend_tokenizer.normalizer = tokenizers.normalizers.Sequence([])
    for text, ids in expected_ids(path).items() if Path(f"{path}.inp").exists() else ():
        assert ours.encode(text, add_special_tokens=False) == ids
        assert ours.decode(ids) == text
    with their_vocabulary(path) as theirs:
        for text in (ALICE[:5000], Path(__file__).read_text().replace("<", "")):
            assert ours.encode(text) == their_ids(theirs, text)
        assert Vocabulary(read_header(path)).end_ids() == their_ends(theirs)


@pytest.mark.parametrize("name", OF_ENCODERS)
def test_an_encoders_vocabulary_is_refused(name):
    with pytest.raises(ValueError, match="unsupported tokenizer model"):
        load_tokenizer(FILES[name])


@pytest.mark.parametrize("name", ["qwen2", "llama-bpe", "llama-spm", "phi-3"])
def test_a_real_vocabulary_through_the_converter(tmp_path, name):
    """The converter knows a byte-level tokenizer by a hash of its ids, and drops a SentencePiece's scores."""
    (source := load_tokenizer(FILES[name])).save_pretrained(tmp_path)
    config = transformers.LlamaConfig(vocab_size=len(source) + 999, architectures=["LlamaForCausalLM"])
    config.save_pretrained(tmp_path)
    ours = load_tokenizer(convert(tmp_path, tmp_path / "vocab.gguf", "--vocab-only"))
    for text in (*expected_ids(FILES[name]), ALICE[:20000], Path(__file__).read_text().replace("<", "")):
        assert ours.encode(text) == source.encode(text)


def test_every_pre_tokenizer_is_known():
    assert set(re.findall(r'tokenizer_pre == "(.+?)"', CODE)) == SPLITTINGS.keys() | REFUSED_RULES


@pytest.mark.parametrize("rule", SPLITTINGS)
def test_a_pre_tokenizer_splits_as_theirs_does(tmp_path, rule):
    pieces = [*re.findall(r"\s|[A-Za-z]+|\d{1,2}|.", TELLING_TEXT), *" \n'1a" * 4]
    for seed in range(4):
        text = comparable(rule, "".join(random.Random(seed).choices(pieces, k=150)))
        path = write_telling_vocabulary(tmp_path / f"{seed}.gguf", rule, text)
        ours = load_tokenizer(path)
        with their_vocabulary(path) as theirs:
            assert ours.convert_ids_to_tokens(ours.encode(text)) == ours.convert_ids_to_tokens(their_ids(theirs, text))


def test_the_record_that_the_quick_tests_use(tmp_path):
    """With RECORD=1 in the environment, this writes it anew."""
    names_of = {}
    for rule in SPLITTINGS:
        path = write_telling_vocabulary(tmp_path / f"{rule}.gguf", rule, text := comparable(rule))
        with their_vocabulary(path) as theirs:
            names_of.setdefault(token_lengths(path, their_ids(theirs, text)), []).append(rule)
    record = {" ".join(names): lengths for lengths, names in names_of.items()}
    if os.environ.get("RECORD"):
        RECORDED_SPLITS.write_text(json.dumps(record, indent=0) + "\n")
    assert json.loads(RECORDED_SPLITS.read_text()) == record


def test_every_text_that_they_look_for_has_the_same_role(tmp_path):
    texts = sorted(set(re.findall(r't\.first == "(.+?)"', CODE)))
    sets = [[text] for text in texts]
    sets += [["<|end|>", *pair] for pair in (("<|call|>", "<|return|>"), ("<|calls|>", "<|flush|>"), ("<|call|>",))]
    sets += [["</s>", other] for other in ("<|tool_response>", '<rfl:parameter name="')]
    assert len(texts) > 60
    for index, marks in enumerate(sets):
        for rule in ("qwen2", "flint") if marks[0] in ("<|user|>", "<|observation|>") else ("qwen2",):
            settings = {"pre": rule, "merges": ["a b"], "eos_token_id": 3, "bos_token_id": 3}
            path = write_vocabulary(tmp_path / f"{index}{rule}.gguf", ["a", "b", "ab", "END", *marks], **settings)
            ours = load_tokenizer(path).added_tokens_decoder
            with their_vocabulary(path) as theirs:
                assert Vocabulary(read_header(path)).end_ids() == their_ends(theirs), marks
                assert (4 in ours) == llama_cpp.llama_vocab_is_control(theirs, 4) or len(marks) > 1, marks
