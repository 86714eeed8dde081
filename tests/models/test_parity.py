"""The decoder against transformers, on seeded checkpoints and on real weights."""

import pytest
import torch
import transformers
from support.checkpoints import (
    BEYOND_LLAMA,
    HYBRID,
    HYBRID_MOE,
    MOE,
    SMOLLM2,
    make_model,
    our_logits,
    random_prompt,
    relative_error,
    their_logits,
)
from support.oracles import bounds

from fusedops import models

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 1e4}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
PARTIAL_YARN = YARN | {"partial_rotary_factor": 0.5}
NEXT = HYBRID_MOE | {"model_type": "qwen3_next"}
SLIDING = {"use_sliding_window": True, "sliding_window": 10, "max_window_layers": 1}

VARIANTS = {
    "qwen3": {"head_dim": 32},
    "qwen3 tied, with biases": {"head_dim": 24, "tie_word_embeddings": True, "attention_bias": True},
    "qwen3 with 16 heads of 128 on 1024": {
        "hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 8, "intermediate_size": 1024,
    },
    "qwen3 with yarn": {"head_dim": 32, "rope_parameters": YARN, "max_position_embeddings": 128},
    "qwen3 with a sliding window": {"head_dim": 32, **SLIDING},
    "qwen3_moe": MOE | {"initializer_range": 0.2},
    "qwen3_moe with dense layers": MOE | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "qwen3_moe unnormalised, with a window": MOE | SLIDING | {"norm_topk_prob": False},
    "qwen3_5": HYBRID,
    "qwen3_5 tied, with yarn": HYBRID | {"tie_word_embeddings": True, "rope_parameters": PARTIAL_YARN},
    "qwen3_5_moe": HYBRID_MOE,
    "qwen3_next, a moe with a dense layer": NEXT | {"mlp_only_layers": [2], "norm_topk_prob": False},
    "qwen2": {},
    "qwen2 with a sliding window": SLIDING,
    "mistral with a sliding window": {"sliding_window": 10, "head_dim": 24},
    "llama with biases": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6},
    "llama with llama3 scaling": {"rope_parameters": LLAMA3},
    "llama with linear scaling": {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
    "llama with dynamic scaling": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
    **BEYOND_LLAMA,
}  # fmt: skip


def median_error(actual, expected):
    """For a mixture. Rounding now and then tips a router to another expert, and such a step would swamp the norm."""
    return float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).median())


def check_parity(source, prompt, error=relative_error):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    theirs.generation_config.eos_token_id = None
    ids = theirs.generate(torch.tensor([prompt]), max_new_tokens=64, do_sample=False)[0].tolist()
    first, expected_tokens = len(prompt) - 1, ids[len(prompt) :]
    assert len(expected_tokens) == 64
    assert len(set(expected_tokens)) > 20
    expected = their_logits(theirs, ids, first)

    ours = models.load(source, dtype=torch.float32)
    assert ours.generate([prompt], 64) == [expected_tokens]
    torch.testing.assert_close(our_logits(ours, ids, first), expected, rtol=0, atol=1e-4 * float(expected.abs().max()))

    for dtype in (torch.bfloat16, torch.float16):
        theirs = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
        their_error = error(their_logits(theirs, ids, first), expected)
        our_error = error(our_logits(models.load(source, dtype=dtype), ids, first), expected)
        print(f"{dtype}: our error {our_error:.5f}, theirs {their_error:.5f}")
        # We round less often than transformers, except that a bf16 dot product rounds attention's probabilities too.
        rounds_alike = bounds.has_bf16_pairs and dtype == torch.bfloat16
        assert our_error <= their_error * (1.25 if rounds_alike else 1)


@pytest.mark.parametrize("variant", VARIANTS)
def test_seeded_checkpoint(tmp_path, variant):
    make_model(**{"model_type": variant.split()[0]} | VARIANTS[variant]).save_pretrained(tmp_path)
    is_mixture = "num_experts" in VARIANTS[variant] or "num_local_experts" in VARIANTS[variant]
    check_parity(tmp_path, random_prompt(23), median_error if is_mixture else relative_error)


@pytest.mark.slow
def test_smollm2():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    check_parity(SMOLLM2, tokenizer.encode("The history of the printing press begins"))


def test_every_backend_and_a_prompt_of_several_chunks(device, tmp_path):
    theirs, ids = make_model(head_dim=32, **SLIDING | {"sliding_window": 300}), random_prompt(700)
    theirs.save_pretrained(tmp_path)
    assert (
        relative_error(our_logits(models.load(tmp_path, device=device), ids, 690), their_logits(theirs, ids, 690))
        < 1e-4
    )


@pytest.mark.parametrize(
    ("options", "bound"),
    [
        ({"quant": "int8"}, 0.05),
        ({"quant": "fp8"}, 0.15),
        ({"quant": "int4"}, 0.3),
        ({"quant": "uint4"}, 0.3),
        ({"quant": "mxfp4"}, 0.4),
        ({"cache_dtype": torch.float8_e4m3fn}, 0.08),
    ],
    ids=str,
)
def test_low_bit_formats_stay_close(tmp_path, options, bound):
    theirs, ids = make_model(head_dim=32, initializer_range=0.04), random_prompt(40)
    theirs.save_pretrained(tmp_path)
    error = relative_error(our_logits(models.load(tmp_path, **options), ids, 20), their_logits(theirs, ids, 20))
    assert bound / 10 < error < bound
