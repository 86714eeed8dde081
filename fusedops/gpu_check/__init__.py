"""The program that checks and times a GPU's kernels on first use. `native.first_use` starts and watches it."""
