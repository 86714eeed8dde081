"""What an accelerator, real or emulated, owes beyond the table of cases."""

import pytest
import torch
from support import backends, inputs
from support.checkpoints import MOE, make_model, our_logits, random_prompt, relative_error
from support.inputs import BF16, FP16, FP32
from support.oracles import verify

import fusedops
from fusedops import models


@pytest.fixture
def accelerator(backend):
    if not backends.is_accelerator(backend):
        pytest.skip("for accelerators")


def verify_clamped(op, arguments, **bad):
    """With the `bad` indices, the op must give the result that is right for the good ones."""
    bad = {name: torch.tensor(values, dtype=arguments[name].dtype) for name, values in bad.items()}
    verify(op, arguments, lambda **good: getattr(fusedops, op)(**good | bad))


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_bad_lengths_and_pages_are_clamped(accelerator, dtype):
    q, k, v = inputs.randn(3, 4, 16, dtype=dtype), *inputs.randn(2, 3, 2, 8, 16, dtype=dtype)
    arguments = {"q": q, "k_cache": k, "v_cache": v, "block_table": torch.tensor([[0, 2], [1, 1], [2, 0]])}
    arguments |= {"seq_lens": torch.tensor([16, 0, 16]), "seq_starts": torch.tensor([0, 0, 16])}
    bad = {
        "seq_lens": [2**40, -3, 17],
        "seq_starts": [-(2**40), 0, 2**40],
        "block_table": [[-1, 2**40], [9, 9], [3, 3]],
    }
    verify_clamped("flash_decode_attention", arguments, **bad)


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_bad_query_starts_and_lengths_are_clamped(accelerator, dtype):
    arguments = inputs.varlen([(0, 0), (1, 9), (7, 9)], 4, 2, 16, dtype)
    arguments |= {name: arguments[name][:, :, :9] for name in ("k_cache", "v_cache")}
    verify_clamped("flash_varlen_attention", arguments, q_starts=[5, -3, 1, 2**40], seq_lens=[-1, 2**40, 10])


def test_a_bad_position_is_clamped_and_a_bad_slot_skipped(accelerator):
    arguments = inputs.cache_write(3, 4, 2, 16) | {"slots": torch.tensor([-1, 9, -1])}
    arguments["positions"] = torch.tensor([0, 9, 9])
    verify_clamped("qk_norm_rope_cache", arguments, slots=[10, 9, 2**40], positions=[-5, 10, 2**40])


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_bad_group_sizes_are_clamped(accelerator, dtype):
    bad = [3, -7, 2**31 - 1, 2**31 - 1]
    verify_clamped("grouped_gemm", inputs.grouped([3, 0, 20, 0], 24, 64, dtype=dtype), group_sizes=bad)
    verify_clamped("grouped_gemm_wgrad", inputs.wgrad([3, 0, 20, 0], 24, 64, dtype), group_sizes=bad)


def test_expert_ends_past_the_rows_are_clamped(accelerator):
    verify_clamped("swiglu", inputs.swiglu((9,), 40, experts=[3, 9]), expert_ends=[3, 2**31 - 1])


MODELS = {"dense": {"head_dim": 32}, "experts": MOE}


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(
    ("options", "bound"),
    [
        ({"dtype": FP32}, 1e-5),
        ({"dtype": FP16}, 3e-3),
        ({"dtype": BF16}, 2e-2),
        ({"dtype": BF16, "quant": "int4"}, 4e-2),
        ({"dtype": BF16, "quant": "fp8", "cache_dtype": inputs.FP8}, 5e-2),
    ],
    ids=str,
)
def test_a_tiny_qwen3_gives_the_logits_of_the_cpu(accelerator, device, tmp_path, kind, options, bound):
    make_model(num_hidden_layers=2, initializer_range=0.08, **MODELS[kind]).save_pretrained(tmp_path)
    ids = random_prompt(26)
    ours = our_logits(models.load(tmp_path, device=device, **options), ids, 20)
    with backends.cpu_kernels():
        expected = our_logits(models.load(tmp_path, **options), ids, 20)
    assert len(set(expected.argmax(-1).tolist())) > 2
    assert relative_error(ours, expected) < bound
