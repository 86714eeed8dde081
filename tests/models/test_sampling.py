"""From a request's settings and seed to its token: the penalties, the uniform numbers and the log-probabilities."""

from array import array

import numpy as np
import pytest
import torch
from support.distributions import assert_follows, filtered

from fusedops.models.layers.batch import Step
from fusedops.models.layers.span import Span
from fusedops.models.runtime import sampling
from fusedops.models.runtime.sampling import Sampler
from fusedops.models.runtime.sampling_settings import Settings
from fusedops.models.runtime.transfers import Upload


def sample(logits, samplers, position):
    """Chooses the tokens that follow the one at `position` of each sampler's sequence."""
    step = Step([Span(None, position, [sampler.tokens[position]], array("i")) for sampler in samplers])
    plan, arrays = sampling.sampler_arrays(step, samplers, len(samplers), 32, logits.shape[1])
    last = (torch.tensor(values, dtype=torch.int32, device=logits.device) for values in (step.tokens, step.positions))
    return sampling.sample(logits.contiguous(), Upload(arrays, logits.device).tensors, plan, *last, lambda ids: ids)


@pytest.mark.parametrize(
    "settings",
    [
        Settings(1.0),
        Settings(0.5, min_p=0.01),
        Settings(1.0, top_k=7),
        Settings(2.0, top_k=100, top_p=0.7),
        Settings(1.0, top_p=0.9, min_p=0.05),
        Settings(1.0, top_k=9, repetition_penalty=1.5, presence_penalty=0.7),
        Settings(1.0, presence_penalty=-0.5, frequency_penalty=0.6),
    ],
    ids=str,
)
def test_chi_squared(isa, settings):
    logits = torch.randn(1301) * 2
    prompt, answer = logits.topk(5).indices.tolist(), logits.topk(7).indices[3:].tolist() * 2
    samplers = [Sampler(settings, seed, len(prompt), prompt + answer) for seed in range(4000)]
    tokens = sample(logits.expand(4000, -1), samplers, len(prompt + answer) - 1).tokens
    assert_follows(tokens.bincount(minlength=1301), filtered(logits, prompt, answer, **settings._asdict()))


def test_the_numbers_of_one_seed_are_uniform_and_independent():
    numbers = torch.from_numpy(sampling.uniforms(np.zeros(20_000, np.uint64), np.arange(20_000)))
    pairs = (numbers.view(-1, 2) * 10).long() @ torch.tensor([10, 1])
    assert_follows(pairs.bincount(minlength=100), torch.full((100,), 0.01))


@pytest.mark.parametrize("temperature", [1e-60, 1e60])
def test_a_temperature_outside_the_range_of_fp32(temperature):
    assert sample(torch.tensor([[-torch.inf, 2]]), [Sampler(Settings(temperature), 0, 1, [0])], 0).tokens == 1


def test_the_presence_penalty_spares_the_prompt(cpu_or_gpu):
    logits, settings = torch.tensor([[1.0, 0.9, 0]] * 2, device=cpu_or_gpu), Settings(presence_penalty=5.0)
    samplers = [Sampler(settings, 0, prompt_length, [2, 0]) for prompt_length in (2, 1)]
    assert sample(logits, samplers, 1).tokens.tolist() == [0, 1]


def test_log_probabilities_are_the_models_own(cpu_or_gpu):
    logits, settings = torch.randn(2, 50), Settings(0.3, 5, repetition_penalty=9.0)
    chooses = Sampler(settings, 0, 1, [int(logits[0].argmax())], logprobs=True)
    scores = Sampler(Settings(), 0, 2, [3, 7], scores=True)
    tokens, ids, logprobs = (tensor.cpu() for tensor in sample(logits.to(cpu_or_gpu), [chooses, scores], 0)[:3])
    assert ids[:, 0].tolist() == [int(tokens[0]), 7]
    assert torch.equal(ids[:, 1:], logits.topk(20).indices)
    torch.testing.assert_close(logprobs, logits.log_softmax(1).gather(1, ids))
