"""`fusedops quantize`, with and without calibration."""

import re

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
