"""Loads a checkpoint's tokenizer, through transformers."""

from pathlib import Path
from typing import Any

from fusedops.checkpoints.files import CONFIG_FILE, blaming, one_line, read_json
from fusedops.checkpoints.gguf import tokenizer as gguf_tokenizer
from fusedops.checkpoints.gguf import vocabulary
from fusedops.checkpoints.gguf.header import is_gguf, read_header
from fusedops.models.families import FAMILIES


def has_tokenizer(folder: Path) -> bool:
    """Without these files, transformers makes an empty tokenizer and says nothing."""
    if is_gguf(folder):
        return folder.exists() and vocabulary.has_tokenizer(read_header(folder))
    return any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def load_tokenizer(folder: Path) -> Any:
    if is_gguf(folder):
        header = read_header(folder)
        with blaming(folder):
            return gguf_tokenizer.load(header)
    from transformers import AutoConfig, AutoTokenizer

    if not has_tokenizer(folder):
        raise FileNotFoundError(f"{folder} has no tokenizer.json")
    fields = read_json(folder / CONFIG_FILE)
    try:
        # transformers corrects the tokenizer class that a multimodal release declares, but only under that release's
        # model type. A text model that was saved from it has the same tokenizer files, and needs the same correction.
        family = FAMILIES.get(fields["model_type"])
        model_type = (family and family.nested_in) or fields["model_type"]
        config = AutoConfig.for_model(model_type, tokenizer_class=fields.get("tokenizer_class"))
        tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
        if isinstance(tokenizer.chat_template, str):  # An editor's BOM would become the first token of every prompt.
            tokenizer.chat_template = tokenizer.chat_template.removeprefix("\ufeff")
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise ValueError(f"cannot load the tokenizer in {folder}: {one_line(error)}") from error
    return tokenizer
