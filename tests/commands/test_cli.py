import io
import os
import re
import shutil
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch
from support.checkpoints import LETTERS, SMOLLM2, edit_json, make_model

from fusedops import cli, models
from fusedops.bench import cases, engines, ops, timing
from fusedops.commands import session


def test_a_refused_default_gives_way_to_smollm2(run, hub_serving):
    hub_serving(SMOLLM2)
    out, err = run("generate", "--prompt", "What is the capital of France?")
    assert out == "The capital of France is Paris.\n"
    assert re.search(f"Qwen/Qwen3-0.6B .*403 Forbidden.*; using {SMOLLM2}", err)
    assert "loading" in err
    assert re.search(r"decode: 7 tokens, [\d.]+ tokens/s, [\d.]+ GB/s\]", err)


def test_without_a_hub_there_is_no_default(run, hub_serving):
    hub_serving()
    out, err = run("generate", status=1)
    assert not out
    assert re.fullmatch("fusedops: error: Qwen/Qwen3-0.6B .*403 Forbidden.*name a model.*\n", err)


def test_a_batch_job_never_gets_a_substitute(run, hub_serving, tmp_path):
    hub_serving(SMOLLM2)
    _, err = run("batch", "-", "--output", tmp_path / "out.jsonl", stdin='{"prompt": "a"}', status=1)
    assert re.fullmatch("fusedops: error: Qwen/Qwen3-0.6B .*403 Forbidden.*\n", err)


def test_a_named_model_is_never_replaced(run, hub_serving):
    hub_serving(SMOLLM2)
    out, err = run("generate", "--model", "Qwen/Qwen3-0.6B", status=1)
    assert not out
    assert err == "fusedops: error: Qwen/Qwen3-0.6B is not a folder, and the hub did not serve it (403 Forbidden)\n"


def test_a_character_that_the_terminal_lacks_is_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert cli.main(["generate", "--model", SMOLLM2, "--raw", "--prompt", "é é é é é é", "--max-new-tokens=4"]) == 0
    assert b"\\xe9" in sys.stdout.buffer.getvalue()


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
    "options",
    [
        ("--quant", "int4", "--dtype", "fp16"),
        ("--fp8-cache",),
        ("--temperature", 2, "--seed", 1),
        ("--repetition-penalty", 3),
        ("--stop", "e", "--stop", "a"),
    ],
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
        (("--think",), None, "--think needs a chat template with a switch"),
        (("--top-p", 2), None, "top_p must be"),
        (("--min-p", 2), None, "min_p must be"),
        (("--stop", ""), None, "a stop string must have 1 to 4096 characters"),
        (("--revision", "main"), None, "revision is for a model on the hub"),
        (("--speculate", "./absent"), None, "there is no folder ./absent"),
        pytest.param((), b"x" * 40_000_000, "line 1: it has more than 16777216 characters", id="a line of 40 MB"),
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


@pytest.fixture
def editable(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.mark.parametrize(
    "options", [("--speculate", "lookup"), ("--device", "auto", "--dtype", "fp32"), ("--temperature", 2, "--min-p", 1)]
)
def test_options_that_leave_the_text_alone(run, tiny, options):
    generate = ("generate", "--model", tiny, "--prompt", "hello", "--max-new-tokens", 40)
    assert run(*generate, *options).out == run(*generate).out


def test_a_seed_gives_the_sample_of_the_models_generate(run, tiny):
    (ids,) = models.load(tiny).generate([[LETTERS.index("a")]], 30, temperature=2.0, top_p=0.9, seed=7)
    flags = ("--raw", "--prompt=a", "--max-new-tokens=30", "--temperature=2", "--top-p=0.9", "--seed=7")
    assert run("generate", "--model", tiny, *flags).out == "".join(LETTERS[i] for i in ids) + "\n"


def test_a_filter_samples(run, tiny):
    generate = ("generate", "--model", tiny, "--max-new-tokens", 30, "--seed", 1)
    out, err = run(*generate, "--top-p", 0.9)
    assert out == run(*generate, "--top-p", 0.9, "--temperature", 1).out != run(*generate).out
    assert "greedily" not in err


def test_the_checkpoints_settings_wait_for_sample(run, tiny, editable):
    edit_json(editable / "generation_config.json", do_sample=True, temperature=2.0, repetition_penalty=1.5)
    generate = ("generate", "--max-new-tokens", 30, "--seed", 1, "--model")
    out, err = run(*generate, editable)
    assert out == run("generate", "--max-new-tokens", 30, "--model", tiny).out
    assert err.count("--sample") == 1
    sampled, err = run(*generate, editable, "--sample")
    assert out != sampled == run(*generate, tiny, "--temperature", 2, "--repetition-penalty", 1.5).out
    assert "--sample" not in err


def test_a_template_that_refuses_a_system_message(run, editable):
    (editable / "chat_template.jinja").write_text("{{ raise_exception('System role not supported') }}")
    _, err = run("generate", "--model", editable, "--system", "be brief", status=1)
    assert err == "fusedops: error: the chat template refused the messages: System role not supported\n"


def test_a_gpu_that_is_not_used_gets_one_line(run, tiny, monkeypatch, tmp_path):
    monkeypatch.setattr(session, "_GPU_FILES", [tmp_path])
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert run("generate", "--model", tiny).err.count("although there is a GPU, since this build of torch") == 1
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert run("generate", "--model", tiny).err.count("although there is a GPU; pass --device auto") == 1


def test_a_prompt_that_is_too_long_spares_the_rest_of_its_file(run, tiny):
    out, err = run("generate", "--model", tiny, "--prompts-file=-", stdin=f"one\n{'x' * 300}\nsix\n", status=1)
    assert re.findall("^> (.*)", out, re.MULTILINE) == ["one", "six"]
    assert "error: prompt 2: the prompt has 318 tokens" in err


def test_an_endless_file_is_read_as_a_stream(run, tiny):
    class Endless(io.RawIOBase):
        reads = 0

        def readable(self):
            return True

        def readinto(self, buffer):
            self.reads += 1
            if self.reads == 50:
                raise KeyboardInterrupt
            buffer[:16] = b"a line of text.\n"
            return 16

    flags = ("--prompts-file=-", "--batch-size=2", "--max-new-tokens=2")
    out, _ = run("generate", "--model", tiny, *flags, stdin=io.BufferedReader(Endless()), status=130)
    assert out.count("> a line") >= 44


def test_refused_lines_do_not_pile_up_behind_a_running_one(run, tiny, tmp_path):
    (tmp_path / "prompts.txt").write_text("one\n" + ("x" * 1_000_000 + "\n") * 60)
    run("generate", "--model", tiny, "--max-new-tokens", 1)  # Its imports would count too.
    tracemalloc.start()
    try:
        _, err = run("generate", "--model", tiny, "--prompts-file", tmp_path / "prompts.txt", status=1)
        assert tracemalloc.get_traced_memory()[1] < 30_000_000
    finally:
        tracemalloc.stop()
    assert err.count("characters; the limit") == 60


def test_too_many_threads(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["generate", "--threads", "99999999999"])
    assert capsys.readouterr().err.endswith("--threads: must be at most 4096, got 99999999999\n")


@pytest.mark.parametrize("command", [[sys.executable, "-m", "fusedops"], [Path(sys.executable).with_name("fusedops")]])
def test_ctrl_c_during_the_imports(command, tmp_path):
    (tmp_path / "torch.py").write_text("import os, signal, time; os.kill(os.getpid(), signal.SIGINT); time.sleep(9)")
    result = subprocess.run(
        [*command, "generate"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits it ignored.
    )
    assert (result.returncode, result.stderr) == (130, b"")


def test_a_checkpoint_without_a_tokenizer(run, tmp_path):
    make_model().save_pretrained(tmp_path)
    assert "has no tokenizer.json" in run("generate", "--model", tmp_path, status=1).err


def test_info_and_build(run, isa):
    out, _ = run("info")
    assert f"cpu: {isa}, because FUSEDOPS_CPU_ISA names it" in out
    assert re.search(f"flash_decode_attention +native {isa} kernel", out)
    assert Path(run("build").out.splitlines()[0]).is_file()


def test_bench_checks_and_reports_every_op_and_format(run, tiny, monkeypatch, tmp_path):
    monkeypatch.setattr(timing, "_CPU_CACHES", tmp_path)
    monkeypatch.setattr(timing, "_LEAST_WORKING_SET", 1 << 16)
    table = cases.layer_cases(cases.Shape(2, 64, 128, 4, 2, 9, 16))
    monkeypatch.setitem(cases.TABLES, "small", {"tiny": table})
    monkeypatch.setattr(engines, "STEPS", 2)
    out, _ = run("bench", "--only", "small", "model", "--model", tiny, "--no-compile")
    assert re.search(r"read bandwidth [\d.]+ GB/s, (FMA|BF16|AMX) peak \d+ GFLOP/s", out)
    for name in [case.name for case in table] + ["transformers", "float32", "fp8", "int8", "int4"]:
        assert re.search(rf"^{name} .*\d% of (read|FMA|BF16|AMX) +[\d.]+x", out, re.MULTILINE)


@pytest.mark.slow
def test_bench_compiles_its_rival_and_refuses_a_wrong_result():
    case, machine = cases.norm_case(4, 64), timing.Machine()
    assert set(ops.time_case(case, machine, with_compile=True).seconds) == {"fused", "eager", "compiled"}
    with pytest.raises(RuntimeError, match="the results differ"):
        ops.time_case(case._replace(fused=torch.mul), machine, with_compile=False)
