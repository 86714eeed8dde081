"""Whole answers follow the model's exact distribution, with speculation too."""

import collections
import itertools
import random

import pytest
import torch
from support.checkpoints import make_model
from support.distributions import assert_follows, filtered

from fusedops import LLM, SamplingParams

VOCAB, LENGTH = 4, 4
PROMPT = random.Random(1).choices(range(VOCAB), k=100)  # It has most runs of three tokens, for lookup to find.
SETTINGS = {"temperature": 1.5, "top_k": 3, "repetition_penalty": 1.2, "presence_penalty": 0.3}


@pytest.mark.slow
@pytest.mark.parametrize("speculate", [None, "lookup", "draft"])
def test_chi_squared(tmp_path, speculate):
    sizes = {"vocab_size": VOCAB, "num_hidden_layers": 1, "head_dim": 16}
    model, answers = make_model(**sizes), list(itertools.product(range(VOCAB), repeat=LENGTH))
    model.save_pretrained(tmp_path)
    make_model(**sizes, initializer_range=0.2).save_pretrained(tmp_path / "draft")
    with torch.no_grad():
        logits = model(torch.tensor([[*PROMPT, *answer] for answer in answers])).logits[:, len(PROMPT) - 1 :]
    expected = [
        torch.stack([filtered(rows[i], PROMPT, answer[:i], **SETTINGS)[answer[i]] for i in range(LENGTH)]).prod()
        for rows, answer in zip(logits, answers, strict=True)
    ]
    llm, steps = LLM(tmp_path, max_batch=2, speculate=tmp_path / "draft" if speculate == "draft" else speculate), []
    llm._engine.loop.on_step = steps.append
    completions = llm.generate([PROMPT] * 1000, SamplingParams(**SETTINGS, max_tokens=LENGTH))
    counts = collections.Counter(tuple(completion.token_ids) for completion in completions)
    assert_follows(torch.tensor([counts[answer] for answer in answers]), torch.stack(expected))
    assert any(step.decoded_tokens > len(step.lengths) for step in steps) == (speculate is not None)
