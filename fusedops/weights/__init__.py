"""Weights as the kernels read them: formats, layouts, quantisers and PackedWeight."""
