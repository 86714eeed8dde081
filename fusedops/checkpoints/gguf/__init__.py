"""llama.cpp's GGUF files: finding one, its header, the blocks of its tensors, and its tokenizer."""
