"""Tokenizers whose files transformers reads differently according to the config beside them."""

import pytest
import tokenizers
import transformers
from support.checkpoints import edit_json, make_model, make_multimodal_model, write_letter_tokenizer

from fusedops import LLM, models
from fusedops.models.loader.tokenizer_files import load_tokenizer

HINDI = "नमस्ते दुनिया"


def write_byte_level_tokenizer(folder, declared):
    """Its words are whole only under a pre-tokenizer that keeps a letter with its vowel sign."""
    steps = tokenizers.pre_tokenizers
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    words = steps.Split(tokenizers.Regex(r" ?[\p{L}\p{M}]+"), "isolated")
    tokenizer.pre_tokenizer = steps.Sequence([words, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=steps.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator([HINDI], trainer)
    templates = {"default": "{{ messages[0].content }}", "tool_use": "{{ tools }}"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=templates).save_pretrained(folder)
    edit_json(folder / "tokenizer_config.json", tokenizer_class=declared)
    return tokenizer


def test_the_saved_tokenizer_is_the_loaded_one(tmp_path):
    make_multimodal_model().save_pretrained(tmp_path)
    write_byte_level_tokenizer(tmp_path, "Qwen2Tokenizer")
    original = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert len(original.encode(HINDI)) == 2
    models.load(tmp_path).save(tmp_path / "saved")
    readers = [load_tokenizer(tmp_path / "saved"), transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")]
    write_byte_level_tokenizer(tmp_path / "saved", "Qwen2Tokenizer")  # Release 0.2.0 copied the files as they were.
    for saved in (*readers, load_tokenizer(tmp_path / "saved")):
        assert saved.backend_tokenizer.to_str() == original.backend_tokenizer.to_str()
        assert (type(saved), saved.chat_template) == (type(original), original.chat_template)
        assert saved.special_tokens_map == original.special_tokens_map


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_byte_level_tokenizer_that_declares_llamas_keeps_its_spaces(tmp_path, model_type):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    expected = write_byte_level_tokenizer(tmp_path, "LlamaTokenizerFast").encode("a b  c").ids
    assert load_tokenizer(tmp_path).encode("a b  c", add_special_tokens=False) == expected


def test_a_template_that_an_editor_saved_with_a_bom(tmp_path):
    make_model().save_pretrained(tmp_path)
    write_letter_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("a\n{{ messages[0].content }}", "utf-8-sig", newline="\r\n")
    assert LLM(tmp_path).tokenizer.apply_chat_template([{"role": "user", "content": "b"}], tokenize=False) == "a\nb"
