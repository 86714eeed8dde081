"""What `patch` makes of each kind of layer. A layer keeps its parameters, and gets another forward pass."""
