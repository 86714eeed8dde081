"""GGUF files load with the values that the gguf package reads from them, and run as transformers runs those."""

import json
import pickle
import zlib

import gguf
import huggingface_hub
import pytest
import torch
import transformers
from support import backends
from support.chat_models import TEMPLATE
from support.checkpoints import (
    GEMMA,
    GPT_OSS,
    GRANITE,
    HYBRID,
    HYBRID_MOE,
    MIXTRAL,
    MOE,
    PHI3,
    SMOLLM2,
    SMOLLM3,
    formats_of_projections,
    held_weights,
    make_model,
    our_logits,
    random_prompt,
    relative_error,
    their_logits,
)
from support.gguf_files import TYPES, add_tokenizer, write_gguf
from support.oracles.bounds import same_bits

from fusedops import LLM, SamplingParams, cli, models
from fusedops.checkpoints.gguf import choosing
from fusedops.checkpoints.gguf.header import read_header
from fusedops.checkpoints.gguf.tensors import View
from fusedops.models.loader.config import read_config
from fusedops.models.loader.opening import open_checkpoint
from fusedops.weights.filling import converted

WIDE = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 8,
    "head_dim": 32,
    "num_hidden_layers": 2,
    "initializer_range": 0.05,
}
LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
LONG = {"type": "longrope", "short_factor": [1 + i / 4 for i in range(12)], "long_factor": [8.0] * 12}
WIDE_EXPERTS = {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}
FAMILIES = {
    "qwen3": {"tie_word_embeddings": True},
    "qwen3 with YaRN": {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}},
    "qwen3moe": MOE | {"moe_intermediate_size": 256},
    "qwen35": HYBRID | {"linear_value_head_dim": 64},
    "qwen35moe": HYBRID_MOE | {"linear_value_head_dim": 64} | WIDE_EXPERTS,
    "qwen2": {"model_type": "qwen2"},
    "llama with biases": {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "llama 3": {"model_type": "llama", "rope_scaling": LLAMA_3},
    "mixtral": MIXTRAL | {"intermediate_size": 256},
    "qwen3next": HYBRID_MOE | {"model_type": "qwen3_next", "linear_value_head_dim": 64} | WIDE_EXPERTS,
    # A file lacks Gemma's pattern of layers and scale of scores, and gpt-oss's clamp, so these are the real ones.
    "gemma3": GEMMA
    | {"sliding_window_pattern": 6, "num_hidden_layers": 6, "head_dim": 32, "query_pre_attn_scalar": 32}
    | {"intermediate_size": 256, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gpt-oss": GPT_OSS | {"intermediate_size": 256, "swiglu_limit": 7.0, "head_dim": 32},
    "phi3": PHI3,
    "phi3 with LongRoPE": PHI3 | {"sliding_window": None, "original_max_position_embeddings": 64, "rope_scaling": LONG},
    "granite": GRANITE,
    "smollm3": SMOLLM3 | {"num_hidden_layers": 4, "no_rope_layer_interval": 4, "intermediate_size": 256},
}
PROMPT = random_prompt(40)
TEXT = " Hello,  world's 12345 naïve 東京 😀\n\n\tdef f(x):\r\n<|im_end|> I'LL <think>x  "


def mixed(name):
    return TYPES[zlib.crc32(name.encode()) % len(TYPES)]


@pytest.mark.parametrize("kind", TYPES)
def test_every_type_keeps_its_exact_values_and_its_size(tmp_path, kind):
    reference = make_model(**WIDE | {"vocab_size": 320})
    ours = models.load(path := write_gguf(reference, tmp_path / "model.gguf", lambda _: kind))
    held, expected = held_weights(ours), reference.state_dict()
    assert len(held) == 2 * 7 + 2
    assert all(same_bits(weight, expected[name]) for name, weight in held.items())
    weights = {place.weight for place in ours._origin.places}
    assert {weight.quant for weight in weights} == {kind}
    assert sum(weight.nbytes for weight in weights) < (1.09 if kind == "IQ4_XS" else 1.03) * path.stat().st_size


@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K"])
def test_a_rarer_type_goes_into_8_bits(tmp_path, kind):
    reference = make_model(**WIDE)
    ours = models.load(write_gguf(reference, tmp_path / "model.gguf", lambda _: kind))
    assert {place.weight.quant for place in ours._origin.places} == {"Q8_0"}
    assert all(
        relative_error(weight, reference.state_dict()[name]) < 0.01 for name, weight in held_weights(ours).items()
    )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("type_of", [lambda _: "F32", mixed], ids=["F32", "mixed"])
def test_the_logits_of_transformers(tmp_path, family, type_of):
    """The references round no activations, so they show any weight that is out of place."""
    reference = make_model(**WIDE | FAMILIES[family])
    path, expected = write_gguf(reference, tmp_path / "model.gguf", type_of), their_logits(reference, PROMPT, 30)
    with backends.references():
        assert relative_error(our_logits(models.load(path, dtype=torch.float32), PROMPT, 30), expected) < 1e-4
    ours, has_routers = models.load(path, dtype=torch.float32), "num_experts_per_tok" in reference.config.to_dict()
    assert relative_error(our_logits(ours, PROMPT, 30), expected) < (0.3 if has_routers else 0.08)  # Routers tip.
    assert all(bool(p.weight.quant) == (type_of is mixed) for p in ours._origin.places if p.layer.endswith("_proj"))


@pytest.mark.parametrize(
    ("family", "kind", "joins"),
    [
        ("qwen35", "Q8_0", ("attn_qkv_gate", "ssm_beta_alpha", "attn_qkv")),
        ("qwen35moe", "F32", ("attn_qkv", "ffn_gate_up_exps")),
        ("llama with biases", "Q4_K", ("attn_qkv",)),
        ("gpt-oss", "MXFP4", ("attn_qkv", "ffn_gate_up_exps")),
        ("qwen35moe", "F8_E4M3", ()),
        ("llama 3", "F8_E4M3", ()),
    ],
)
def test_joined_tensors_and_small_floats_keep_their_values(tmp_path, family, kind, joins):
    reference = make_model(**WIDE | FAMILIES[family])
    path = write_gguf(reference, tmp_path / "model.gguf", lambda name: kind if "blk" in name else "F32", joins=joins)
    with backends.references():
        ours = models.load(path, dtype=torch.float32)
        assert relative_error(our_logits(ours, PROMPT, 36), their_logits(reference, PROMPT, 36)) < 1e-4
    assert formats_of_projections(ours) == {{"F32": None, "F8_E4M3": "fp8", "MXFP4": "mxfp4"}.get(kind, kind)}


@pytest.mark.parametrize(("number", "codes", "values"), [(41, 0b110, [-1, 1, 1, -1]), (42, 0b11100100, [-1, 0, 1, 2])])
def test_the_types_of_one_and_two_bits(tmp_path, number, codes, values):
    """Q1_0 and Q2_0, which the gguf package's release cannot read. `make check-llama-cpp` has them from llama.cpp."""
    writer, name = gguf.GGUFWriter(path := tmp_path / "model.gguf", "qwen3"), "row"
    block = torch.tensor([0, 0x38, codes, *[0] * 15], dtype=torch.uint8).view(torch.int8)  # The scale is 0.5.
    writer.add_tensor(name, block.numpy(), raw_shape=(128 if number == 41 else 64,), raw_dtype=number)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    stored = read_header(path).tensors[name]
    assert View(name, stored, stored.shape).values()[:5].tolist() == [value / 2 for value in (*values, -1)]


def test_every_backend_runs_a_file(backend, device, tmp_path):
    reference = make_model(**WIDE | {"num_hidden_layers": 1})
    path = write_gguf(
        reference, tmp_path / "model.gguf", lambda name: "Q6_K" if "attn_v" in name or "embd" in name else "Q4_K"
    )
    ours = models.load(path, device=device)
    assert ours.dtype == torch.bfloat16
    assert relative_error(our_logits(ours, PROMPT[:6], 4), their_logits(reference, PROMPT[:6], 4)) < 0.05


@pytest.mark.parametrize(
    ("columns", "group"), [(range(256, 512), 256), (range(128, 384), 128), (range(96), 32), (range(16, 48), None)]
)
@pytest.mark.parametrize("kind", ["Q5_K", "Q6_K"])
def test_a_ranks_share_of_the_inputs_keeps_its_values(tmp_path, kind, columns, group):
    reference, name = make_model(**WIDE), "model.layers.0.mlp.down_proj.weight"
    path = write_gguf(reference, tmp_path / "model.gguf", lambda _: kind)
    checkpoint = open_checkpoint(path, read_config(path))
    matrix, expected = (
        checkpoint._open_matrix(checkpoint.tensors, name, (256, 512)),
        reference.state_dict()[name][3:9, columns],
    )
    assert matrix.group_in(columns) == group
    assert torch.equal(
        converted(matrix.weight_rows(range(3, 9), columns)).real() if group else matrix.real(range(3, 9), columns),
        expected,
    )


def test_shards(tmp_path):
    whole = models.load(write_gguf(make_model(), tmp_path / "whole.gguf"))
    write_gguf(make_model(), tmp_path / "model.gguf", split_max_tensors=15, small_first_shard=True)
    first, second, *_, last = sorted(tmp_path.glob("model-*"))
    assert torch.equal(our_logits(models.load(first), PROMPT, 38), our_logits(whole, PROMPT, 38))
    with pytest.raises(ValueError, match="give the first"):
        models.load(second)
    last.unlink()
    with pytest.raises(FileNotFoundError, match=last.name):
        models.load(first)


@pytest.mark.parametrize("family", ["llama 3", "qwen35", "gpt-oss", "gemma3", "phi3 with LongRoPE"])
def test_it_can_be_pickled_and_with_quant_saved(tmp_path, family):
    path = write_gguf(make_model(**WIDE | FAMILIES[family]), tmp_path / "model.gguf", mixed)
    ours = models.load(path)
    assert torch.equal(our_logits(pickle.loads(pickle.dumps(ours)), PROMPT, 38), our_logits(ours, PROMPT, 38))
    with pytest.raises(ValueError, match="load it with quant"):
        ours.save(tmp_path / "saved")
    models.load(path, quant="int8").save(tmp_path / "saved")
    assert relative_error(our_logits(models.load(tmp_path / "saved"), PROMPT, 38), our_logits(ours, PROMPT, 38)) < 0.2


def with_tokenizer(path, hf, rule, edit=lambda writer: None):
    size = len(hf) + 7
    model = make_model(vocab_size=size, num_hidden_layers=1, hidden_size=32, head_dim=16, tie_word_embeddings=False)
    return write_gguf(model, path, edit=lambda writer: (add_tokenizer(writer, hf, rule, size), edit(writer)))


@pytest.fixture(scope="module")
def qwen_tokenizer():
    hf = transformers.Qwen2Tokenizer().train_new_from_iterator(
        [TEXT * 3], 320, new_special_tokens=["<|im_start|>", "<|im_end|>"]
    )
    hf.add_tokens(["<think>", "</think>"])
    hf.chat_template = TEMPLATE
    return hf


def test_the_tokenizer_the_template_and_the_eos_come_from_the_file(tmp_path, qwen_tokenizer):
    for hf, rule in ((transformers.AutoTokenizer.from_pretrained(SMOLLM2), "smollm"), (qwen_tokenizer, "qwen2")):
        llm, text = LLM(with_tokenizer(tmp_path / f"{rule}.gguf", hf, rule)), TEXT + "e\u0301"
        assert llm.tokenizer.encode(text) == hf.encode(text)
        assert llm.tokenizer.decode(hf.encode(text), skip_special_tokens=True) == hf.decode(
            hf.encode(text), skip_special_tokens=True
        )
        assert llm.tokenizer.chat_template == hf.chat_template
        ends = {"<|im_end|>", "<|endoftext|>", "<reponame>"} & hf.get_vocab().keys()
        assert llm.model.eos_token_ids == set(hf.convert_tokens_to_ids(list(ends)))
        assert llm.generate("</think>", SamplingParams(choices=["yes"]))[0].text == "yes"


def test_a_sentencepiece_tokenizer(tmp_path):
    pieces = ["▁", "a", "b", "ab", "▁a", "▁ab", "bb"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]

    def describe(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list(tokens)
        writer.add_token_types([2, 3, 3, *[6] * 256, *[1] * len(pieces)])
        writer.add_token_scores([0.0] * 259 + [-9.0, -9.0, -9.0, -2.0, -3.0, -4.0, -1.0])
        writer.add_bos_token_id(1)

    hf = LLM(write_gguf(make_model(), tmp_path / "model.gguf", edit=describe)).tokenizer
    assert hf.convert_ids_to_tokens(ids := hf.encode("ab abbé")) == ["<s>", "▁ab", "▁a", "bb", "<0xC3>", "<0xA9>"]
    assert hf.decode(ids, skip_special_tokens=True) == "ab abbé"


def test_the_commands_and_the_files_own_sampling(tmp_path, qwen_tokenizer):
    path = with_tokenizer(
        tmp_path / "model.gguf", qwen_tokenizer, "qwen2", lambda writer: writer.add_sampling_temp(0.5)
    )
    llm = LLM(path)
    assert llm.generate("a", SamplingParams(seed=1, max_tokens=9)) == LLM(path).generate(
        "a", SamplingParams(0.5, seed=1, max_tokens=9)
    )
    (tmp_path / "in").write_text('{"prompt": "a", "raw": true, "max_tokens": 5}')
    assert cli.main(["batch", str(tmp_path / "in"), "--output", str(tmp_path / "out"), "--model", str(path)]) == 0
    assert (
        json.loads((tmp_path / "out").read_text())["token_ids"]
        == llm.generate("a", SamplingParams(0, max_tokens=5))[0].token_ids
    )


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda writer: writer.add_string("general.architecture", "gemma2"), "architecture 'gemma2'"),
        (lambda writer: writer.add_string("general.type", "adapter"), "adapter"),
        (lambda writer: writer.add_sliding_window(8), "attention.sliding_window"),
        (lambda writer: writer.add_causal_attention(False), "attention.causal"),
        (lambda writer: writer.add_expert_count(8), "expert_count"),
        (lambda writer: writer.add_head_count_kv([2, 1]), "head_count_kv has the wrong type"),
        (lambda writer: writer.add_tokenizer_pre("other"), "tokenizer.ggml.pre 'other'"),
        (lambda writer: writer.add_sampling_mirostat(2), "mirostat"),
        (lambda writer: writer.add_pooling_type(gguf.PoolingType.MEAN), "'mean'"),
        (
            lambda writer: writer.add_tensor("blk.0.extra.weight", torch.ones(4).numpy()),
            "unexpected tensor blk.0.extra",
        ),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(tmp_path, qwen_tokenizer, edit, cause):
    with pytest.raises(ValueError, match=cause):
        LLM(with_tokenizer(tmp_path / "model.gguf", qwen_tokenizer, "qwen2", edit)).embed("a")


NAMES = [
    "README.md", "Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf", "a-Q5_0.gguf", "b-Q5_0.gguf",
    "dflash-m-Q4_K_M.gguf", "m-BF16.gguf", "m-Q4_K_M-00001-of-00002.gguf", "m-Q4_K_M-00002-of-00002.gguf",
    "m-Q4_K_M.gguf", "m-Q6_K-fixed.gguf", "m-Q8_0.gguf", "m-UD-Q2_K_XL.gguf", "m-UD-Q4_K_M.gguf",
    "m-imatrix-IQ4_NL.gguf", "m-imatrix-Q4_1.gguf", "m.IQ4_NL.gguf", "m.f16.gguf", "mmproj-F16.gguf", "mtp-m-Q4_0.gguf",
    "n_Q4_0.gguf",
]  # fmt: skip
CHOICES = {
    "q4_k_m": "m-Q4_K_M-00001-of-00002.gguf", "m-Q4_K_M.gguf": "m-Q4_K_M.gguf", "UD-Q4_K_M": "m-UD-Q4_K_M.gguf",
    "Q2_K_XL": "m-UD-Q2_K_XL.gguf", "F16": "m.f16.gguf", "Q8_0": "Q8_0/m-Q8_0-00001-of-00002.gguf",
    "Q5_0": "a-Q5_0.gguf", "b-Q5_0": "b-Q5_0.gguf", "Q6_K": "m-Q6_K-fixed.gguf", "IQ4_NL": "m.IQ4_NL.gguf",
    "Q4_1": "m-imatrix-Q4_1.gguf", "Q4_0": "n_Q4_0.gguf", "mtp-m-Q4_0.gguf": "mtp-m-Q4_0.gguf",
}  # fmt: skip


@pytest.mark.parametrize("tag", CHOICES)
def test_a_tag_chooses_the_file_that_llama_cpp_does(tag):
    assert choosing.chosen(NAMES, tag, "owner/repo") == CHOICES[tag]


@pytest.mark.parametrize("name", ["sha256-6a0746a1ec1a", "sha256:6a0746a1ec1a", "model.bin", "MODEL.GGUF"])
def test_a_file_is_known_by_its_first_bytes(tmp_path, monkeypatch, qwen_tokenizer, name):
    expected = LLM(path := with_tokenizer(tmp_path / "model.gguf", qwen_tokenizer, "qwen2")).generate("a")[0].text
    path.rename(tmp_path / name)
    monkeypatch.chdir(tmp_path)
    assert LLM(name).generate("a")[0].text == expected


@pytest.mark.parametrize("is_online", [True, False])
def test_only_the_chosen_file_is_downloaded(tmp_path, monkeypatch, is_online):
    write_gguf(make_model(), tmp_path / "m-F32.gguf", split_max_tensors=20)
    names, asked = [*NAMES, *sorted(path.name for path in tmp_path.iterdir())], []

    def list_files(*_, **__):
        if not is_online:
            raise ConnectionError
        return names

    def download(repository, allow_patterns, revision):
        asked.extend(huggingface_hub.utils.filter_repo_objects(names, allow_patterns=allow_patterns))
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_files)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert models.load("owner/repo:F32").dtype == torch.float32
    assert asked == names[len(NAMES) :]
    for source, cause in (
        ("owner/repo:Q4_K", "matches no GGUF"),
        ("owner/repo", "name one"),
        (tmp_path, "name one"),
    ):
        with pytest.raises(ValueError, match=cause):
            models.load(source)
