"""Loads what llama.cpp's own converter and quantiser write. `make check-llama-cpp` fetches and compiles them."""

import functools
import io
import json
import re
import shutil
from pathlib import Path

import llama_cpp_engine
import pytest
import sentencepiece
import torch
import transformers
from models.test_gguf import FAMILIES, PROMPT, TEXT, WIDE
from safetensors.torch import load_file, save_file
from support import backends
from support.chat_models import TEMPLATE
from support.checkpoints import (
    SMOLLM2,
    edit_json,
    edit_tensors,
    formats_of_projections,
    make_model,
    our_logits,
    relative_error,
    their_logits,
)
from support.llama_cpp_source import convert, run_converter

from fusedops import LLM, models
from fusedops.models.loader.finding import resolve
from fusedops.models.loader.gguf_config import ARCHITECTURES
from fusedops.models.loader.tokenizer_files import load_tokenizer

ALICE_FILE = Path(llama_cpp_engine.__file__).with_name("alice.txt")
# llama.cpp runs only delta nets with square heads, and its Phi-3 has no sliding window. Its shortest context is
# 256 tokens, and LongRoPE's short factors apply only if that is within the original one.
SQUARE = {"linear_key_head_dim": 64}
SOURCES = FAMILIES | {
    **{name: FAMILIES[name] | SQUARE for name in ("qwen35", "qwen35moe", "qwen3next")},
    "phi3": FAMILIES["phi3"] | {"sliding_window": None, "partial_rotary_factor": 1.0},
    "phi3 with LongRoPE": FAMILIES["phi3 with LongRoPE"] | {"original_max_position_embeddings": 512},
    "mistral": {"model_type": "mistral", "sliding_window": None},
}
HYBRIDS = ("qwen35", "qwen35moe", "qwen3next")
# For these the converter takes only a byte-level tokenizer that it knows. A narrow model keeps its embedding small.
BYTE_LEVEL, NARROW = (*HYBRIDS, "qwen3moe", "gpt-oss"), {"hidden_size": 64}

# Each run of the converter has one type, and other flags that are independent of it.
RUNS = [
    "--outtype f32 --fuse-qkv",
    "--outtype f16 --use-temp-file --fp8-as-q8",
    "--outtype bf16 --no-lazy --verbose --fuse-gate-up-exps",
    "--outtype q8_0 --split-max-size 300K --fuse-qkv --fuse-gate-up-exps",
    "--outtype tq1_0 --split-max-tensors 9 --no-tensor-first-split",
    "--outtype tq2_0 --sentence-transformers-dense-modules",
    "--outtype auto --model-name Seeded --metadata METADATA",
]
REFUSED = {"--bigendian": "big-endian", "--vocab-only": "no weights"}
TESTED_APART = {
    "--mtp", "--no-mtp", "--no-nextn", "--mmproj", "--mistral-format", "--disable-mistral-community-chat-template",
}  # fmt: skip
# These write no file, need the hub, or serve only families that we do not read.
NOT_RUN = {
    "--help", "--dry-run", "--print-supported-models", "--remote", "--dspark", "--target-model-dir", "--ple-only",
    "--no-ple", "--shard", "--ple",
}  # fmt: skip


@functools.cache
def sentencepiece_model():
    sentencepiece.SentencePieceTrainer.train(
        input=ALICE_FILE, model_writer=(file := io.BytesIO()), model_type="bpe", vocab_size=512, byte_fallback=True,
        normalization_rule_name="identity", remove_extra_whitespaces=False, minloglevel=2,
    )  # fmt: skip
    return file.getvalue()


def write_source(folder, family):
    """Its matrices are ternary, so that every type that the converter writes holds them exactly."""
    is_byte_level = family in BYTE_LEVEL
    sizes = WIDE | SOURCES[family] | ({"vocab_size": 49160} | NARROW if is_byte_level else {"vocab_size": 512})
    model = make_model(**sizes)
    for weight in (weight for weight in model.parameters() if weight.dim() > 1):
        weight.data = (weight.data / weight.std().item()).round().clamp(-1, 1) * 127 / 2048
    model.save_pretrained(folder)
    if is_byte_level:
        transformers.AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(folder)
        if family == "qwen35moe":  # Under its own type, transformers would put Qwen's splitting on that vocabulary.
            edit_json(folder / "config.json", model_type="qwen3_5_text")
    else:
        (folder / "tokenizer.model").write_bytes(sentencepiece_model())
        settings = {"tokenizer_class": "LlamaTokenizer", "chat_template": TEMPLATE}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if family in HYBRIDS:  # The releases have a block that predicts a further token, and the converter wants one.
        last, tensors = f"model.layers.{sizes['num_hidden_layers'] - 1}.", load_file(folder / "model.safetensors")
        extra = {name.replace(last, "mtp.layers.0."): each.clone() for name, each in tensors.items() if last in name}
        norms = {
            f"mtp.{name}.weight": torch.ones(64) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        }
        edit_tensors(folder, extra | norms | {"mtp.fc.weight": torch.ones(64, 128)})
    return model


@pytest.fixture(scope="module", params=SOURCES)
def source(request, tmp_path_factory):
    """A family's name, a folder with a seeded checkpoint of it, and transformers' logits."""
    folder = tmp_path_factory.mktemp("source")
    yield request.param, folder, their_logits(write_source(folder, request.param), PROMPT, 37)
    shutil.rmtree(folder)


@pytest.fixture(autouse=True)
def _removes_its_files(tmp_path):
    yield
    shutil.rmtree(tmp_path)


def error_of(path, expected):
    """The references round no activations, so they show any weight that is out of place."""
    with backends.references():
        return relative_error(our_logits(models.load(path, dtype=torch.float32), PROMPT, 37), expected)


def logits_of_llama_cpp(folder, kind):
    peer = llama_cpp_engine.LlamaCpp(folder, kind, False, 1, 64)  # It owns the logits until they are copied.
    return torch.tensor(peer._run([PROMPT], 0))


def test_every_flag_and_architecture_is_accounted_for(tmp_path):
    flags = set(re.findall(r"--[a-z][\w-]+[a-z0-9](?=[\s\],)])", run_converter(tmp_path / "log", "--help")))
    assert flags == {*re.findall(r"--\S+", " ".join(RUNS)), "--outfile", *REFUSED, *TESTED_APART, *NOT_RUN}
    assert ARCHITECTURES.keys() <= {name.split()[0] for name in SOURCES}


@pytest.mark.parametrize("flags", RUNS)
def test_a_converted_model_has_the_logits_of_its_source(source, tmp_path, flags):
    (family, folder, expected), metadata = source, tmp_path / "metadata.json"
    if family in ("qwen3moe", "mixtral", "gpt-oss"):  # The converter itself fails to join their experts.
        flags = flags.replace("--fuse-gate-up-exps", "")
    metadata.write_text(json.dumps({"general.author": "A", "general.tags": ["b"], "general.sampling.top_k": 5}))
    path = convert(folder, tmp_path / "model.gguf", *flags.replace("METADATA", str(metadata)).split())
    assert error_of(path, expected) < 1e-4


@pytest.mark.parametrize("flag", REFUSED)
def test_a_file_that_cannot_run_says_why(source, tmp_path, flag):
    with pytest.raises(ValueError, match=REFUSED[flag]):
        models.load(convert(source[1], tmp_path / "model.gguf", flag))


def test_llama_cpp_runs_it_alike_and_the_tokenizer_is_the_sources(source, tmp_path):
    family, folder, _ = source
    llm = LLM(convert(folder, tmp_path / "F16.gguf", "--outtype", "f16"), dtype=torch.float32)
    assert relative_error(our_logits(llm.model, PROMPT, len(PROMPT) - 1), logits_of_llama_cpp(tmp_path, "F16")) < 0.01
    if family in BYTE_LEVEL:
        hf = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
        assert (llm.tokenizer.encode(TEXT), llm.tokenizer.chat_template) == (hf.encode(TEXT), hf.chat_template)
    else:
        processor = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model())
        text = " " * (family == "gemma3") + TEXT  # Gemma puts no space before a text.
        assert (llm.tokenizer.encode(text), llm.tokenizer.chat_template) == ([1, *processor.encode(TEXT)], TEMPLATE)


@pytest.mark.parametrize("family", HYBRIDS)
def test_the_block_that_predicts_a_further_token(tmp_path, family):
    expected = their_logits(write_source(tmp_path, family), PROMPT, 37)
    assert error_of(convert(tmp_path, tmp_path / "without.gguf", "--no-mtp"), expected) < 1e-4
    with pytest.raises(ValueError, match="only the multi-token prediction"):
        models.load(convert(tmp_path, tmp_path / "alone.gguf", "--mtp"))


def test_a_multimodal_gemma_and_its_vision_tower(tmp_path):
    text = write_source(tmp_path, "gemma3")
    vision = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text.config.to_dict(), vision_config=vision, mm_tokens_per_image=4, tie_word_embeddings=False
    )
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors").items()  # The converter knows the tower by its published name.
    published = {name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in tensors}
    save_file(published, tmp_path / "model.safetensors")
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))
    assert error_of(convert(tmp_path, tmp_path / "text.gguf"), their_logits(text, PROMPT, 37)) < 1e-4
    with pytest.raises(ValueError, match="mmproj"):
        models.load(convert(tmp_path, tmp_path / "tower.gguf", "--mmproj"))


@pytest.mark.parametrize("flags", [(), ("--disable-mistral-community-chat-template",)])
def test_mistrals_own_format(tmp_path, flags):
    """Its tensors have other names, and the features that rotate together lie side by side."""
    import mistral_common

    tokenizer = Path(mistral_common.__file__).parent / "data" / "mistral_instruct_tokenizer_240323.model.v3"
    model = make_model("mistral", **NARROW, vocab_size=32768, num_attention_heads=4, head_dim=16, sliding_window=None)
    names = {
        "model.embed_tokens": "tok_embeddings", "model.": "", "lm_head": "output", "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm", **{f"self_attn.{x}_proj": f"attention.w{x}" for x in "qkvo"},
        **{f"mlp.{name}_proj": f"feed_forward.w{i}" for i, name in enumerate(("gate", "down", "up"), 1)},
    }  # fmt: skip
    tensors = {
        functools.reduce(lambda text, pair: text.replace(*pair), names.items(), name): (
            each.unflatten(0, (-1, 2, 8)).transpose(1, 2).flatten(0, 2) if re.search("[qk]_proj", name) else each
        )
        for name, each in model.state_dict().items()
    }
    save_file(tensors, tmp_path / "consolidated.safetensors")
    sizes = {"dim": 64, "n_layers": 3, "head_dim": 16, "hidden_dim": 200, "n_heads": 4, "n_kv_heads": 2}
    others = {"norm_eps": 1e-6, "vocab_size": 32768, "rope_theta": 1e4, "max_position_embeddings": 1024}
    (tmp_path / "params.json").write_text(json.dumps(sizes | others))
    shutil.copy(tokenizer, tmp_path / "tokenizer.model.v3")
    path = convert(tmp_path, tmp_path / "model.gguf", "--mistral-format", "--outtype", "f32", *flags)
    assert error_of(path, their_logits(model, PROMPT, 37)) < 1e-4
    hf, processor = load_tokenizer(path), sentencepiece.SentencePieceProcessor(str(tokenizer))
    assert hf.encode(f"[INST]{TEXT}") == [1, processor.piece_to_id("[INST]"), *processor.encode(TEXT)]


@pytest.mark.parametrize("family", ["llama 3", "qwen35moe"])
@pytest.mark.parametrize(("flags", "quant"), [((), "fp8"), (("--fp8-as-q8",), "Q8_0")])
def test_a_checkpoint_in_fp8(tmp_path, family, flags, quant):
    expected, changes = their_logits(write_source(tmp_path, family), PROMPT, 37), {}
    for index, (name, weight) in enumerate(load_file(tmp_path / "model.safetensors").items()):
        if name.endswith("proj.weight"):
            scale = weight.max() / 2 ** (index % 5)
            changes |= {name: (weight / scale).to(torch.float8_e4m3fn), f"{name}_scale_inv": scale}
            if quant == "fp8":  # The converter takes these only where it keeps FP8.
                changes[name.replace("weight", "input_scale")] = torch.tensor(0.5)
    edit_tensors(tmp_path, changes)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8", "activation_scheme": "static"})
    assert error_of(path := convert(tmp_path, tmp_path / "model.gguf", *flags), expected) < 1e-4
    assert formats_of_projections(models.load(path)) == {quant}


def test_gpt_oss_with_its_experts_in_mxfp4(tmp_path):
    write_source(tmp_path, "gpt-oss")
    changes = {}
    for name, stack in load_file(tmp_path / "model.safetensors").items():
        if name.endswith(("gate_up_proj", "down_proj")):
            blocks = (len(stack), stack.shape[2], stack.shape[1] // 32)
            changes |= {name: None, f"{name}_blocks": torch.randint(256, (*blocks, 16), dtype=torch.uint8)}
            changes[f"{name}_scales"] = torch.randint(119, 123, blocks, dtype=torch.uint8)
    edit_tensors(tmp_path, changes)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    with backends.references():
        expected = our_logits(models.load(tmp_path), PROMPT, 37)
    assert error_of(path := convert(tmp_path, tmp_path / "model.gguf"), expected) < 1e-4
    assert "mxfp4" in formats_of_projections(models.load(path))


@pytest.mark.parametrize("kind", ["Q1_0", "Q2_0"])
def test_the_types_that_the_gguf_package_lacks(tmp_path, kind):
    write_source(tmp_path, "qwen3")
    convert(tmp_path, tmp_path / "F16.gguf", "--outtype", "f16")
    theirs = logits_of_llama_cpp(tmp_path, kind)
    ours = models.load(tmp_path / f"{kind}.gguf", dtype=torch.float32)
    assert relative_error(our_logits(ours, PROMPT, len(PROMPT) - 1), theirs) < 0.05


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm2")
    convert(resolve(SMOLLM2, tokenizer=True), folder / "F16.gguf", "--outtype", "f16")
    return folder


@pytest.mark.parametrize("kind", ["Q4_K_M", "Q5_K_M", "Q8_0", "IQ4_XS", "Q3_K_M"])
def test_smollm2_as_llama_cpp_quantizes_it(smollm2, kind):
    llm = LLM(path := llama_cpp_engine.gguf_file(smollm2, kind), dtype=torch.float32)
    ids = llm.tokenizer.encode(text := TEXT + ALICE_FILE.read_text()[:2000])
    assert ids == transformers.AutoTokenizer.from_pretrained(SMOLLM2).encode(text)
    reference = transformers.AutoModelForCausalLM.from_pretrained(smollm2, gguf_file=path.name, dtype=torch.float32)
    assert relative_error(our_logits(llm.model, ids[-200:], 150), their_logits(reference, ids[-200:], 150)) < 0.03
    assert "Paris" in llm.chat([{"role": "user", "content": "What is the capital of France?"}])[0].text
