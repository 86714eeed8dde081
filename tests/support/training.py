"""A few steps of training on a few sentences, and how two such runs are compared."""

import string

import pytest
import tokenizers
import torch
import transformers

from support.checkpoints import relative_error

TEXTS = [
    "the lamp turns once", "bread on thursdays", "a keeper rows to town", "fog", "nine seconds of light and dark",
    "gulls sleep", "the tide is out by noon", "oil and wicks", "a ship", "stairs of iron go up", "wind", "it rains",
]  # fmt: skip
# Unlike Adam's, SGD's update shows an error in a gradient's size, and does not magnify its noise.
SETTINGS = {
    "max_steps": 3, "per_device_train_batch_size": 2, "learning_rate": 0.1, "optim": "sgd", "max_grad_norm": 0,
    "logging_steps": 1, "save_strategy": "no", "report_to": "none", "use_cpu": True, "bf16": False,
    "disable_tqdm": True,
}  # fmt: skip


def letter_tokenizer():
    """It has an entry for each of a tiny model's 128 ids."""
    letters = ["<pad>", "<end>", " ", *string.ascii_lowercase]
    letters += [chr(0x100 + i) for i in range(128 - len(letters))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<end>")


def tokenized():
    return [{"input_ids": ids} for ids in letter_tokenizer()(TEXTS).input_ids]


def losses_of(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def assert_same_training(losses, changes, expected_losses, expected_changes, error=1e-3):
    """The changes are those of each trainable parameter, by name."""
    assert len(losses) == SETTINGS["max_steps"]
    assert losses == pytest.approx(expected_losses, rel=error / 10, abs=error / 10)
    assert list(changes) == list(expected_changes)
    ours, theirs = (torch.cat([each.flatten() for each in side.values()]) for side in (changes, expected_changes))
    assert theirs.norm() > 1e-3
    assert relative_error(ours, theirs) < error
