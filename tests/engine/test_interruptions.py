"""Ctrl-C and a fork, wherever they come."""

import random
import subprocess
import sys

import pytest

from fusedops import LLM, SamplingParams

PROMPTS = ["abc", "hello there", "abcabcabcabc", "</think>", ""]
PARAMS = [
    SamplingParams(max_tokens=4, logprobs=1, prompt_logprobs=0),
    SamplingParams(max_tokens=5, temperature=1.5, seed=1, stop=["zzz", "e"]),
    SamplingParams(max_tokens=6, presence_penalty=-5),
    SamplingParams(regex="[ab]c[de]"),
    SamplingParams(),
]


def run(llm, interrupts=()):
    """Raises KeyboardInterrupt before so many lines of the engine have run. Returns the answers, and all the lines."""
    ids, latest, lines = [llm.add(*pair) for pair in zip(PROMPTS, PARAMS, strict=True)], {}, 0

    def trace(frame, event, _):
        nonlocal lines
        if event == "line":
            lines += 1
            if lines in interrupts:
                raise KeyboardInterrupt
        return trace if "/fusedops/engine/" in frame.f_code.co_filename else None

    for _ in range(12):
        sys.settrace(trace)
        try:
            advanced = llm.step()
        except KeyboardInterrupt:
            advanced = {}
        finally:
            sys.settrace(None)
        assert all(latest[id].finish_reason is None for id in advanced if id in latest)
        latest |= advanced
    answers = [latest[id] for id in ids]
    scored = [[entry and list(entry) for entry in (c.prompt_logprobs or []) + (c.logprobs or [])] for c in answers]
    return [scored, *((c.text, c.token_ids, c.finish_reason) for c in answers)], lines


@pytest.mark.parametrize("stride", [47, pytest.param(3, marks=pytest.mark.slow)])
def test_ctrl_c_at_any_line_of_a_step_loses_nothing(babbler, stride):
    llm, rng = LLM(babbler, speculate="lookup"), random.Random(0)
    run(llm)
    expected, lines = run(llm)
    for line in range(1, lines, stride):
        # The second interrupt falls in the recovery from the first.
        assert run(llm, (line, line + rng.randrange(1, 200)))[0] == expected, line
    assert not llm._added


FORK = """
import os, signal, sys, threading, fusedops
llm, params = fusedops.LLM(sys.argv[1]), fusedops.SamplingParams(max_tokens=40)
answer = lambda: llm.generate("hello", params)[0].text
expected = answer()
def keep_generating():
    while answer() == expected:
        pass
(thread := threading.Thread(target=keep_generating, daemon=True)).start()
for _ in range(8):
    child = os.fork()
    signal.alarm(100)
    if not child:
        os._exit(answer() != expected)
    assert os.waitpid(child, 0)[1] == 0
os._exit(not thread.is_alive())
"""


@pytest.mark.slow
def test_a_fork_while_another_thread_generates(tiny):
    subprocess.run([sys.executable, "-c", FORK, tiny], check=True)
