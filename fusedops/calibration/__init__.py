"""What `fusedops quantize` does beyond plain rounding: it fits the codes to sample text, and measures the loss."""
