"""The model's API: batches, the cache, generation and sampling."""

import copy
import gc
import pickle
import threading
import weakref

import numpy as np
import pytest
import torch
from support.checkpoints import edit_json, make_model, random_prompt

from fusedops import models


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3")
    make_model(head_dim=32).save_pretrained(folder)
    return folder


@pytest.fixture
def model(folder):
    return models.load(folder)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("lengths", [(3, 9), (1, 1, 1), (250, 1, 140, 30), tuple(range(1, 20))])
def test_each_prompt_of_a_batch_is_as_it_is_alone(model, lengths):
    prompts = [random_prompt(length, seed) for seed, length in enumerate(lengths)]
    logits, cache = model.prefill(prompts, 260)
    assert (logits.dtype, cache.lengths.tolist()) == (torch.float32, list(lengths))
    assert_close(logits, torch.cat([model.prefill([prompt], 260)[0] for prompt in prompts]))
    assert model.generate(prompts, 6) == [model.generate([prompt], 6)[0] for prompt in prompts]


def test_extend_truncate_and_all_logits(model):
    prompts = [random_prompt(230), random_prompt(12, 2)]
    cache = model.new_cache(2, 230)
    whole = model.extend(prompts, cache, all_logits=True)
    assert [tuple(logits.shape) for logits in whole] == [(230, 300), (12, 300)]
    cache.truncate([200, 0])
    assert_close(model.extend([prompts[0][200:205], prompts[1][:7]], cache), torch.stack([whole[0][204], whole[1][6]]))
    for _ in range(2):
        logits = model.decode(torch.tensor([prompts[0][205], prompts[1][7]]), cache)
        assert_close(logits, torch.stack([whole[0][205], whole[1][7]]))
        cache.truncate(cache.lengths - 1)


def test_replayed_steps_equal_unrecorded_ones(model):
    """A copy of a cache has no recordings, so its first step runs op by op."""
    _, cache = model.prefill([[5, 6, 7], [8]], 20)
    for token in range(10):
        unrecorded = model.decode([token, token + 1], copy.deepcopy(cache))
        assert torch.equal(model.decode([token, token + 1], cache), unrecorded)
    assert len(model._runners[cache]._replayers[0].recordings) == 1


def test_a_copied_cache_is_independent_and_a_dropped_one_is_freed(model):
    _, cache = model.prefill([[5, 6, 7]], 20)
    model.decode([1], cache)
    branch = copy.deepcopy(cache)
    expected = model.decode([2], cache)
    model.decode([3], branch)
    branch.truncate(4)
    assert torch.equal(model.decode([2], branch), expected)
    keys = weakref.ref(cache._layers[0][0].untyped_storage())
    del cache
    gc.collect()
    assert keys() is None


def test_logits_can_be_edited_in_place(model):
    logits, _ = model.prefill([[1]], 4)
    logits[:, 0] = -torch.inf
    assert logits[0, 0] == -torch.inf


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_each_row_stops_at_its_own_eos(folder, model, tmp_path, file):
    prompts = [random_prompt(5, seed) for seed in range(3)]
    free = model.generate(prompts, 12)
    eos = [free[0][2], free[2][6]]
    make_model(head_dim=32).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", eos_token_id=free[1][0])
    edit_json(tmp_path / file, eos_token_id=eos)
    seen = []
    stopped = models.load(tmp_path).generate(prompts, 12, on_token=lambda *pair: seen.append(pair))
    assert stopped == [ids[: next((i + 1 for i, token in enumerate(ids) if token in eos), 12)] for ids in free]
    assert len({len(ids) for ids in stopped}) == 3
    assert stopped == [[token for row, token in seen if row == index] for index in range(3)]


def test_generate_continues_from_a_cache(model):
    prompt = random_prompt(9)
    _, cache = model.prefill([prompt[:5]], 14)
    assert model.generate([prompt[5:]], 6, cache=cache) == model.generate([prompt], 6)
    assert cache.lengths.tolist() == [14]
    assert model.generate([prompt], 0) == [[]]
    assert model.generate(np.array([prompt]), np.int64(6)) == model.generate(torch.tensor([prompt]), 6)


def test_an_interrupted_generate_leaves_the_cache_as_it_was(model):
    def interrupt(row, token):
        raise KeyboardInterrupt

    _, cache = model.prefill([[1, 2]], 20)
    with pytest.raises(KeyboardInterrupt):
        model.generate([[3, 4]], 5, cache=cache, on_token=interrupt)
    assert cache.lengths.tolist() == [2]


def test_sampling_is_seeded(model):
    prompts = [random_prompt(5)]
    runs = [model.generate(prompts, 20, temperature=1.5, seed=seed) for seed in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]
    assert model.generate(prompts, 20, temperature=1.5, seed=2**32 + 1) != runs[0]
    assert model.generate(prompts, 20, top_p=0.9, seed=1) == model.generate(
        prompts, 20, temperature=1, top_p=0.9, seed=1
    )
    for narrowing in ({"top_k": 1}, {"top_p": 1e-6}, {"temperature": 1e-60}):
        assert model.generate(prompts, 20, **{"temperature": 2.0} | narrowing) == model.generate(prompts, 20)


@pytest.mark.parametrize("settings", [{}, {"temperature": 1}, {"temperature": 1, "top_k": 2, "top_p": 0.5}])
def test_nan_logits_are_an_error(model, settings):
    model._decoder.final_norm.weight[0] = torch.nan
    with pytest.raises(ValueError, match="the logits hold NaN"):
        model.generate([[1]], 2, **settings)


def test_an_answer_ends_at_the_context_and_other_calls_raise(model):
    free = model.generate([[1], [2, 3]], 50)
    model.context_length = 30
    assert model.generate([[1], [2, 3]], np.int64(2**63 - 1)) == [free[0][:29], free[1][:28]]
    _, cache = model.prefill([[1] * 30], 40)
    for call in (lambda: model.decode([1], cache), lambda: model.prefill([[1] * 31], 40)):
        with pytest.raises(ValueError, match="row 0 would hold 31 tokens, and the model's context is 30"):
            call()
    with pytest.raises(ValueError, match="row 1 has 30 tokens with its prompt; the model takes 1 to 29"):
        model.generate([[1], [1] * 30], 1)
    assert cache.lengths.tolist() == [30]


def test_a_model_and_a_cache_in_fp8_survive_pickle(folder):
    model = models.load(folder, quant="fp8", cache_dtype="fp8")
    _, cache = model.prefill([[5, 6, 7]], 20)
    twin, twins_cache = pickle.loads(pickle.dumps((model, cache)))
    assert torch.equal(twin.decode([2], twins_cache), model.decode([2], cache))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_model_that_has_decoded_runs_on_its_own(folder, duplicate):
    model = models.load(folder)
    _, cache = model.prefill([[5, 6, 7]], 20)
    model.decode([1], cache)
    twin = duplicate(model)
    model.decode([9], cache)
    cache.truncate(4)
    expected = model.decode([2], cache)
    for _ in range(2):
        cache.truncate(4)
        assert torch.equal(twin.decode([2], cache), expected)
        model = None
        gc.collect()


@pytest.mark.parametrize("sent", ["cache", "model"])
def test_what_was_put_on_a_queue_decodes_as_before(model, sent):
    _, cache = model.prefill([[5, 6, 7]], 20)
    expected = model.decode([6], cache)
    queue = torch.multiprocessing.SimpleQueue()
    reader = threading.Thread(target=queue.get, daemon=True)  # Without one, a large message would fill the pipe.
    reader.start()
    queue.put(cache if sent == "cache" else model)
    reader.join()
    litter = [torch.full((size,), torch.nan) for size in (32, 96, 1280) for _ in range(50)]  # Takes any freed memory.
    cache.truncate(3)
    assert torch.equal(model.decode([6], cache), expected)
    del litter


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, c: m.extend([[1], [2, 300]], c), "token id 300 in row 1 is out of range 0 to 299"),
        (lambda m, c: m.decode(torch.tensor([-1, 2]), c), "token id -1 in row 0 is out of range"),
        (lambda m, c: m.decode(torch.tensor([1.0, 2.0]), c), "integer token ids"),
        (lambda m, c: m.decode(torch.tensor([[1], [2]]), c), r"tokens must have shape \[B\], got \[2, 1\]"),
        (lambda m, c: m.decode(torch.tensor([1, 2]), c), "the cache is full: row 1 holds 4 of 4 tokens"),
        (lambda m, c: m.generate([[1], [2]], 3, cache=c), "the cache is full"),
        (lambda m, c: m.prefill([[1, 2, 3]], 2), "the cache is full"),
        (lambda m, c: m.extend([[1]], c), "the cache has 2 rows, but got input for 1"),
        (lambda m, c: m.extend([[1], []], c), "prompt 1 is empty"),
        (lambda m, c: m.generate([1, 2], 3), "prompts must be lists of integer token ids"),
        (lambda m, c: m.generate(["text"], 3), "prompts must be lists of integer token ids"),
        (lambda m, c: m.generate([], 3), "at least one prompt"),
        (lambda m, c: m.generate([[1]], -1), "max_new_tokens must be"),
        (lambda m, c: m.new_cache(1, 10**15), "does not fit in memory"),
        (lambda m, c: m.new_cache(1, 10**30), "does not fit in memory"),
        (lambda m, c: m.generate([[1]], 3, temperature=-1), "temperature must be"),
        (lambda m, c: m.generate([[1]], 3, top_k=0), "top_k must be"),
        (lambda m, c: m.generate([[1]], 3, top_p=0), "top_p must be"),
        (lambda m, c: m.new_cache(0, 4), "batch must be"),
        (lambda m, c: c.truncate([3, 1]), "row 0 holds 2 tokens, so its length cannot be 3"),
        (lambda m, c: c.truncate([1]), "the cache's 2 rows"),
    ],
)
def test_bad_input(model, call, message):
    _, cache = model.prefill([[1, 2], [1, 2, 3, 4]], 4)
    with pytest.raises(ValueError, match=message) as raised:
        call(model, cache)
    assert "\n" not in str(raised.value)
    assert cache.lengths.tolist() == [2, 4]


def test_another_models_cache(folder, model):
    with pytest.raises(ValueError, match="another shape, dtype or device"):
        model.extend([[1]], models.load(folder, dtype=torch.bfloat16).new_cache(1, 4))
