"""`fusedops batch`."""

import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
from support.checkpoints import edit_tensors

from fusedops import LLM, SamplingParams
from fusedops.commands import lines

JOBS = [
    {"prompt": "hello\nworld"},
    {"id": "b", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 3, "logprobs": 1},
    {"id": ["é", 7], "prompt": [1, 2, 3], "temperature": 1.5, "seed": 4, "stop": None},
]
CLEAN = "".join(json.dumps(job, ensure_ascii=False) + "\n" for job in JOBS).encode()


@pytest.fixture
def batch(run, tiny, tmp_path):
    """Gives the bytes of the output, and standard error."""

    def batch(data, *options, output="out.jsonl", status=0):
        (tmp_path / "in.jsonl").write_bytes(data)
        files = (tmp_path / "in.jsonl", "--output", tmp_path / output)
        err = run("batch", *files, "--model", tiny, "--max-new-tokens", 6, *options, status=status).err
        return (tmp_path / output).read_bytes() if (tmp_path / output).exists() else None, err

    return batch


def parsed(data):
    return [json.loads(line) for line in data.splitlines()]


def test_each_line_gets_its_completion(batch, tiny):
    data, err = batch(CLEAN)
    llm = LLM(tiny)
    expected = [
        *llm.chat([{"role": "user", "content": "hello\nworld"}], SamplingParams(max_tokens=6)),
        *llm.chat(JOBS[1]["messages"], SamplingParams(max_tokens=3, logprobs=1)),
        *llm.generate([1, 2, 3], SamplingParams(1.5, seed=4, max_tokens=6)),
    ]
    results = parsed(data)
    assert [result["id"] for result in results] == [1, "b", ["é", 7]]
    assert list(results[0]) == [
        "id",
        "text",
        "token_ids",
        "finish_reason",
        "logprobs",
        "cached_tokens",
        "error",
        "prompt_tokens",
        "prompt_logprobs",
        "answer",
        "reasoning",
        "tool_calls",
        "digest",
    ]
    assert [(r["text"], r["token_ids"]) for r in results] == [(c.text, c.token_ids) for c in expected]
    assert results[1]["logprobs"][0] == pytest.approx({str(i): p for i, p in expected[1].logprobs[0].items()}, abs=1e-4)
    assert "3/3" in err


@pytest.mark.parametrize(
    "data",
    [
        b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n"),
        b"\n" + CLEAN.replace(b"\n", b" \n\t\n"),
        CLEAN[:-1],
        CLEAN.replace(b"\n", b"\r"),
    ],
)
def test_a_file_as_people_save_it(batch, data):
    sampled = ("--temperature", 1, "--seed", 1)
    assert batch(data, *sampled)[0] == batch(CLEAN, *sampled, output="clean.jsonl")[0]


def test_bad_lines_spare_the_others(batch, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_CHARACTERS", 5000)
    bad = {
        b"{'prompt': 1}": "not valid JSON",
        b'{"prompt": "a", "temperature": NaN}': "not valid JSON",
        b"[" * 4000: "not valid JSON",
        b'"hello"': "must be a JSON object",
        b'{"id": 5}': "either prompt or messages",
        b'{"prompt": "a", "messages": []}': "either prompt or messages",
        b'{"prompt": "a", "temprature": 1}': "unknown field 'temprature'",
        b'{"prompt": "a", "top_p": 7}': "top_p must be",
        b'{"prompt": "a", "top_k": [1]}': "top_k must be",
        b'{"prompt": 7}': "a string or a list of integer token ids",
        b'{"messages": "hi"}': "messages must be a list",
        b'{"messages": [1]}': "a conversation must be a list of messages",
        b'{"prompt": "caf\xe9"}': "save it as UTF-8",
        b'{"id": "\\ud800", "prompt": "\\ud800"}': "not valid UTF-8",
        b'{"prompt": "%s"}' % (b"x" * 300): "the prompt has 318 tokens",
        b"x" * 12_000: "more than 5000 characters",
    }
    data, err = batch(b"\n\n".join([*bad, CLEAN]), status=1)
    *failed, first, _, _ = parsed(data)
    for index, (result, cause) in enumerate(zip(failed, bad.values(), strict=True)):
        assert (result["finish_reason"], result["error"].partition(":")[0]) == ("error", f"line {2 * index + 1}")
        assert cause in result["error"]
    assert (first["finish_reason"], failed[4]["id"]) == ("length", 5)
    assert "16 of 19 lines failed" in err


def test_equal_prompts_get_different_samples(batch):
    data, _ = batch(b'{"prompt": "a"}\n' * 3, "--temperature", 3, "--seed", 0)
    assert len({result["text"] for result in parsed(data)}) == 3


def test_resume_from_any_byte(batch, tmp_path):
    jobs, options = CLEAN + b"bad\n" + CLEAN, ("--temperature", 1, "--seed", 1, "--resume")
    whole, _ = batch(jobs, *options, status=1)
    first_line = whole.index(b"\n")
    for kept in (0, 3, first_line, first_line + 1, whole.index("é".encode()) + 1, len(whole) - 5, len(whole)):
        (tmp_path / "out.jsonl").write_bytes(whole[:kept])
        assert batch(jobs, *options, status=1)[0] == whole


@pytest.mark.parametrize(
    ("held", "options", "message"),
    [
        (b"precious", (), "exists; pass --resume"),
        (b"precious", ("--resume",), "its result 1 is not a line that `fusedops batch` wrote"),
        (b'{"id": 1, "prompt": "precious"}', ("--resume",), "its result 1 is not a line"),
        (b'{"id": 1, "prompt": "x",}', ("--resume",), "its result 1 is not a line"),
        (b'{"id": 1, "text": "precious"}', ("--resume",), "its result 1 is not a line"),
        (CLEAN, ("--resume",), "its result 1 is not a line"),
        (b'{"id": 2, "finish_reason": "stop"}\n{"id', ("--resume",), "has the id 2, and the input has 1"),
    ],
)
def test_nothing_is_overwritten(batch, tmp_path, held, options, message):
    (tmp_path / "out.jsonl").write_bytes(held)
    data, err = batch(CLEAN, *options, status=1)
    assert data == held
    assert message in err


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_the_input_cannot_be_the_output(batch, tmp_path, link):
    (tmp_path / "in.jsonl").touch()
    link(tmp_path / "in.jsonl", tmp_path / "out.jsonl")
    data, err = batch(b'{"id": "a", "prompt": "x",}', "--resume", status=1)
    assert data == b'{"id": "a", "prompt": "x",}'
    assert "is the input" in err


def test_resume_refuses_another_job(batch, tiny, tmp_path):
    jobs, model = b'{"prompt": "a"}\n{"prompt": "b"}\n{"prompt": "c"}\n', shutil.copytree(tiny, tmp_path / "moved")
    whole, _ = batch(jobs)
    (tmp_path / "out.jsonl").write_bytes(held := whole[: whole.index(b"\n") + 9])

    def refusal(data, *options):
        output, err = batch(data, "--resume", *options, status=1)
        assert output == held
        return err

    assert "answers another line than line 1" in refusal(jobs.partition(b"\n")[2])
    for flags in (("--quant", "int8"), ("--temperature", 1), ("--raw",), ("--stop", "a"), ("--system", "be brief")):
        assert "came from another model or other flags" in refusal(jobs, *flags)
    edit_tensors(trained := shutil.copytree(tiny, tmp_path / "trained"), {"model.norm.weight": torch.ones(96)})
    assert "came from another model" in refusal(jobs, "--model", trained)
    assert batch(jobs, "--resume", "--model", model, "--batch-size", 1)[0] == whole


def test_integers_as_pandas_writes_them(batch):
    data, _ = batch(b'{"prompt": "a", "max_tokens": 2.0, "seed": 1.0, "top_k": null}')
    assert len(parsed(data)[0]["token_ids"]) == 2


def test_a_pipe_that_stays_open_gets_its_answers(run, tiny, tmp_path):
    (reader, writer), output, answered = os.pipe(), tmp_path / "out.jsonl", []

    def ask():
        """Each line, and half of the next, waits for its answer."""
        with open(writer, "wb", 0) as pipe:
            pipe.write(b'{"prompt"')
            for count in (1, 2, 3):
                pipe.write(b': "a"}\n' + b'{"prompt"' * (count < 3))
                deadline = time.monotonic() + 100
                while time.monotonic() < deadline and not (
                    output.exists() and output.read_bytes().count(b"\n") == count
                ):
                    time.sleep(0.01)
                answered.append(time.monotonic() < deadline)

    (thread := threading.Thread(target=ask)).start()
    with open(reader, "rb") as pipe:
        run("batch", "-", "--output", output, "--model", tiny, "--max-new-tokens", 4, stdin=pipe)
    thread.join()
    assert answered == [True] * 3


def test_two_jobs_cannot_share_an_output(batch, tmp_path):
    with (tmp_path / "out.jsonl").open("wb") as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        assert "another job is writing" in batch(CLEAN, "--resume", status=1)[1]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (b"\n", (), "holds no lines"),
        (CLEAN, ("--top-p", 2), "top_p must be"),
        (CLEAN.decode().encode("utf-16"), (), "save it as UTF-8"),
    ],
)
def test_a_job_that_cannot_start_leaves_no_file(batch, data, options, message):
    output, err = batch(data, *options, status=1)
    assert output is None
    assert message in err


@pytest.mark.slow
def test_a_long_job_that_is_killed_twice(tiny, tmp_path):
    def start(count, output, *options):
        jobs = tmp_path / f"{count}.jsonl"
        jobs.write_text(
            "".join(json.dumps({"prompt": f"{i:b}".replace("0", "a").replace("1", "b")}) + "\n" for i in range(count))
        )
        flags = ("--model", tiny, "--temperature=1", "--seed=5", "--max-new-tokens=6", "--threads=1", *options)
        command = [sys.executable, "-m", "fusedops", "batch", jobs, "--output", tmp_path / output, *flags]
        return subprocess.Popen(command, stderr=subprocess.DEVNULL)

    def peak_bytes(job):
        _, status, usage = os.wait4(job.pid, 0)
        job.returncode = status
        assert status == 0
        return usage.ru_maxrss << 10

    assert peak_bytes(start(10_000, "whole")) < peak_bytes(start(1000, "short")) + (8 << 20)
    whole, broken = (tmp_path / "whole").read_bytes(), tmp_path / "broken"
    for share in (0.3, 0.7):
        job = start(10_000, "broken", "--resume")
        while not broken.exists() or broken.stat().st_size < share * len(whole):
            assert job.poll() is None
            time.sleep(0.01)
        job.kill()
        assert job.wait() == -signal.SIGKILL
    peak_bytes(start(10_000, "broken", "--resume"))
    assert whole.count(b"\n") == 10_000
    assert broken.read_bytes() == whole
