"""Small seeded checkpoints, made and saved by transformers' own classes."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LETTERS = " abcdefghijklmnopqrstuvwxyz:"

_SIZES = {
    "vocab_size": 300,
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.15,  # With the default, the model repeats one token.
    "eos_token_id": None,
    "bos_token_id": None,
}


def make_model(model_type="qwen3", **fields):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **_SIZES | fields)
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1:
                parameter.normal_(mean=1.0 if "norm" in name else 0.0, std=0.3)
            parameter.copy_(parameter.bfloat16())  # So that every dtype holds the same weights.
    return model.eval()


def edit_json(path, **changes):
    """A value of ... removes the field."""
    fields = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({name: value for name, value in fields.items() if value is not ...}))


def edit_tensors(folder, changes):
    """A value of None removes the tensor."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()} | changes
    save_file({name: t for name, t in tensors.items() if t is not None}, folder / "model.safetensors", {"format": "pt"})


def random_prompt(length, seed=1):
    return torch.randint(_SIZES["vocab_size"], (length,), generator=torch.Generator().manual_seed(seed)).tolist()


@torch.no_grad()
def their_logits(model, ids, first=0):
    """The logits after each token from `first` on."""
    return model(torch.tensor([ids])).logits[0, first:].float()


def our_logits(model, ids, first):
    """The same, by a prefill of the tokens up to `first` and a decode step for each later one."""
    logits, cache = model.prefill([ids[: first + 1]], len(ids))
    return torch.cat([logits, *(model.decode(torch.tensor([token]), cache) for token in ids[first + 1 :])])


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())
