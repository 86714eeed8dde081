"""`torch.cuda` on the pretend machine."""

import contextlib
import gc
import types
import weakref
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from .tensors import activity, run_on_host, spoil

CHIPS = {
    "H100": types.SimpleNamespace(name="H100", major=9, minor=0, multi_processor_count=16),
    "A100": types.SimpleNamespace(name="A100", major=8, minor=0, multi_processor_count=16),
    "MI355X": types.SimpleNamespace(
        name="MI355X", major=9, minor=5, multi_processor_count=16, gcnArchName="gfx950:sramecc+:xnack-"
    ),
}
_FREE_BYTES = 200 << 20


class Event:
    def __init__(self, enable_timing=False):
        self.record()

    def record(self):
        self._downloads, self._time = list(activity.downloads), activity.clock()

    def elapsed_time(self, end):
        return end._time - self._time

    def synchronize(self):
        activity.finish_downloads(self._downloads)


class Stream:
    def __init__(self, device=None):
        pass

    def record_event(self):
        return Event()


_streams = [Stream()]  # The default one, and those that have been entered.


@contextlib.contextmanager
def _stream(stream):
    _streams.append(stream)
    try:
        yield
    finally:
        _streams.pop()


class CUDAGraph:
    """A replay runs no Python of its maker's. It repeats the ops, on the memory that they had."""

    def __init__(self):
        self.calls, self._needed, self._pool = [], [], weakref.WeakSet()

    def pool(self):
        return self._pool

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert len(_streams) > 1, "the default stream cannot be captured"
        assert not gc.isenabled(), "a collection may free another graph, which invalidates the capture"
        self._pool = self._pool if pool is None else pool
        self._pool.add(self)
        self._spared = {allocation.address for allocation in activity.pooled}  # The allocator knows these are in use.
        activity.capture = self
        activity.graphs.append(weakref.ref(self))

    def add(self, op, args, kwargs, results, needed):
        self.calls.append((op, args, kwargs, results))
        self._needed += needed

    def capture_end(self):
        activity.capture = None

    def replay(self):
        assert all(allocation() for allocation in self._needed), "the graph uses memory that has been freed"
        activity.replays += 1
        for graph in self._pool:  # They share their memory.
            for result in tree_leaves([results for *_, results in graph.calls if results is not None]):
                if result.untyped_storage().data_ptr() not in self._spared:
                    spoil(result)
        for op, args, kwargs, results in self.calls:
            new = run_on_host(op, args, kwargs)
            if results is not None and "empty" not in op.name():
                with torch.inference_mode():
                    for target, values in zip(tree_leaves(results), tree_leaves(new), strict=True):
                        target.copy_(values)


@contextlib.contextmanager
def machine(chip):
    """Inside, PyTorch reports one GPU of that name."""
    properties, is_amd = CHIPS[chip], hasattr(CHIPS[chip], "gcnArchName")
    functions = {
        "_lazy_init": lambda: None,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "device": lambda device: contextlib.nullcontext(),
        "get_device_properties": lambda device=None: properties,
        "mem_get_info": lambda device=None: (_FREE_BYTES, _FREE_BYTES),
        "memory_reserved": lambda device=None: 0,
        "memory_allocated": lambda device=None: 0,
        "current_stream": lambda device=None: _streams[-1],
        "stream": _stream,
        "Event": Event,
        "Stream": Stream,
        "CUDAGraph": CUDAGraph,
    }
    with (
        mock.patch.multiple(torch.cuda, **functions),
        mock.patch.multiple(torch.version, cuda=None if is_amd else "13.0", hip="7.0" if is_amd else None),
        mock.patch.multiple(torch.backends.cuda, is_flash_attention_available=lambda: True),  # Dynamo traces no Mock.
        mock.patch.multiple(torch.backends.cudnn, is_available=lambda: True),
        mock.patch.object(torch.Tensor, "pin_memory", torch.Tensor.clone),
    ):
        yield
