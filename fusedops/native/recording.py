"""Replays a sequence of kernels without Python: as a graph on a GPU, and by its counterpart on the CPU.

A recording can share the memory of its activations with an earlier one. The two must then take turns, and a replay of
either overwrites the `result` of both.
"""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fusedops import native

Result = TypeVar("Result", covariant=True)


class _RefuseTorchKernels(TorchDispatchMode):
    """A replay would leave them out."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first call imports Dynamo, which takes a second.

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.namespace in ("fusedops", "fusedops_recording") or "empty" in op.name():
            return result
        results = result if isinstance(result, (list, tuple)) else [result]
        # `reshape` and `to` count as views, although they may copy.
        if not op.is_view or any(_storage(view) != _storage(args[0]) for view in results):
            raise RuntimeError(f"a recording cannot hold PyTorch's {op.name()}, since no replay would run it")
        return result


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Recording:
    """Runs `function` once and records its kernels. A replay runs them again on the same memory.

    Only this package's ops can be recorded, so `function` may use nothing else but views and empty allocations.
    A replay checks no arguments, not even the indices in tensors. `result` lives only as long as the recording.
    """

    def __init__(self, function: Callable[[], Tensor], shares_with: "Recording | None" = None) -> None:
        native.load()
        ops = torch.ops.fusedops_recording
        self._address: int = ops.start(0 if shares_with is None else shares_with._address)
        try:
            weakref.finalize(self, ops.free, self._address)
            with _RefuseTorchKernels():
                self.result = function()
        finally:
            ops.stop()

    def replay(self) -> bool:
        """Overwrites `result`. If a tensor has moved, as to shared memory, this does nothing and returns False."""
        return torch.ops.fusedops_recording.replay(self._address)

    def __reduce__(self) -> Any:
        raise TypeError("a recording holds addresses, so it cannot be copied")


class Graph(Generic[Result]):
    """The same on a GPU, where PyTorch's own ops are recorded too. Unlike a Recording, making one runs no kernel.

    `function` must have run before, since whatever is set up on first use cannot be set up during a capture.
    """

    def __init__(
        self, function: Callable[[], Result], device: torch.device, shares_with: "Graph[object] | None" = None
    ) -> None:
        self._graphs: list[torch.cuda.CUDAGraph] = []  # Only a GraphChain has several.
        # The allocator reuses a block only on the stream that it came from.
        self._stream: torch.cuda.Stream = torch.cuda.Stream(device) if shares_with is None else shares_with._stream
        self._pool: Any = None if shares_with is None else shares_with._pool
        self._is_capturing = False
        # `torch.cuda.graph` would first wait for the device and empty the allocator's cache, which stalls a server.
        with torch.cuda.device(device), torch.cuda.stream(self._stream), _without_gc(), torch.inference_mode():
            try:
                self._begin()
                self._result = function()
            finally:
                self._end()

    # A capture makes state for the random generator, which later ones update outside inference mode.
    @torch.inference_mode(False)
    def _begin(self) -> None:
        self._graphs.append(torch.cuda.CUDAGraph())
        self._graphs[-1].capture_begin(pool=self._pool, capture_error_mode="thread_local")
        self._is_capturing = True

    @torch.inference_mode(False)
    def _end(self) -> None:
        if self._is_capturing:
            self._is_capturing = False
            self._graphs[-1].capture_end()
            self._pool = self._graphs[-1].pool()

    def replay(self) -> Result:
        """Returns what `function` returned, with new values."""
        for graph in self._graphs:
            graph.replay()
        return self._result


class GraphChain(Graph[Result]):
    """`function` is given a callable that ends one graph and begins the next. Other work can run in those gaps."""

    def __init__(
        self, function: Callable[[Callable[[], None]], Result], device: torch.device,
        shares_with: Graph[object] | None = None,
    ) -> None:  # fmt: skip
        super().__init__(lambda: function(self._next_graph), device, shares_with)

    def _next_graph(self) -> None:
        self._end()
        self._begin()

    def replay_around(self, fill_gap: Callable[[int], None]) -> Result:
        """`fill_gap` takes the number of a gap. It may replay no graph that shares this one's memory."""
        for index, graph in enumerate(self._graphs[:-1]):
            graph.replay()
            fill_gap(index)
        self._graphs[-1].replay()
        return self._result


@contextlib.contextmanager
def _without_gc() -> Iterator[None]:
    """A collection may free another graph, and CUDA then invalidates the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
