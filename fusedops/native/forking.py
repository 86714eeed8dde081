"""Lets a process fork after it has run kernels, as servers do after loading a model.

The kernels run on torch's OpenMP threads. A child of GNU OpenMP inherits the pool but not its threads, and waits for
them for ever. So the pool is ended before each fork, and both processes start a new one when they next need it.

A child also inherits the locks that other threads hold, and the work that they had half done. So a fork waits for ours.
"""

import ctypes
import os
import sys
import threading
import weakref

_SOFT_PAUSE = 1  # omp_pause_soft, which keeps the thread count.

_locks: "weakref.WeakKeyDictionary[threading.RLock, None]" = weakref.WeakKeyDictionary()
_forking = threading.local()


def new_lock() -> "threading.RLock":
    """A lock that no other thread holds at the moment of a fork. Whoever holds it may take only older ones."""
    _locks[lock := threading.RLock()] = None
    return lock


def _take_locks() -> None:
    _forking.held = []
    for reference in reversed(_locks.keyrefs()):
        if (lock := reference()) is not None:
            lock.acquire()
            _forking.held.append(lock)


def _release_locks() -> None:
    while _forking.held:
        _forking.held.pop().release()


def _end_thread_pool() -> None:
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(_SOFT_PAUSE)


if sys.platform == "linux":  # Elsewhere torch uses LLVM's or Intel's OpenMP, which handle a fork themselves.
    os.register_at_fork(before=_end_thread_pool)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take_locks, after_in_parent=_release_locks, after_in_child=_release_locks)
