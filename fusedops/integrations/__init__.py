"""Fits the ops and the decoder into other libraries."""
