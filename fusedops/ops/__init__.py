"""One module per family of ops: its schema, public function, check, PyTorch reference and gradient."""
