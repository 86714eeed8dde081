"""Writes a checkpoint's folder."""
