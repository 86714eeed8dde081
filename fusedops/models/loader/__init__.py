"""From a folder, a hub id or a GGUF file to a config and a source of tensors, and from a model back to a folder."""
