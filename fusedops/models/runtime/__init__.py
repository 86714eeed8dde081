"""Runs steps of a decoder on its device, and chooses their tokens."""
