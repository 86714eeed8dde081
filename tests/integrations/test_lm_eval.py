"""lm-evaluation-harness gives the same results through our class as through its own `hf` one."""

import json
import shutil
import subprocess
import sys
import types

import pytest
from support.checkpoints import SMOLLM2, edit_json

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
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves(item)]
    try:
        return [float(str(value))]
    except ValueError:
        return [str(value)]


def test_the_three_kinds_of_request(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    (tmp_path / "documents.jsonl").write_text("\n".join(map(json.dumps, DOCUMENTS)))
    for kind, fields in TASKS.items():
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(tmp_path / "documents.jsonl")}}}
        task = {"task": f"own_{kind}", "output_type": kind, "test_split": "test", **source, **fields}
        task["metric_list"] = [{"metric": task.pop("metric")}]
        (tmp_path / f"{kind}.yaml").write_text(json.dumps(task))

    names, model_args = [f"own_{kind}" for kind in sorted(TASKS)], f"pretrained={SMOLLM2},dtype=float32,max_length=48"
    command = [sys.executable, "-m", "fusedops.integrations.lm_eval", "--model", "fusedops", "--device", "cpu"]
    command += ["--model_args", model_args, "--log_samples", "--tasks", ",".join(names), "--include_path", tmp_path]
    result = subprocess.run([*command, "--output_path", tmp_path / "logs"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    logs = [next((tmp_path / "logs").rglob(f"samples_{name}_2*.jsonl")) for name in names]
    ours = leaves([json.loads(line)["resps"] for log in logs for line in log.read_text().splitlines()])

    import lm_eval.tasks  # Only `make test-slow` installs it.

    manager = lm_eval.tasks.TaskManager(include_path=str(tmp_path), include_defaults=False)  # Theirs are thousands.
    samples = lm_eval.simple_evaluate("hf", model_args, names, device="cpu", task_manager=manager)["samples"]
    assert ours == pytest.approx(leaves([sample["resps"] for name in names for sample in samples[name]]), abs=1e-3)
    assert {"True", "False"} < set(ours)


@pytest.fixture
def harness(tiny, tmp_path):
    """Makes either model, on a small checkpoint whose template has a switch for thinking."""
    from lm_eval.api.registry import get_model

    import fusedops.integrations.lm_eval  # noqa: F401 (it registers the model)

    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}{{ ' no' if enable_thinking is false }}")
    edit_json(folder / "tokenizer_config.json", eos_token=":")
    return lambda name, **options: get_model(name)(pretrained=str(folder), device="cpu", **options)


def answer(model, **task_options):
    request = types.SimpleNamespace(args=("hello", {"until": [], "max_gen_toks": 30} | task_options))
    return model.generate_until([request])[0]


@pytest.mark.parametrize(
    "options",
    [
        {"enable_thinking": False, "trust_remote_code": True, "parallelize": False, "add_bos_token": False},
        {"chat_template_args": {"enable_thinking": False}, "prefix_token_id": 3, "batch_size": "1"},
        *({"enable_thinking": True, "think_end_token": end} for end in ("e", "5", 12)),
    ],
    ids=str,
)
def test_the_usual_arguments_of_hf(harness, options):
    def results(model):
        prompt = model.apply_chat_template([{"role": "user", "content": "hi"}])
        return prompt, model.prefix_token_id, answer(model, num_beams=1, do_sample=False)

    assert results(harness("fusedops", **options)) == results(harness("hf", **options))


@pytest.mark.parametrize(
    ("options", "task_options", "name"),
    [
        ({"frobnicate": 2}, {}, "frobnicate"),
        ({"parallelize": True}, {}, "parallelize"),
        ({"chat_template_args": {"frobnicate": 2}}, {}, "frobnicate"),
        ({"enable_thinking": True}, {}, "think_end_token"),
        ({"max_length": 201}, {}, "max_length must be at most"),
        ({}, {"frobnicate": 2}, "frobnicate"),
        ({}, {"num_beams": 4}, "num_beams"),
        ({}, {"max_gen_toks": 200}, "max_gen_toks must be less than max_length"),
    ],
    ids=str,
)
def test_an_argument_that_is_not_honoured_is_refused_by_name(harness, options, task_options, name):
    with pytest.raises((TypeError, ValueError), match=name):
        answer(harness("fusedops", **options), **task_options)
