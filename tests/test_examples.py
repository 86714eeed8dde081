import re
import runpy
import sys
from pathlib import Path

import pytest
from support.checkpoints import SMOLLM2

import fusedops

ROOT = Path(__file__).parents[1]


@pytest.fixture
def run_example(capsys, monkeypatch):
    def run(name, *argv):
        monkeypatch.setattr(sys, "argv", [name, *argv])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_decode_example(run_example, hub_serving):
    hub_serving(SMOLLM2)
    out = run_example("qwen3_decode.py", "--prompt", "What is the capital of France?")
    assert re.fullmatch(r"The capital of France is Paris.\n[\d.]+ tokens/s, [\d.]+ GB/s\n", out)


def test_fusion_example(run_example):
    errors = re.findall(r"error (\S+)", run_example("fused_vs_unfused.py", "--hidden", "256", "--intermediate", "512"))
    plain, fused = ([float(error) for error in errors[side::2]] for side in (0, 1))
    assert len(fused) == 2
    assert all(0 < ours < theirs for ours, theirs in zip(fused, plain, strict=True))


def test_patch_example(run_example):
    assert len(re.findall(r"tokens/s, ' five, six, seven", run_example("patch_transformers.py"))) == 2


@pytest.mark.slow
def test_finetuning_example(run_example, tmp_path):
    out = run_example("finetune_lora.py", "--output", str(tmp_path / "adapter"), "--quant=int8", "--steps=12")
    assert out.endswith("It is at Pellam Point.\n")


@pytest.mark.slow
def test_compile_example(run_example, tiny):
    out = run_example("compile_backend.py", "--model", tiny)
    assert "3 x SwiGLU -> swiglu" in out
    eager, fused = re.findall("the next token is (.*)", out)
    assert eager == fused


@pytest.mark.parametrize(
    ("page", "blocks", "expected"),
    [
        ("README.md", (1, 2), r"The capital of France is Paris\..*\n"),
        ("docs/generating.md", (0, 2), r".+\[-[\d.]+, -[\d.]+\]\n\{'city': '.+'\}\nParis\n"),
    ],
)
def test_the_first_examples_of_a_page(capsys, page, blocks, expected):
    code = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    exec("".join(code[block] for block in blocks), {})
    assert re.fullmatch(expected, capsys.readouterr().out, re.DOTALL)


def test_engine_example(tiny):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "paged_engine.py"))
    prompts = [[5, 1, 9] * 13, [2], [7, 3] * 9, [4, 4, 8]]
    engine = example["Engine"](example["Qwen3"](Path(tiny)), pages=6)  # Too few for all the prompts at once.
    assert engine.generate(prompts, 10) == fusedops.models.load(tiny).generate(prompts, 10)
    assert len(engine.free_pages) == 6
