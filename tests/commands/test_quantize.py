"""`fusedops quantize`, with and without calibration."""

import re
import shutil

import peft
import pytest
import torch
import transformers
from support.chat_models import write_babbler
from support.checkpoints import (
    GEMMA,
    GPT_OSS,
    HYBRID_MOE,
    MOE,
    held_weights,
    our_logits,
    random_prompt,
    relative_error,
    their_logits,
)

from fusedops import models, preshuffle
from fusedops.calibration import fitting, samples
from fusedops.calibration.rounding import Statistics
from fusedops.checkpoints.writing.staging import staged
from fusedops.commands import quantize
from fusedops.models.layers.parallel import Ranks
from fusedops.models.loader.opening import open_model
from fusedops.weights.formats import GROUPED_QUANTS, QUANT_FORMATS


@pytest.fixture
def divergence(run, tmp_path, monkeypatch):
    """Runs the command on few samples, and returns the figure that it ends with."""
    monkeypatch.setattr(quantize, "CALIBRATION_SIZE", (20, 128))

    def divergence(source, output, *options):
        err = run("quantize", "--model", source, "--output", tmp_path / output, *options).err
        return float(re.search(r"KL divergence from the original: (\S+), on 1,024 tokens of fresh text\n$", err)[1])

    return divergence


@pytest.mark.parametrize("quant", GROUPED_QUANTS)
def test_rounding_with_feedback_brings_the_outputs_closer(quant):
    weight, mixing = torch.randn(40, 72), torch.randn(72, 72) * torch.logspace(0, -1.5, 72)[:, None]
    weight[0] = 0
    statistics, (x, fresh) = Statistics(72, weight.device), torch.randn(2, 2000, 72) @ mixing
    statistics.add(x)
    fitted, plain = (
        statistics.rounded(weight, QUANT_FORMATS[quant], 32).real(),
        preshuffle(weight, quant=quant).dequantize(),
    )
    assert (fresh @ (fitted - weight).T).norm() < 0.6 * (fresh @ (plain - weight).T).norm()
    assert not fitted[0].any()


def test_a_refit_undoes_half_of_the_drift():
    weight, x = torch.randn(40, 64), torch.randn(2000, 64)
    statistics = Statistics(64, weight.device)
    statistics.add(x, exact=1.4 * x)
    assert relative_error(statistics.rounded(weight, QUANT_FORMATS["int6"], 32).real(), 1.2 * weight) < 0.03


@pytest.mark.parametrize(
    ("fields", "quant"),
    [
        ({}, "uint4"),
        *(
            pytest.param(*pair, marks=pytest.mark.slow)
            for pair in ((HYBRID_MOE, "int5"), (GEMMA, "int4"), (GPT_OSS, "uint4"))
        ),
    ],
)
def test_calibration_costs_less_than_plain_rounding(divergence, tmp_path, fields, quant):
    write_babbler(tmp_path / "float", **fields)
    plain = divergence(tmp_path / "float", "plain", "--quant", quant)
    assert 0 < divergence(tmp_path / "float", "fitted", "--quant", quant, "--calibrate") < 0.95 * plain


def test_the_figure_is_that_of_transformers_which_loads_the_result(divergence, tmp_path):
    write_babbler(source := tmp_path / "float", intermediate_size=192)
    (tmp_path / "text").write_bytes(b"\xef\xbb\xbf" + b"The quick brown fox.\r\n" * 40)
    printed = divergence(source, "saved", "--quant", "int6", "--group-size", 32, "--calibrate", tmp_path / "text")
    original, saved = (transformers.AutoModelForCausalLM.from_pretrained(each) for each in (source, tmp_path / "saved"))
    ours, prompt = models.load(tmp_path / "saved"), [token % 256 for token in random_prompt(9)]
    assert relative_error(our_logits(ours, prompt, 7), their_logits(saved, prompt, 7)) < 0.03
    texts = samples.written_by(ours, None, *quantize.TEST_SIZE, seed=1)
    exact, rounded = (
        torch.cat([their_logits(each, ids) for ids in texts]).log_softmax(1) for each in (original, saved)
    )
    assert printed == pytest.approx(float((exact.exp() * (exact - rounded)).sum(1).mean()), rel=0.15)


def test_an_expert_that_saw_too_few_tokens_is_rounded_plainly(tmp_path, cpu_or_gpu, monkeypatch):
    write_babbler(tmp_path, **MOE, num_hidden_layers=1)
    monkeypatch.setattr(fitting, "LEAST_EXPERT_TOKENS", 12)  # As many as an expert sees on average.
    texts = [[token % 256 for token in random_prompt(16, seed)] for seed in (1, 2)]
    model = fitting.calibrated(open_model(tmp_path, None, Ranks(), None), torch.device(cpu_or_gpu), "int4", 32, texts)
    model.save(tmp_path / "saved")
    fitted, plain = held_weights(models.load(tmp_path / "saved")), held_weights(models.load(tmp_path, quant="int4"))
    is_plain = {name: torch.equal(weight, plain[name]) for name, weight in fitted.items() if "_proj" in name}
    assert {same for name, same in is_plain.items() if "experts" in name} == {False, True}
    assert not any(same for name, same in is_plain.items() if "experts" not in name)


@pytest.mark.parametrize(
    ("quant", "text", "cause"),
    [("fp8", b"", "--calibrate needs --quant"), ("int4", b"short", "has 5 tokens"), ("int4", b"caf\xe9", "not UTF-8")],
)
def test_what_cannot_be_calibrated(run, babbler, tmp_path, quant, text, cause):
    (tmp_path / "text").write_bytes(text)
    options = ("--quant", quant, "--calibrate", tmp_path / "text", "--output", tmp_path / "saved")
    assert cause in run("quantize", "--model", babbler, *options, status=1).err
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize("options", [(), ("--calibrate",)])
def test_an_adapter_is_merged_before_the_rounding(divergence, tmp_path, options):
    base = write_babbler(tmp_path / "float", num_hidden_layers=1)
    settings = peft.LoraConfig(r=4, lora_alpha=16, target_modules="all-linear", init_lora_weights=False)
    (adapted := peft.get_peft_model(base, settings)).save_pretrained(tmp_path / "adapter")
    assert (
        divergence(tmp_path / "float", "saved", "--quant", "int6", "--adapter", tmp_path / "adapter", *options) < 0.02
    )
    prompt = [token % 256 for token in random_prompt(9)]
    expected = their_logits(adapted, prompt, 7)
    assert relative_error(our_logits(models.load(tmp_path / "saved"), prompt, 7), expected) < 0.15
    assert relative_error(our_logits(models.load(tmp_path / "float"), prompt, 7), expected) > 0.3


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("file", "file is a file"),
        ("file/out", "file is a file"),
        ("file/new/out", "file is a file"),
        ("link-to-file/out", "file is a file"),
        ("loop/out", "loop is a file"),
        ("full", "is not empty"),
        ("new/../full", "is not empty"),
        ("x" * 300, "File name too long"),
        ("new/" + "x" * 300, "File name too long"),
        ("x" * 300 + "/out", "File name too long"),
        ("/proc/fusedops/out", "cannot save to"),
        ("taken", "another process is saving"),
        ("new/out", "there is no folder"),
    ],
    ids=lambda text: text[:20],
)
def test_an_unusable_output_fails_before_the_model_is_looked_for(run, tmp_path, output, cause):
    (tmp_path / "file").touch()
    (tmp_path / "link-to-file").symlink_to("file")
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "full" / "old").mkdir(parents=True)
    options = ("--model", tmp_path / "absent", "--quant", "int4", "--calibrate", "--output", tmp_path / output)
    with staged(tmp_path / "taken"):
        before = sorted(tmp_path.rglob("*"))
        assert cause in run("quantize", *options, status=1).err
        assert sorted(tmp_path.rglob("*")) == before


def test_a_disk_that_is_too_small_fails_before_the_calibration(run, babbler, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    options = ("--quant", "int4", "--calibrate", tmp_path / "absent", "--output", tmp_path / "saved")
    assert "its disk has 0.1 MB free" in run("quantize", "--model", babbler, *options, status=1).err


@pytest.mark.parametrize("output", ["x" * 255, "dangling", "absent/../out"], ids=lambda text: text[:20])
def test_an_odd_output_that_can_be_written(divergence, babbler, tmp_path, output):
    (tmp_path / "dangling").symlink_to("elsewhere/out")
    assert divergence(babbler, output, "--quant", "int8") < 0.01
