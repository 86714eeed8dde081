"""Files that earlier releases wrote. Saved `PackedWeight`s are in weights/data."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.checkpoints import held_weights

from fusedops import LLM, SamplingParams, cli, models, nn

RELEASED = Path(__file__).with_name("released")


@pytest.mark.parametrize("quant", [None, "fp8", "int8", "int4"])
def test_the_state_of_a_linear_layer(quant):
    state, real = torch.load(RELEASED / "0.1.0" / "linear_states.pt")[str(quant)]
    (layer := nn.Linear(40, 8, quant=quant)).load_state_dict(state)
    assert torch.equal(layer.weight.dequantize(), real)
    assert torch.equal(layer.bias, state["bias"])


def test_a_saved_model():
    folder = RELEASED / "0.2.0"
    held = held_weights(models.load(folder / "model"))
    torch.testing.assert_close(held, load_file(folder / "weights.safetensors"), rtol=0, atol=0)
    (answer,) = LLM(folder / "model").chat([{"role": "user", "content": "hello"}], SamplingParams(max_tokens=3))
    assert answer.text == "dnd"


@pytest.mark.parametrize("kept", [30, 170, None])
def test_a_batch_job_resumes(tmp_path, kept):
    folder = shutil.copytree(RELEASED / "0.2.0", tmp_path / "job")
    whole = (folder / "answers.jsonl").read_bytes()
    (folder / "answers.jsonl").write_bytes(whole[:kept])
    files = [folder / "questions.jsonl", "--output", folder / "answers.jsonl", "--model", folder / "model"]
    assert cli.main(["batch", *map(str, files), "--max-new-tokens=3", "--resume"]) == 0
    resumed = (folder / "answers.jsonl").read_bytes()
    assert resumed.startswith(whole[:kept].rpartition(b"\n")[0])
    assert [json.loads(line)["text"] for line in resumed.splitlines()] == ["dnd", " rn", " rn"]
