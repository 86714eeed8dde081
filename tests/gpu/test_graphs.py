"""When the runner captures, replays and waits; and that the pretend device catches what a GPU would."""

import collections

import pytest
import torch
from support.checkpoints import GEMMA, HYBRID, MOE, make_model, random_prompt

from fusedops import LLM, SamplingParams, models
from fusedops.native.recording import Graph

from .pretend import activity

pytestmark = pytest.mark.vendor("cuda")
PROMPTS = [random_prompt(length, seed=length) for length in (3, 20, 9)]


@pytest.fixture
def folder(tmp_path):
    make_model(**HYBRID | {"num_hidden_layers": 2}).save_pretrained(tmp_path)
    return tmp_path


def rows_of_graphs():
    return [
        len(args[0]) for graph in activity.graphs for op, args, *_ in graph().calls if op._opname == "sample_tokens"
    ]


def test_the_largest_bucket_is_captured_first_and_each_only_once(gpu, folder):
    llm = LLM(folder, device=gpu, max_batch=6)
    for prompts in (PROMPTS, [prompt[::-1] for prompt in PROMPTS]):
        llm.generate(prompts, [SamplingParams(0.7, max_tokens=count) for count in (3, 5, 7)])
        assert rows_of_graphs() == [8, 16, 4, 2, 1]  # The second is the prefill.


def test_a_cache_keeps_its_graphs_from_call_to_call(gpu, folder):
    model = models.load(folder, device=gpu)
    cache = model.new_cache(3, 30)
    for prompts in (PROMPTS, PROMPTS[::-1]):
        cache.truncate(0)
        model.generate(prompts, 4, cache=cache)
    assert (rows_of_graphs(), activity.replays) == ([4], 2 + 3)


def first_tokens(llm, prompts):
    return [completion.token_ids for completion in llm.generate(prompts, SamplingParams(0.7, seed=1, max_tokens=1))]


def test_a_short_prompts_step_is_one_replay(gpu, folder):
    llm, prompts = LLM(folder, device=gpu, max_batch=4), [random_prompt(11, 1), random_prompt(18, 2)]
    first_tokens(llm, [random_prompt(17)])
    replays, graphs = activity.replays, len(activity.graphs)
    activity.ops.clear()
    assert first_tokens(llm, prompts) == first_tokens(LLM(folder), prompts)
    assert (activity.replays, len(activity.graphs)) == (replays + 1, graphs)
    replayed = [op._opname for op, *_ in activity.graphs[-1]().calls if "empty" not in op.name()]
    assert set(collections.Counter(activity.ops) - collections.Counter(replayed)) <= {"copy_"}


def test_a_padded_prefill_graph_holds_the_chunked_delta_rule(gpu, tmp_path):
    sizes = {"num_hidden_layers": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 1, "initializer_range": 0.1}
    make_model(**HYBRID | sizes).save_pretrained(tmp_path)
    ours, cpus = (LLM(tmp_path, device=device, dtype="float16", max_batch=2) for device in (gpu, "cpu"))
    params = SamplingParams(max_tokens=2, logprobs=0)
    for lengths in ((70,), (9, 66)):  # The second step replays the graph of the first.
        prompts = [random_prompt(length, length) for length in lengths]
        for completion, expected in zip(ours.generate(prompts, params), cpus.generate(prompts, params), strict=True):
            assert completion.logprobs == [pytest.approx(entry, abs=0.03) for entry in expected.logprobs]
    assert sum(any(op.namespace == "triton" for op, *_ in graph().calls) for graph in activity.graphs) == 1


@pytest.mark.parametrize(
    "fields",
    [HYBRID, GEMMA, MOE | {"num_experts": 4, "num_experts_per_tok": 2}],
    ids=lambda fields: fields["model_type"],
)
def test_a_long_prompts_step_is_a_replay_before_and_after_each_attention(gpu, tmp_path, fields):
    """Both prompts join a row that is decoding. The second is shorter, so its padding holds what the first left."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    make_model(**fields | sizes | {"num_hidden_layers": 2}).save_pretrained(tmp_path)

    def answers(device):
        llm, latest, replays = LLM(tmp_path, device=device, max_batch=2, cache_tokens=1024), {}, []
        for length, new_tokens in ((3, 12), (300, 2), (270, 2)):
            llm.add(random_prompt(length, length), SamplingParams(max_tokens=new_tokens, repetition_penalty=1.2))
            before = activity.replays
            latest |= llm.step()
            replays.append(activity.replays - before)
            for _ in range(3):
                latest |= llm.step()
        while any(completion.finish_reason is None for completion in latest.values()):
            latest |= llm.step()
        return latest, replays

    latest, replays = answers(gpu)
    assert replays[1:] == [3, 3]
    assert latest == answers("cpu")[0]


def test_no_step_waits_for_the_device_and_sampling_is_one_kernel(gpu, folder):
    llm, waits = LLM(folder, device=gpu, max_batch=2), activity.waits
    activity.ops.clear()
    llm.generate(PROMPTS, SamplingParams(0.7, top_k=50, top_p=0.9, min_p=0.01, max_tokens=4))
    assert activity.waits == waits
    assert "sample_tokens" in activity.ops
    assert not {"sort", "topk", "cumsum", "_softmax"} & set(activity.ops)


def test_a_capture_runs_nothing(gpu):
    x = torch.zeros(2, device=gpu)
    graph = Graph(lambda: x.add_(1) * 2, x.device)
    assert x.tolist() == [0, 0]
    assert [graph.replay().tolist() for _ in range(2)] == [[2, 2], [4, 4]]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.sum().item(), "cannot wait"),
        (lambda x: x[x > 0], "cannot wait"),
        (lambda x: x.copy_(torch.ones(2)), "memory on the host"),
        (lambda x: x + torch.ones(2), "same device"),
        (lambda x: x.__dict__.pop("other") + x, "has been freed"),
    ],
)
def test_a_fault_in_a_graph_is_caught(gpu, function, message):
    x = torch.ones(2, device=gpu)
    x.other = x + 1
    with pytest.raises((AssertionError, RuntimeError), match=message):
        Graph(lambda: function(x), x.device).replay()


def test_a_download_is_garbage_until_its_event(gpu):
    copy = torch.ones(2, device=gpu).to("cpu", non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    assert copy.isnan().all()
    event.synchronize()
    assert copy.tolist() == [1, 1]
