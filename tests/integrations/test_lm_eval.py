"""lm-evaluation-harness gives the same results through our class as through its own `hf` one."""

import json
import subprocess
import sys

import pytest
from checkpoints import SMOLLM2

pytestmark = pytest.mark.slow

DOCUMENTS = [
    {"text": "The capital of France is", "choices": ["Paris", "a kind of soup", "Rome"], "label": 0},
    {"text": "Two, four, six,", "choices": ["eight", "seven and a half"], "label": 0},
    {"text": "When water gets very cold, it turns into", "choices": ["steam", "ice"], "label": 1},
    {"text": "A long opening, which will not fit. " * 8 + "Cats say", "choices": ["meow", "moo"], "label": 0},
]
ANSWER = "{{choices[label]}}"
TASKS = {
    "multiple_choice": {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "label", "metric": "acc"},
    "loglikelihood": {"doc_to_text": "text", "doc_to_target": " " + ANSWER, "metric": "acc"},
    "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "text", "metric": "bits_per_byte"},
    "generate_until": {
        "doc_to_text": "text",
        "doc_to_target": ANSWER,
        "metric": "exact_match",
        "generation_kwargs": {"until": [".", "\n"], "max_gen_toks": 10, "do_sample": False},
    },
}


def leaves(value):
    """The harness logs numbers as strings."""
    if isinstance(value, list):
        return [leaf for item in value for leaf in leaves(item)]
    try:
        return [float(value)]
    except ValueError:
        return [value]


def test_the_three_kinds_of_request(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    (tmp_path / "documents.jsonl").write_text("\n".join(map(json.dumps, DOCUMENTS)))
    for kind, fields in TASKS.items():
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(tmp_path / "documents.jsonl")}}}
        task = {"task": f"own_{kind}", "output_type": kind, "test_split": "test", **source, **fields}
        task["metric_list"] = [{"metric": task.pop("metric")}]
        (tmp_path / f"{kind}.yaml").write_text(json.dumps(task))

    def evaluate(model):
        command = [sys.executable, "-m", "fusedops.integrations.lm_eval", "--model", model, "--device", "cpu"]
        command += ["--model_args", f"pretrained={SMOLLM2},dtype=float32,max_length=48", "--log_samples"]
        command += ["--tasks", ",".join(f"own_{kind}" for kind in TASKS), "--include_path", tmp_path]
        result = subprocess.run([*command, "--output_path", tmp_path / model], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-3000:]
        logs = sorted((tmp_path / model).rglob("samples_*.jsonl"))
        assert len(logs) == len(TASKS)
        return leaves([json.loads(line)["resps"] for log in logs for line in log.read_text().splitlines()])

    ours = evaluate("fusedops")
    assert ours == pytest.approx(evaluate("hf"), abs=1e-3)
    assert {"True", "False"} < set(ours)
