"""The pretend device's tensors, and how an op runs on them."""

import contextlib
import dataclasses
import functools
import warnings
import weakref
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from fusedops.ops.registry import OPS

DEVICE = torch.device("cuda", 0)
_WAITS = ("_local_scalar_dense", "nonzero", "masked_select", "equal")  # Their results depend on a tensor's values.
_FACTORIES = ("empty.memory_format", "empty_strided", "arange", "arange.start", "arange.start_step", "linspace")


@dataclasses.dataclass
class Activity:
    """What the device has been asked to do."""

    run_kernel: object = None  # Takes an op and its arguments on the host.
    capture: object = None  # The graph that is being captured.
    graphs: list = dataclasses.field(default_factory=list)  # Weak references to all that have been.
    pooled: weakref.WeakSet = dataclasses.field(default_factory=weakref.WeakSet)  # The live allocations of captures.
    clock: object = int  # Gives the time that an event records. By default it stands still.
    replays: int = 0
    waits: int = 0
    downloads: list = dataclasses.field(default_factory=list)  # Targets and values of the copies still on their way.
    ops: list = dataclasses.field(default_factory=list)  # The names of those that have run, ours and PyTorch's.
    allocations: weakref.WeakSet = dataclasses.field(default_factory=weakref.WeakSet)
    peak_bytes: int | None = None  # Of the tensors on the device. It is followed once it has been set to a number.

    def wait(self):
        assert self.capture is None, "a capture cannot wait for the device"
        self.waits += 1
        self.finish_downloads(list(self.downloads))

    def finish_downloads(self, downloads):
        with torch.inference_mode():
            for target, values in downloads:
                target.copy_(values)
        self.downloads[:] = [pair for pair in self.downloads if not any(pair is done for done in downloads)]


activity = Activity()


class Allocation:
    """All the views of a tensor share one, so it lives as long as a GPU would keep their memory."""

    def __init__(self, storage):
        self.address, self.nbytes = storage.data_ptr(), storage.nbytes()
        self.is_in_a_graphs_pool = activity.capture is not None
        if self.is_in_a_graphs_pool:
            activity.pooled.add(self)
        activity.allocations.add(self)
        if activity.peak_bytes is not None:
            activity.peak_bytes = max(activity.peak_bytes, sum(each.nbytes for each in activity.allocations))


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values, allocation=None):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, **layout, device=DEVICE)
        tensor.on_host, tensor.allocation = values, allocation or Allocation(values.untyped_storage())
        return tensor

    def __repr__(self):
        return f"DeviceTensor({self.on_host})"

    def __deepcopy__(self, memo):
        return self.clone()

    def data_ptr(self):
        return self.on_host.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def untyped_storage(self):
        return self.on_host.untyped_storage()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _dispatch(op, args, kwargs or {})


def spoil(tensor):
    """Every byte becomes 0xff, which is NaN in each float format and -1 in each integer."""
    tensor.untyped_storage().fill_(0xFF)
    return tensor


def run_on_host(op, args, kwargs):
    with torch.inference_mode():
        if op.is_view:
            return op(*args, **kwargs)
        if op.namespace == "aten" and "empty" in op.name():
            return spoil(op(*args, **kwargs))
        activity.ops.append(op._opname)
        return activity.run_kernel(op, args, kwargs)


def _dispatch(op, args, kwargs):
    if op.namespace == "aten" and op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return op.decompose(*args, **kwargs)
    if op.namespace == "fusedops_composed":  # The ops within it come here too.
        return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
    if op is torch.ops.aten.copy_.default and args[0].device != args[1].device:
        return _transfer(*args, **kwargs)
    if op is torch.ops.aten._to_copy.default and torch.device(kwargs.get("device") or DEVICE).type == "cpu":
        target = torch.empty_like(args[0].on_host, dtype=kwargs.get("dtype"))
        return _transfer(target, args[0], kwargs.get("non_blocking", False))
    _check_as_a_gpu_would(op, args, kwargs)

    host_args, host_kwargs = tree_map(_on_host, (args, kwargs))
    if op.is_view:
        with torch.inference_mode(args[0].is_inference()):  # A view of a normal tensor is one too.
            view_of = functools.partial(DeviceTensor, allocation=args[0].allocation)
            return tree_map_only(torch.Tensor, view_of, run_on_host(op, host_args, host_kwargs))
    returns_its_target = any(result.alias_info for result in op._schema.returns)
    if activity.capture is None:
        results = run_on_host(op, host_args, host_kwargs)
    else:
        results = None if returns_its_target else _unwritten_results(op, args, kwargs)
        inputs = [t.allocation for t in tree_leaves((args, kwargs)) if isinstance(t, DeviceTensor)]
        needed = [weakref.ref(allocation) for allocation in inputs if not allocation.is_in_a_graphs_pool]
        activity.capture.add(op, host_args, host_kwargs, results, needed)
    return kwargs.get("out", args[0]) if returns_its_target else tree_map_only(torch.Tensor, DeviceTensor, results)


class _Kernel:
    """Stands where an op would, for a kernel that Python launches without the dispatcher."""

    is_view, namespace = False, "triton"

    def __init__(self, name, run):
        self._opname, self._run = name, run

    def name(self):
        return self._opname

    def __call__(self, **arguments):
        self._run(arguments)
        return list(arguments.values())  # It may have written any of them.


def launch(name, run, arguments):
    """Calls `run` with the arguments on the host: now, or in each replay of the graph that is being captured."""
    tensors = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
    assert all(isinstance(tensor, DeviceTensor) for tensor in tensors), "a kernel cannot reach memory on the host"
    call = _Kernel(name, run), (), tree_map(_on_host, arguments)
    if activity.capture is None:
        run_on_host(*call)
    else:
        activity.capture.add(
            *call, None, [weakref.ref(t.allocation) for t in tensors if not t.allocation.is_in_a_graphs_pool]
        )


def _on_host(value):
    if isinstance(value, DeviceTensor):
        return value.on_host
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _check_as_a_gpu_would(op, args, kwargs):
    on_cpu = [t for t in tree_leaves((args, kwargs)) if type(t) is torch.Tensor and (t.dim() or op.namespace != "aten")]
    is_indexing = op._opname in ("index", "index_put_", "_index_put_impl_") and isinstance(args[0], DeviceTensor)
    if on_cpu and not is_indexing:
        raise RuntimeError(f"{op} expected all tensors to be on the same device, but found cuda:0 and cpu")
    has_mask = is_indexing and any(index is not None and index.dtype == torch.bool for index in args[1])
    if on_cpu or has_mask or op._opname in _WAITS:
        activity.wait()
    if op.namespace == "aten" and torch.backends.cuda.is_built():
        keys = ("CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
        assert any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys), f"no {op} on CUDA"


def _transfer(target, source, non_blocking=False):
    assert activity.capture is None, "a graph would keep the address of this memory on the host"
    if not non_blocking:
        activity.wait()
    with torch.inference_mode():
        if non_blocking and target.is_cpu:
            activity.downloads.append((spoil(target), source.on_host.clone()))
        else:
            activity.run_kernel(torch.ops.aten.copy_.default, (_on_host(target), _on_host(source)), {})
    return target


def _unwritten_results(op, args, kwargs):
    """What an op returns during a capture: tensors of the right shapes, which hold garbage until a replay."""
    if op.namespace in ("fusedops", "fusedops_gpu") and op._opname in OPS:
        with mock.patch.object(activity, "capture", None):
            shapes = OPS[op._opname].check(*args)
    elif not op._schema.returns:
        shapes = None
    else:
        meta_args, meta_kwargs = tree_map_only(DeviceTensor, lambda t: t.on_host.to("meta"), (args, kwargs))
        shapes = op(*meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    return tree_map_only(torch.Tensor, lambda t: spoil(torch.empty_strided(t.shape, t.stride(), dtype=t.dtype)), shapes)


def _make(op, *args, **kwargs):
    with torch.inference_mode():
        values = op(*args, **kwargs | {"device": "cpu"})
    return DeviceTensor(spoil(values) if "empty" in op.name() else values)


@contextlib.contextmanager
def device_kernels(run_kernel):
    """Inside, tensors can be made on the device, and `run_kernel(op, args, kwargs)` runs their ops."""
    vars(activity).update(vars(Activity(run_kernel)))
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # A CUDA build of torch has kernels for these already.
            for name in _FACTORIES:
                packet, _, overload = name.partition(".")
                op = getattr(getattr(torch.ops.aten, packet), overload or "default")
                library.impl(name, functools.partial(_make, op), "CUDA")
        torch._C._set_only_lift_cpu_tensors(True)  # Otherwise `torch.tensor` copies to the device behind our back.
        try:
            yield activity
        finally:
            torch._C._set_only_lift_cpu_tensors(False)
