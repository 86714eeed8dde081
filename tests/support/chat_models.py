"""Small chat models with a token for each byte, and with Qwen's marks for turns, thinking and tool calls."""

import itertools

import tokenizers
import torch
import transformers

from support.checkpoints import make_model

MARKS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | map(attribute='function.name') | join(' ') }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>"
    "{% endfor %}<|im_start|>assistant:"
    "{% if enable_thinking is false %}<think></think>{% elif enable_thinking %}<think>{% endif %}"
)
_VOCAB = 288  # As in published models, the last ids have no token.


def _write_tokenizer(folder, words=(), special_marks=False):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>", *MARKS * special_marks])
    backend.add_tokens([*MARKS * (not special_marks), *words])
    hf = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=TEMPLATE)
    hf.save_pretrained(folder)
    return hf


def write_babbler(folder, **fields):
    """It has seeded weights, so whatever sense its answers make comes from a constraint."""
    model = make_model(**{"head_dim": 32, "vocab_size": _VOCAB, "num_hidden_layers": 2} | fields)
    model.save_pretrained(folder)
    _write_tokenizer(folder)
    return model


def write_reciter(folder, script, special_marks=False):
    """Its layers do nothing, so each token follows from the last. It recites the script's tokens after any prompt."""
    hf = _write_tokenizer(folder, [word for word in script if word not in MARKS and len(word) > 1], special_marks)
    sizes = {"vocab_size": _VOCAB, "hidden_size": _VOCAB, "num_hidden_layers": 1, "tie_word_embeddings": False}
    model, ids = make_model(head_dim=32, **sizes), [hf.encode(word)[0] for word in script]
    successors = dict.fromkeys(range(_VOCAB), ids[0]) | dict(itertools.pairwise([*ids, hf.eos_token_id]))
    with torch.no_grad():
        for weight in model.parameters():
            weight.fill_(weight.dim() == 1)
        model.model.embed_tokens.weight.fill_diagonal_(1)
        model.lm_head.weight[list(successors.values()), list(successors)] = 1
    model.save_pretrained(folder)
    return str(folder)
