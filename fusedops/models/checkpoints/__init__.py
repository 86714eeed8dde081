"""Finds checkpoints, and reads their files."""
