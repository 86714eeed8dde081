"""Samples that a collator packs end to end do not see each other in a patched model."""

import copy

import pytest
import torch
import transformers
from support.architectures import build, inputs_of
from support.checkpoints import relative_error, their_logits
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

import fusedops

ROWS = [[9, 1, 2, 14], [3, 12]]
# Between them: a window, sinks, eager attention with a soft cap, latent attention, and three kinds of delta net.
FAMILIES = ["llama", "gemma3_text", "gpt_oss", "gemma2", "deepseek_v3", "qwen3_5_text", "qwen3_next", "olmo_hybrid"]
FAMILIES += ["stablelm", "falcon"]  # Their layers drop the keywords that they are given.


def samples_of(lengths):
    return [torch.randint(2, 128, (length,)).tolist() for length in lengths]


@pytest.mark.parametrize("model_type", FAMILIES)
@pytest.mark.parametrize("rows", [1, 2])
def test_packed_samples_do_not_see_each_other(model_type, rows):
    original, samples = build(model_type), [samples_of(lengths) for lengths in ROWS[:rows]]
    if rows == 1:
        collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
        batch = collator([{"input_ids": ids} for ids in samples[0]])
    else:
        examples = [{"input_ids": sum(row, []), "seq_lengths": list(map(len, row))} for row in samples]  # noqa: RUF017
        batch = DataCollatorForLanguageModeling(pad_token_id=1, pad_to_multiple_of=4)(examples)
    expected = [torch.cat([their_logits(original, ids) for ids in row]) for row in samples]
    model = fusedops.patch(copy.deepcopy(original), frozen=rows == 1)
    embedded = original.get_input_embeddings()(batch["input_ids"]).detach().requires_grad_()

    markers = ["cu_seq_lens_q", "seq_idx", "position_ids", "cu_seq_lens_q cu_seq_lens_k position_ids seq_idx"]
    for given, use_cache in zip(markers * 2, [False] * 4 + [True] * 4, strict=True):
        logits = model(inputs_embeds=embedded, use_cache=use_cache, **{key: batch[key] for key in given.split()}).logits
        for ours, theirs in zip(logits.detach(), expected, strict=True):
            assert relative_error(ours[: len(theirs)], theirs) < 1e-4, given
        if not use_cache:
            (gradient,) = torch.autograd.grad(logits[0, 12:26].sum(), embedded)
            assert gradient.any(2).nonzero().tolist() == [[0, token] for token in range(12, 26)]


@torch.no_grad()
def test_tokens_past_the_last_bound_are_padding():
    model, ids = fusedops.patch(build("llama")), torch.randint(2, 128, (1, 12))
    logits = model(ids, cu_seq_lens_q=torch.tensor([0, 4, 9])).logits
    assert relative_error(logits[:, 4:9], model(ids[:, 4:9]).logits) < 1e-4


@torch.no_grad()
def test_the_bounds_of_the_text_do_not_cut_an_image():
    model, inputs = fusedops.patch(build("llava")), inputs_of("llava", False)
    logits = model(**inputs, cu_seq_lens_q=torch.tensor([0, 18, 20, 38, 40])).logits
    assert relative_error(logits[:, :18], model(**inputs).logits[:, :18]) < 1e-4


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"cu_seq_lens_q": torch.tensor([0, 4, 13])}, "cu_seq_lens_q must rise from 0 to at most 2 rows x 6 tokens"),
        ({"cu_seq_lens_q": torch.tensor([0, 8, 4, 12])}, "cu_seq_lens_q must rise"),
        ({"seq_idx": torch.zeros(1, 12)}, r"seq_idx must have shape \[2, 6\]"),
    ],
)
def test_bounds_that_do_not_fit(given, message):
    with pytest.raises(ValueError, match=message):
        fusedops.patch(build("llama"))(torch.ones(2, 6, dtype=torch.int64), **given)


@torch.no_grad()
def test_packed_samples_and_a_cache():
    model, ids, bounds = fusedops.patch(build("llama")), torch.randint(2, 128, (1, 12)), torch.tensor([0, 4, 12])
    cache = transformers.StaticCache(model.config, 30)
    logits = model(ids, cu_seq_lens_q=bounds, cache=cache, attention_mask=torch.ones_like(ids)).logits
    assert relative_error(logits[:, 4:], model(ids[:, 4:]).logits) < 1e-4
    with pytest.raises(ValueError, match="cannot follow tokens that are in a cache"):
        model(ids, cu_seq_lens_q=bounds, cache=cache)
