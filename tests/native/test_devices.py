"""What only real accelerators can show. Through the `backend` fixture they also run the table of cases."""

import pytest
import torch
from support import backends, cases, inputs
from support.backends import DEVICES
from support.checkpoints import make_model, our_logits, random_prompt, relative_error
from support.oracles import bounds, verify
from support.oracles.bounds import same_bits
from torch.utils._pytree import tree_leaves

import fusedops
from fusedops import cli, models

on_a_gpu = pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU")
each_device = pytest.mark.parametrize("name", DEVICES)


def moved(arguments, device="cuda"):
    return {name: value.to(device) if hasattr(value, "to") else value for name, value in arguments.items()}


def results_of(op, arguments):
    return [t for t in tree_leaves(getattr(fusedops, op)(**arguments)) if t is not None]


def fresh(case):
    torch.manual_seed(0)
    return moved(case.make())


@cases.parametrize(cases.traced_cases(5))
def test_the_trip_that_takes_a_case_to_a_device(case):
    with backends.on_device("cpu"):
        verify(case.op, case.make())


@on_a_gpu
@cases.parametrize(cases.traced_cases(5))
def test_graph_replay(case):
    """A capture fails on any wait for the device, and misses a kernel that is on another stream."""
    expected, arguments, graph = results_of(case.op, fresh(case)), fresh(case), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = results_of(case.op, arguments)
    graph.replay()
    assert all(same_bits(a, b) for a, b in zip(results, expected, strict=True))


@on_a_gpu
def test_a_replay_sees_lengths_that_changed_in_place(monkeypatch):
    monkeypatch.setattr(bounds, "on_accelerator", True)
    arguments = inputs.decode([900, 900], 8, 2, 128)
    there, graph = moved(arguments), torch.cuda.CUDAGraph()
    fusedops.flash_decode_attention(**there)
    with torch.cuda.graph(graph):
        result = fusedops.flash_decode_attention(**there)
    for lengths in ([0, 700], [900, 3]):
        there["seq_lens"].copy_(torch.tensor(lengths))
        graph.replay()
        verify("flash_decode_attention", arguments | {"seq_lens": torch.tensor(lengths)}, lambda **_: result.cpu())


@on_a_gpu
def test_a_side_stream():
    x, stream = torch.zeros(4, 64, device="cuda"), torch.cuda.Stream()
    fusedops.rms_norm(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)  # A kernel on any other stream would run before the fill.
        result = fusedops.rms_norm(x.fill_(2), eps=0.0)
    stream.synchronize()
    assert (result == 1).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_second_gpu():
    arguments = inputs.gemm((3,), 40, 8192)
    first = fusedops.preshuffle_gemm(**moved(arguments, "cuda:0"))
    second = fusedops.preshuffle_gemm(**moved(arguments, "cuda:1"))
    assert (second.device.index, torch.cuda.current_device()) == (1, 0)
    assert torch.equal(first.cpu(), second.cpu())


@each_device
def test_a_tensor_left_on_the_cpu(name):
    x = torch.ones(2, 8, device=name)
    fusedops.rms_norm(x)
    with pytest.raises(ValueError, match=f"rms_norm: weight must be on {name}:0 like x, got cpu"):
        fusedops.rms_norm(x, torch.ones(8))


@each_device
def test_the_model_and_the_commands(name, tmp_path, tiny, capsys):
    make_model(head_dim=32).save_pretrained(tmp_path)
    ids = random_prompt(40)
    expected = our_logits(models.load(tmp_path), ids, 20)
    assert relative_error(our_logits(models.load(tmp_path, device=name), ids, 20).cpu(), expected) < 1e-4
    assert cli.main(["generate", "--model", tiny, "--device", name, "--max-new-tokens", "8"]) == 0
    assert "decode: 7 tokens" in capsys.readouterr().err


@on_a_gpu
def test_the_benchmark(tiny, capsys):
    assert cli.main(["bench", "--device", "cuda", "--only", "small", "model", "--model", tiny, "--no-compile"]) == 0
    assert "flash_decode_attention" in capsys.readouterr().out
