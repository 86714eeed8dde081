"""`model.save` and `fusedops quantize`."""

import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from support.checkpoints import (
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
from support.inputs import QUANTS
from support.low_bit_checkpoints import save_as_awq, save_as_gptq

from fusedops import LLM, cli, models
from fusedops.checkpoints.writing import shards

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
@pytest.mark.parametrize("quant", [None, *QUANTS, "int5", "int6"])
def test_a_quantized_model_comes_back_and_loads_in_transformers(tmp_path, quant, kind):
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
    monkeypatch.setattr(shards, "_SHARD_BYTES", 200_000)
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
    monkeypatch.setattr(Path, "write_text", interrupt)  # The config is written after the weights.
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


def test_a_tokenizer_that_is_gone(tiny, tmp_path):
    model = models.load(shutil.copytree(tiny, tmp_path / "source"))
    shutil.rmtree(tmp_path / "source")
    with pytest.raises(FileNotFoundError, match="is gone; pass tokenizer=False"):
        model.save(tmp_path / "saved")
    model.save(tmp_path / "saved", tokenizer=False)
    assert LLM(tmp_path / "saved").tokenizer is None


def test_a_full_disk_gets_one_line_and_leaves_nothing(tiny, tmp_path, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        status = cli.main(["quantize", "--model", tiny, "--quant", "int8", "--output", str(tmp_path / "saved")])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1
    assert "fusedops: error: cannot write the checkpoint" in capsys.readouterr().err.splitlines()[-1]
    assert not list(tmp_path.iterdir())


SIGNALLED = """
import os, sys, safetensors.torch
number, save_file = int(sys.argv.pop()), safetensors.torch.save_file
safetensors.torch.save_file = lambda *args: (save_file(*args), os.kill(os.getpid(), number))
from fusedops.models.loader import saving
from fusedops import cli
cli.main()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("number", "output"), [(signal.SIGTERM, "."), (signal.SIGKILL, "."), (signal.SIGKILL, "new")])
def test_a_retry_after_a_signal_works_and_leaves_nothing(tiny, tmp_path, monkeypatch, number, output):
    monkeypatch.chdir(tmp_path)
    argv = ["quantize", "--model", tiny, "--quant", "int8", "--output", output]
    status = subprocess.run([sys.executable, "-c", SIGNALLED, *argv, str(int(number))]).returncode
    assert (status, any(tmp_path.iterdir())) == ((143, False) if number == signal.SIGTERM else (-9, True))
    assert cli.main(argv) == 0
    assert not list(tmp_path.rglob(".*"))
    assert LLM(tmp_path / output).tokenizer is not None


@pytest.mark.parametrize(("quant", "group_size"), [("int4", 128), ("uint4", 64)])
def test_long_groups(tiny, tmp_path, quant, group_size):
    cli.main(["quantize", f"--model={tiny}", f"--quant={quant}", f"--group-size={group_size}", f"--output={tmp_path}"])
    model = models.load(tiny, quant=quant, group_size=group_size)
    down = model._decoder.blocks[0].mlp.down.weight
    assert down.unpack()[1].shape[1] == -(-down.shape[1] // group_size)
    ids = [token % model.vocab_size for token in IDS]
    assert torch.equal(our_logits(models.load(tmp_path, quant=quant), ids, 20), our_logits(model, ids, 20))
    with pytest.raises(ValueError, match=f"is stored in groups of {group_size}"):
        models.load(tmp_path, quant=quant, group_size=192 - group_size)


@pytest.mark.parametrize(
    ("quant", "group_size"), [(None, 128), ("int8", 128), ("mxfp4", 64), ("int4", 48), ("int4", None)]
)
def test_a_group_size_that_cannot_be_honoured_is_refused(tiny, quant, group_size):
    with pytest.raises(ValueError, match="group_size"):
        models.load(tiny, quant=quant, group_size=group_size)
