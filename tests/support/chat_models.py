"""Small chat models with a token for each byte, and with Qwen's marks for turns, thinking and tool calls."""

import collections
import importlib.util
import itertools
from pathlib import Path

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


def _byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def _write_tokenizer(folder, words=(), special_marks=False):
    backend = _byte_tokenizer()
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


# The makers' own chat templates, as TRL ships them, with the tokens that each family's tokenizer adds.
# Each is its template, its special tokens from the BOS to the EOS, and its other marks.
FAMILIES = {
    "qwen3": ("qwen3", ["<|im_start|>", "<|im_end|>"], [*MARKS, "<tool_response>", "</tool_response>"]),
    "qwen3.5": ("qwen3_5_think", ["<|im_start|>", "<|im_end|>"], [*MARKS, "<tool_response>", "</tool_response>"]),
    "smollm3": ("smollm3", ["<|im_start|>", "<|im_end|>"], MARKS),
    "r1": ("deepseek_r1_distill", ["<s>", "<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>", "</s>"], MARKS[:2]),
    "gpt-oss": (
        "gptoss",
        ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"],
        [],
    ),
    "llama": (
        "llama3_1",
        ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>", "<|eom_id|>", "<|eot_id|>"],
        [],
    ),
    "mistral": (
        "mistral_medium_3_5",
        ["<s>", "[INST]", "[/INST]", "[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]", "[TOOL_RESULTS]", "</s>"],
        [],
    ),
    "mistral-7b": ("mistral_7b_v0_3", ["<s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[TOOL_RESULTS]", "</s>"], []),
}


def makers_template(name):
    return (Path(importlib.util.find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def family_tokenizer(family, words=(), **fields):
    template, special, marks = FAMILIES[family]
    backend = _byte_tokenizer()
    backend.add_special_tokens(special)
    backend.add_tokens([*marks, *(word for word in words if word not in special and len(word) > 1)])
    fields = {"bos_token": special[0], "eos_token": special[-1], "chat_template": makers_template(template)} | fields
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **fields)


class Actor:
    """A reciter of several scripts, in which a token may come twice, with a family's tokenizer and template.

    A token's successors are ranked in the order of the scripts, and a penalty moves it on to the next of them.
    """

    def __init__(self, folder, family, scripts, **tokenizer_fields):
        hf = family_tokenizer(family, [word for script in scripts for word in script], **tokenizer_fields)
        hf.save_pretrained(folder)
        self.folder, self._scripts = str(folder), [[hf.encode(word)[0] for word in script] for script in scripts]
        sizes = {"vocab_size": _VOCAB, "hidden_size": _VOCAB, "num_hidden_layers": 1, "tie_word_embeddings": False}
        model = make_model(head_dim=32, max_position_embeddings=8192, **sizes)
        successors = collections.defaultdict(dict)
        for script in self._scripts:
            for token, successor in itertools.pairwise([*script, hf.eos_token_id]):
                successors[token].setdefault(successor, len(successors[token]))
        with torch.no_grad():
            for weight in model.parameters():
                weight.fill_(weight.dim() == 1)
            model.model.embed_tokens.weight.fill_diagonal_(1)
            # A token that has no other successor, as at the end of a prompt, begins a script.
            model.lm_head.weight[[script[0] for script in self._scripts]] = 0.5
            for token, ranks in successors.items():
                for successor, rank in ranks.items():
                    model.lm_head.weight[successor, token] = 1 - rank / 100
        model.save_pretrained(folder)

    def playing(self, index):
        """The sampling settings under which it recites that script."""
        others = {token for script in self._scripts for token in script} - set(self._scripts[index])
        return {"frequency_penalty": 1.0, "logit_bias": {str(token): -100 for token in others}, "max_tokens": 200}
