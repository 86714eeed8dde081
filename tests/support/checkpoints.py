"""Small seeded checkpoints, made and saved by transformers' own classes."""

import json

import tokenizers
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
MOE = {
    "model_type": "qwen3_moe",
    "head_dim": 32,
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
}
HYBRID = {
    "model_type": "qwen3_5_text",
    "head_dim": 32,
    "num_hidden_layers": 4,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
HYBRID_MOE = MOE | HYBRID | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 32}
GEMMA = {
    "model_type": "gemma3_text",
    "head_dim": 64,
    "query_pre_attn_scalar": 40,
    "sliding_window": 10,
    "sliding_window_pattern": 2,
    "tie_word_embeddings": False,  # Tied, its large embedding makes a seeded model repeat one token.
}
GPT_OSS = {
    "model_type": "gpt_oss",
    "head_dim": 64,
    "sliding_window": 10,
    "intermediate_size": 64,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "swiglu_limit": 2.0,
    "max_position_embeddings": 131072,
}
PHI3 = {"model_type": "phi3", "pad_token_id": None, "sliding_window": 10, "partial_rotary_factor": 0.75}
MIXTRAL = {"model_type": "mixtral", "intermediate_size": 64, "num_local_experts": 4}
SMOLLM3 = {"model_type": "smollm3", "pad_token_id": None, "no_rope_layer_interval": 2, "tie_word_embeddings": False}
GRANITE = {
    "model_type": "granite",
    "embedding_multiplier": 2.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.22,
    "logits_scaling": 8.0,
    "rms_norm_eps": 0.01,
}
BEYOND_LLAMA = {fields["model_type"]: fields for fields in (GEMMA, GPT_OSS, PHI3, MIXTRAL, SMOLLM3, GRANITE)}


def make_model(model_type="qwen3", **fields):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **_SIZES | fields)
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1 or name.endswith("proj_bias"):
                is_centred = ("linear_key_head_dim" in fields or "gemma" in model_type) and "linear_attn" not in name
                parameter.normal_(mean=1.0 if "norm" in name and not is_centred else 0.0, std=0.3)
            if name.endswith("dt_bias"):
                parameter.uniform_(-6, 0)  # Some heads remember hundreds of tokens, and some only a few.
            parameter.copy_(parameter.bfloat16())  # So that every dtype holds the same weights.
    return model.eval()


def make_multimodal_model():
    """As Qwen3.5 is published: the text model lies beside a vision tower."""
    text, vision = make_model(**HYBRID), {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.Qwen3_5Config(
        text_config=text.config.to_dict(), vision_config=vision | {"out_hidden_size": 96}
    )
    model = transformers.Qwen3_5ForConditionalGeneration(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    return model.eval()


def save_stacked(model, folder):
    """As the model holds its experts, rather than as they are published."""
    model.config.save_pretrained(folder)
    save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})


def save_as_fp8(model, folder, stacked=False):
    """In the format of Qwen3's FP8 releases. The model's weights become the values that were stored."""
    save_stacked(model, folder) if stacked else model.save_pretrained(folder)
    changes, real = {}, {}
    for name, weight in load_file(folder / "model.safetensors").items():
        if name.endswith(("proj.weight", "_proj")):
            *experts, rows, columns = weight.shape
            scales = (1e-3 * (1 + 3 * torch.rand(*experts, -(-rows // 128), -(-columns // 128)))).bfloat16()
            spread = scales.float().repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :rows, :columns]
            changes |= {name: (weight / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
            real[name] = changes[name].float() * spread
    edit_tensors(folder, real)
    model.load_state_dict(type(model).from_pretrained(folder).state_dict())
    edit_tensors(folder, changes)
    quantization = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    edit_json(folder / "config.json", quantization_config=quantization)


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
    return torch.cat([logits, *(model.decode(torch.tensor([token]), cache) for token in ids[first + 1 :])]).cpu()


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def formats_of_projections(model):
    """Of the layers, without the embedding and the head."""
    return {place.weight.quant for place in model._origin.places if place.layer.endswith("_proj")}


def held_weights(model):
    """Each layer's real values by the checkpoint's name, with its inputs back in their own order."""
    orders = {}
    for layer in model._decoder.blocks:
        mlp = layer.mlp
        parts = (*layer.attention.qkv.parts, layer.attention.out, *getattr(mlp.gate_up, "parts", mlp.gate_up), mlp.down)
        orders |= {id(part.weight): part.order for part in parts}
    weights = {}
    for place in model._origin.places:
        real = place.weight._unpacked(torch.tensor(place.rows), place.expert).real()
        if (order := orders.get(id(place.weight))) is not None:
            inputs = order[place.expert or 0].long()
            real = torch.zeros(len(real), int(inputs.max()) + 1).index_add_(1, inputs, real)
        weights[f"{place.layer}.weight"] = real
    return weights


def write_letter_tokenizer(folder, letters=LETTERS):
    """One token for each letter. Any other character reads as the first."""
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({letter: i for i, letter in enumerate(letters)}, [], unk_token=letters[0])
    )
    tokenizer.decoder = tokenizers.decoders.Fuse()
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }} {% endfor %}assistant: "
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template).save_pretrained(folder)
