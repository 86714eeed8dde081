"""The kernels that are written in Triton. A CPU build of torch has no Triton, so these modules are imported on use."""

import importlib.util

from fusedops import native

IS_INSTALLED = importlib.util.find_spec("triton") is not None


def is_available() -> bool:
    """Triton serves only beside our own kernels, since those are what the first-use check is run for."""
    return IS_INSTALLED and native.why_no_kernels("cuda") is None
