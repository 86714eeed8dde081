"""Holds our reading of GGUF against llama.cpp's own. `make check-llama-cpp` runs it, since that has to be compiled."""

from pathlib import Path

import llama_cpp
import llama_cpp_engine
import pytest
import torch
import transformers
from models.test_gguf import FAMILIES, PROMPT, TEXT, WIDE, with_tokenizer
from support.checkpoints import SMOLLM2, make_model, our_logits, relative_error, their_logits
from support.gguf_files import add_tokenizer, write_gguf

from fusedops import LLM, models

ALICE = Path(llama_cpp_engine.__file__).with_name("alice.txt").read_text()
VARIED = [TEXT, ALICE, Path(__file__).read_text(), "", " ", "\n\n  3.14159e+10 ½ Ελλάδα مرحبا 👩‍👩‍👧\u200b\x00"]


def their_ids(path, text):
    return llama_cpp.Llama(str(path), vocab_only=True, verbose=False).tokenize(text.encode(), special=True)


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    folder, hf = tmp_path_factory.mktemp("smollm2"), transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    write_gguf(model, folder / "F16.gguf", lambda _: "F16", lambda writer: add_tokenizer(writer, hf, "smollm", len(hf)))
    return folder


@pytest.mark.parametrize("kind", ["Q4_K_M", "Q5_K_M", "Q8_0", "IQ4_XS", "Q3_K_M"])
def test_smollm2_as_llama_cpp_quantizes_it(smollm2, kind):
    llm = LLM(path := llama_cpp_engine.gguf_file(smollm2, kind), dtype=torch.float32)
    for text in VARIED:
        assert llm.tokenizer.encode(text) == their_ids(path, text)
    reference = transformers.AutoModelForCausalLM.from_pretrained(smollm2, gguf_file=path.name, dtype=torch.float32)
    ids = llm.tokenizer.encode(ALICE)[:200]
    error = relative_error(our_logits(llm.model, ids, 150), their_logits(reference, ids, 150))
    print(f"{kind}: the logits differ from transformers' by {error:.2%}")
    assert error < 0.03
    assert "Paris" in llm.chat([{"role": "user", "content": "What is the capital of France?"}])[0].text


@pytest.mark.parametrize("family", FAMILIES)
def test_both_read_a_family_alike(tmp_path, family):
    """The other tests write these files themselves, so this shows that they do so as llama.cpp expects."""
    square = {"linear_key_head_dim": 64} if "qwen35" in family else {}  # llama.cpp has only such delta nets.
    path = write_gguf(make_model(**WIDE | FAMILIES[family] | square), tmp_path / "F16.gguf")
    peer = llama_cpp_engine.LlamaCpp(tmp_path, "F16", False, 1, 64)
    theirs = torch.tensor(peer._run([PROMPT], 0))
    assert relative_error(our_logits(models.load(path), PROMPT, len(PROMPT) - 1), theirs) < 0.01


@pytest.mark.parametrize("rule", ["qwen2", "qwen35", "llama-bpe", "gpt-2"])
def test_the_rules_for_splitting_text(tmp_path, rule):
    hf = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    path = with_tokenizer(tmp_path / "model.gguf", hf, rule, lambda writer: writer.add_bos_token_id(1))
    tokenizer = LLM(path).tokenizer
    for text in VARIED[:3]:
        assert tokenizer.encode(text) == their_ids(path, text)
