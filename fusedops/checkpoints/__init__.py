"""Reads and writes the files of a checkpoint. Nothing here knows a model's architecture."""
