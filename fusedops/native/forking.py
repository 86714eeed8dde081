"""Lets a process fork after it has run kernels, as servers do after loading a model.

The kernels run on torch's OpenMP threads. A child of GNU OpenMP inherits the pool but not its threads, and waits for
them for ever. So the pool is ended before each fork, and both processes start a new one when they next need it.
"""

import ctypes
import os
import sys

_SOFT_PAUSE = 1  # omp_pause_soft, which keeps the thread count.


def _end_thread_pool() -> None:
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(_SOFT_PAUSE)


if sys.platform == "linux":  # Elsewhere torch uses LLVM's or Intel's OpenMP, which handle a fork themselves.
    os.register_at_fork(before=_end_thread_pool)
