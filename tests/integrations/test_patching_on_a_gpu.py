"""Which of a GPU's routes a patched model takes, and that it then computes what the stock model does."""

import copy

import pytest
import torch
from gpu.pretend.tensors import DeviceTensor
from support.architectures import build
from support.checkpoints import relative_error

import fusedops
from fusedops import gpu as tables
from fusedops.integrations.patching import speed
from fusedops.integrations.patching.layers.mask_structure import structure_of
from fusedops.integrations.patching.layers.packed_samples import Samples

NARROW = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
ATTENTION = {("flash_attention", "flash"), ("flash_attention_backward", "flash")}
DELTA_RULE = {("gated_delta_rule", "chunks"), ("gated_delta_rule_backward", "chunks")}
EXPERTS = {("grouped_gemm_wgrad", "vendor")}


def inputs_of(rows, tokens, kind):
    inputs = {"input_ids": torch.randint(2, 128, (rows, tokens)), "use_cache": False}
    if kind == "packed":
        inputs["position_ids"] = torch.cat([torch.arange(100), torch.arange(tokens - 100)]).expand(rows, -1)
    elif kind == "padded":
        inputs["attention_mask"] = (torch.arange(tokens) < tokens - 30).expand(rows, -1).long()
    return inputs


@pytest.mark.vendor("cuda")
@pytest.mark.parametrize(
    ("model_type", "sizes", "kind", "expected"),
    [
        ("llama", (2, 1024), "packed", ATTENTION),
        ("llama", (1, 1024), "padded", set()),
        ("llama", (1, 200), "packed", set()),
        ("mistral", (1, 1024), "padded", ATTENTION),
        ("gpt_oss", (1, 1024), "plain", ATTENTION),
        ("mixtral", (1, 128), "plain", EXPERTS),
        ("qwen3_5_text", (1, 128), "plain", DELTA_RULE),
    ],
)
def test_a_training_step(training_gpu, monkeypatch, model_type, sizes, kind, expected):
    monkeypatch.setattr(speed, "_PLAIN_TYPES", (*speed._PLAIN_TYPES, DeviceTensor))  # It stands for a GPU's plain one.
    monkeypatch.setattr(torch.__future__, "_overwrite_module_params_on_conversion", True)
    fields = {} if model_type == "qwen3_5_text" else {"num_hidden_layers": 1}
    fields |= (
        {"num_local_experts": 2, "experts_implementation": "batched_mm"} if model_type in ("gpt_oss", "mixtral") else {}
    )
    stock, inputs = build(model_type, **NARROW, **fields).bfloat16().train(), inputs_of(*sizes, kind)
    model = fusedops.patch(copy.deepcopy(stock)).to(training_gpu)
    weights = torch.randn(*sizes, 16)

    def step(model, device):
        moved = {name: value.to(device) if name != "use_cache" else value for name, value in inputs.items()}
        hidden = model.model(**moved).last_hidden_state
        (grad,) = torch.autograd.grad((hidden * weights.to(device)).sum(), model.get_input_embeddings().weight)
        return hidden.detach().float().cpu(), grad.float().cpu()

    before = tables.launches.copy()
    ours = step(model, training_gpu)
    assert set(tables.launches - before) & (ATTENTION | DELTA_RULE | EXPERTS) == expected
    for actual, wanted in zip(ours, step(stock.float(), "cpu"), strict=True):
        assert relative_error(actual, wanted) < 0.05


def causal_mask(window=9):
    return torch.ones(2, 1, 9, 9, dtype=torch.bool).tril().triu(1 - window)


def test_a_masks_window_padding_and_samples_are_found():
    mask, is_kept = causal_mask(4), torch.arange(9) >= torch.tensor([[0], [2]])
    assert structure_of(mask, None, 4) == (4, None, None, None)
    mask &= is_kept[:, None, None]  # A mask that has been written to is read again.
    additive = torch.zeros(mask.shape).masked_fill(~mask, torch.finfo(torch.float32).min)
    for each in (mask, additive):
        assert torch.equal(structure_of(each, None, 4).mask[:, 0, 0], is_kept)
    samples = Samples((torch.arange(9) % 6 == 0).expand(2, -1))
    found = structure_of(samples.narrow(mask, True), samples, 4)
    assert (found.cu_seqlens.tolist(), found.max_seqlen) == ([0, 6, 9, 15, 18], 6)
    assert torch.equal(found.mask.flatten(), is_kept.flatten())


def test_any_other_mask_has_no_structure():
    sees_ahead, biased = causal_mask(), torch.zeros(2, 1, 9, 9).masked_fill(~causal_mask(), -20)
    sees_ahead[1, 0, 2, 3] = True  # As an image's tokens do in Gemma 3.
    for mask, window in ((sees_ahead, None), (biased, None), (causal_mask(4), None), (causal_mask(), 4)):
        assert structure_of(mask, None, window) is None
