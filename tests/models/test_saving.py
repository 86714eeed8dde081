"""`model.save` and `fusedops quantize`."""

import pytest
import torch
import transformers
from checkpoints import (
    MOE,
    formats_of_projections,
    held_weights,
    make_model,
    our_logits,
    random_prompt,
    relative_error,
    save_as_fp8,
    save_stacked,
    their_logits,
)
from inputs import QUANTS
from low_bit_checkpoints import save_as_awq, save_as_gptq

from fusedops import LLM, cli, models
from fusedops.models.checkpoints import saving

IDS = random_prompt(24)
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 32, "num_hidden_layers": 2}
MODELS = {
    "tied, with biases": SIZES | {"model_type": "qwen2", "tie_word_embeddings": True},
    "mixture": MOE | SIZES | {"num_experts": 4},
}


def check_round_trip(model, folder, in_transformers=True):
    model.save(folder)
    again, held = models.load(folder), held_weights(model)
    assert formats_of_projections(again) == formats_of_projections(model)
    assert all(torch.equal(weight, held[name]) for name, weight in held_weights(again).items())

    if not in_transformers:
        return
    options = {"output_loading_info": True}
    if formats_of_projections(model) == {"mxfp4"}:  # Otherwise it becomes bf16, even in an fp32 model.
        options["quantization_config"] = transformers.CompressedTensorsConfig(dequantize=True)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    assert not any(report.values())
    their_logits(theirs, IDS)  # The first call decompresses the weights.
    their_weights = theirs.state_dict()
    compared = [torch.equal(their_weights[name], weight) for name, weight in held.items() if name in their_weights]
    assert len(compared) >= 8
    assert all(compared)
    errors = [
        relative_error(*pair) for pair in zip(our_logits(again, IDS, 14), their_logits(theirs, IDS, 14), strict=True)
    ]
    assert sorted(errors)[5] < 2e-2


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("quant", [None, *QUANTS])
def test_a_quantised_model_comes_back_and_loads_in_transformers(tmp_path, quant, kind):
    (tmp_path / "source").mkdir()
    (save_stacked if kind == "mixture" else type(make_model()).save_pretrained)(
        make_model(**MODELS[kind], initializer_range=0.05), tmp_path / "source"
    )
    # transformers drops the zero points of any mixture's experts.
    check_round_trip(
        models.load(tmp_path / "source", quant=quant), tmp_path / "saved", (quant, kind) != ("uint4", "mixture")
    )


@pytest.mark.parametrize("source", ["fp8 blocks", "awq", "mixed gptq"])
def test_a_low_bit_checkpoint_is_converted_exactly(tmp_path, source, monkeypatch):
    monkeypatch.setattr(saving, "_SHARD_BYTES", 200_000)
    model = make_model(**SIZES | {"num_key_value_heads": 4}, initializer_range=0.05)
    model.save_pretrained(tmp_path)
    {
        "fp8 blocks": lambda: save_as_fp8(model, tmp_path),
        "awq": lambda: save_as_awq(tmp_path, skip=("k_proj",)),
        "mixed gptq": lambda: save_as_gptq(tmp_path, group_size=128, eight_bit=("v_proj",)),
    }[source]()
    check_round_trip(models.load(tmp_path), tmp_path / "saved")
    assert len(list((tmp_path / "saved").glob("model-*.safetensors"))) > 1


def test_activation_order_is_refused(tmp_path):
    make_model(**SIZES).save_pretrained(tmp_path)
    save_as_gptq(tmp_path, desc_act=True)
    with pytest.raises(ValueError, match="activation order"):
        models.load(tmp_path).save(tmp_path / "saved")


@pytest.mark.parametrize("exists", [False, True])
def test_an_interrupted_save_leaves_nothing(tiny, tmp_path, monkeypatch, exists):
    def interrupt(*_):
        raise KeyboardInterrupt

    if exists:
        (tmp_path / "saved").mkdir()
    before = list(tmp_path.rglob("*"))
    monkeypatch.setattr(saving, "_copy_tokenizer", interrupt)
    with pytest.raises(KeyboardInterrupt):
        models.load(tiny).save(tmp_path / "saved")
    assert list(tmp_path.rglob("*")) == before


def test_saving_into_the_working_directory(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models.load(tiny).save(".")
    assert models.load(".").generate([[1]], 4) == models.load(tiny).generate([[1]], 4)
    assert not list(tmp_path.glob(".*"))


def test_the_command(tiny, tmp_path, capsys):
    output = tmp_path / "new" / "saved"
    argv = ["quantize", "--model", tiny, "--quant", "uint4", "--output", str(output)]
    assert cli.main(argv) == 0
    assert (output / "generation_config.json").exists()
    saved, direct = (LLM(source, quant="uint4").chat([{"role": "user", "content": "a"}]) for source in (output, tiny))
    assert saved[0].text == direct[0].text
    before = {path: path.read_bytes() for path in output.iterdir()}
    assert cli.main(argv) == 1
    assert "is not empty" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in output.iterdir()} == before
