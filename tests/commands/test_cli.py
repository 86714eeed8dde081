import io
import re
import sys
from pathlib import Path

import pytest
import torch
from checkpoints import LETTERS, SMOLLM2, make_model

from fusedops import cli, models
from fusedops.bench import cases, engines, ops, timing


@pytest.fixture
def run(capsys, monkeypatch):
    def run(*argv, stdin="", status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode()), "utf-8"))
        capsys.readouterr()
        assert cli.main(list(map(str, argv))) == status
        return capsys.readouterr()

    return run


def test_a_refused_default_gives_way_to_smollm2(run, hub_serving):
    hub_serving(SMOLLM2)
    out, err = run("generate", "--prompt", "What is the capital of France?")
    assert out == "The capital of France is Paris.\n"
    assert re.search(f"Qwen/Qwen3-0.6B .*403 Forbidden.*; using {SMOLLM2}", err)
    assert "loading" in err
    assert re.search(r"decode: 7 tokens, [\d.]+ tokens/s, [\d.]+ GB/s\]", err)


def test_without_a_hub_the_default_is_labelled_random(run, hub_serving):
    hub_serving()
    out, err = run("generate", "--max-new-tokens", 30)
    assert "RANDOM weights" in err
    assert len(out) == 31


def test_a_named_model_is_never_replaced(run, hub_serving):
    hub_serving(SMOLLM2)
    out, err = run("generate", "--model", "Qwen/Qwen3-0.6B", status=1)
    assert not out
    assert err == "fusedops: error: Qwen/Qwen3-0.6B is not a folder, and the hub did not serve it (403 Forbidden)\n"


def test_raw_text_is_what_the_model_generates(run, tiny):
    (ids,) = models.load(tiny).generate([[LETTERS.index(letter) for letter in "hello"]], 12)
    out, _ = run("generate", "--model", tiny, "--raw", "--prompt", "hello", "--max-new-tokens", 12)
    assert out == "".join(LETTERS[i] for i in ids) + "\n"


@pytest.mark.parametrize(
    "data", [b"one\ntwo two\nsix", b"\xef\xbb\xbfone\r\n\r\n \r\ntwo two \r\nsix\r\n\r\n", b"one\rtwo two\rsix\r"]
)
def test_a_file_of_prompts(run, tiny, tmp_path, data):
    generate = ("generate", "--model", tiny, "--max-new-tokens", 8)
    expected = "".join(f"> {text}\n{run(*generate, '--prompt', text).out}\n" for text in ("one", "two two", "six"))
    (tmp_path / "prompts.txt").write_bytes(data)
    assert run(*generate, "--prompts-file", tmp_path / "prompts.txt", "--batch-size", 2).out == expected
    assert run(*generate, "--prompts-file", "-", stdin=data.decode()).out == expected


def test_chat_keeps_its_cache_between_turns(run, tiny):
    generate = ("generate", "--model", tiny, "--max-new-tokens", 8)
    out, err = run(*generate, "--chat", stdin=f"hello\n\n{'x' * 300}\nagain\n/reset\nhello\n/exit\nnever\n")
    first, second, third = out.splitlines()
    assert third == first
    transcript = f"user: hello assistant: {first} user: again assistant: "
    assert run(*generate, "--raw", "--prompt", transcript).out == second + "\n"
    assert f"prefill: {len(transcript) - 30} tokens after 30 cached" in err
    assert "would pass the 200-token context" in err


@pytest.mark.parametrize(
    "options", [("--quant", "int4", "--dtype", "fp16"), ("--fp8-cache",), ("--temperature", 2, "--seed", 1)]
)
def test_options_change_the_text_repeatably(run, tiny, options):
    generate = ("generate", "--model", tiny, "--prompt", "hello", "--max-new-tokens", 100)
    assert run(*generate, *options).out == run(*generate, *options).out != run(*generate).out


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        (("--prompt", "x" * 300), None, "prompt 1 has 318 tokens; the model takes 1 to 199"),
        (("--raw", "--prompt", ""), None, "prompt 1 has 0 tokens"),
        (("--prompt", "caf\udce9"), None, "not valid UTF-8"),
        (("--raw", "--chat"), None, "--chat needs a chat template"),
        (("--raw", "--system", "be brief"), None, "--system needs a chat template"),
        (("--top-p", 2), None, "top_p must be"),
        (("--seed", 2**70), None, "seed must"),
        (("--device", "abacus"), None, "device 'abacus' is not available"),
        (("--prompts-file", "absent.txt"), None, "No such file"),
        ((), b"\n \n", "holds no prompts"),
        ((), "hello".encode("utf-16"), "save it as UTF-8"),
        ((), "hello".encode("utf-16-le"), "save it as UTF-8"),
    ],
)
def test_bad_input_gets_one_line(run, tiny, tmp_path, options, data, message):
    if data is not None:
        (tmp_path / "prompts.txt").write_bytes(data)
        options = ("--prompts-file", tmp_path / "prompts.txt")
    out, err = run("generate", "--model", tiny, *options, status=1)
    assert not out
    assert re.fullmatch(f"fusedops: error: .*{message}.*\n", err)


def test_a_checkpoint_without_a_tokenizer(run, tmp_path):
    make_model().save_pretrained(tmp_path)
    assert "has no tokenizer.json" in run("generate", "--model", tmp_path, status=1).err


def test_info_and_build(run, isa):
    out, _ = run("info")
    assert f"cpu: {isa}, because FUSEDOPS_CPU_ISA names it" in out
    assert re.search(f"flash_decode_attention +native {isa} kernel", out)
    assert Path(run("build").out.splitlines()[0]).is_file()


def test_bench_checks_and_reports_every_op_and_format(run, tiny, monkeypatch):
    monkeypatch.setattr(timing, "beyond_cache_bytes", lambda: 1 << 16)
    table = cases.layer_cases(cases.Shape(2, 64, 128, 4, 2, 9, 16))
    monkeypatch.setitem(cases.TABLES, "small", {"tiny": table})
    monkeypatch.setattr(engines, "STEPS", 2)
    out, _ = run("bench", "--only", "small", "model", "--model", tiny, "--no-compile")
    assert re.search(r"read bandwidth [\d.]+ GB/s, FMA peak \d+ GFLOP/s", out)
    for name in [case.name for case in table] + ["transformers", "float32", "fp8", "int8", "int4"]:
        assert re.search(rf"^{name} .*\d% of (read|FMA) +[\d.]+x", out, re.MULTILINE)


def test_bench_compiles_its_rival_and_refuses_a_wrong_result():
    case, machine = cases.norm_case(4, 64), timing.Machine()
    assert set(ops.time_case(case, machine, with_compile=True).seconds) == {"fused", "eager", "compiled"}
    with pytest.raises(RuntimeError, match="the results differ"):
        ops.time_case(case._replace(fused=torch.mul), machine, with_compile=False)
