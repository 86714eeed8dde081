"""`fusedops bench`: the ops and a whole model, against the machine's limits and against PyTorch."""
