"""The exact distribution of a sampled token, from transformers' own processors, and a test of counts against one."""

import torch
import transformers


def filtered(
    logits, prompt=(), answer=(), temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, repetition_penalty=1.0,
    presence_penalty=0.0, frequency_penalty=0.0,
):  # fmt: skip
    ids, logits = torch.tensor([[*prompt, *answer]], dtype=torch.int64), logits[None].double()
    logits = transformers.RepetitionPenaltyLogitsProcessor(float(repetition_penalty))(ids, logits)
    logits[0, sorted(set(answer))] -= presence_penalty
    for token in answer:
        logits[0, token] -= frequency_penalty
    logits = transformers.TopKLogitsWarper(top_k or logits.shape[1])(ids, logits / temperature)
    logits = transformers.TopPLogitsWarper(top_p)(ids, logits)
    return transformers.MinPLogitsWarper(min_p)(ids, logits).softmax(1)[0]


def assert_follows(counts, probabilities):
    """Pearson's chi-squared test at the 0.1% level, with the rare outcomes pooled."""
    assert not counts[probabilities == 0].any()
    expected = probabilities * counts.sum()
    common = expected >= 5
    observed, expected = (torch.cat([x[common], x[~common].sum(0, keepdim=True)]).double() for x in (counts, expected))
    statistic, freedom = ((observed - expected).square() / expected.clamp_min(1e-9)).sum(), (expected > 0).sum() - 1
    assert freedom >= 2
    assert torch.special.gammaincc(freedom / 2, statistic / 2) > 1e-3
