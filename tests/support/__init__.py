"""What the tests share: backends, inputs, float64 formulas and small checkpoints."""
