"""Continuous batching for offline work: `LLM`, and the scheduler, pages, speculation and text behind it."""
