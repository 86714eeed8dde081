"""What differs between types of device in how the decoder runs, and how much memory each has free."""

from typing import NamedTuple

import torch

from fusedops.models import cgroups


class Traits(NamedTuple):
    # A recorded decode step is padded to one of these numbers of tokens. Larger ones are not recorded.
    buckets: tuple[int, ...] = ()
    # A GPU records PyTorch's ops too, works while the host runs ahead, and has the vendor's libraries.
    is_gpu: bool = False
    # The least and the most tokens of a prefill chunk; memory decides between them.
    chunk_tokens: tuple[int, int] = (2048, 2048)
    # The most tokens of a step for which decoding rows or other clients wait, if that is less than a chunk.
    shared_step_tokens: int | None = None
    page_size: int = 128  # On Ascend a tile of keys never spans two pages.
    max_batch: int = 64
    cheap_tokens: int = 16  # Up to here, more tokens add little to the time of a step.
    repeats_exactly: bool = False  # Whether a request's bits are kept the same, whatever steps it is dealt into.
    # The same as `buckets`, for a prefill that is one graph, and for one that is a chain of graphs around attention.
    prefill_buckets: tuple[int, ...] = ()
    piecewise_buckets: tuple[int, ...] = ()


TRAITS = {
    # Padding would cost a CPU real arithmetic, so each size is a bucket. Past 16 tokens Python's share of a step is
    # small. Past 192 the GEMMs run no faster, but longer chunks still spare the threads some waits.
    "cpu": Traits(
        buckets=tuple(range(1, 17)),
        chunk_tokens=(512, 512),
        shared_step_tokens=192,
        page_size=32,
        cheap_tokens=8,
        repeats_exactly=True,
    ),
    "cuda": Traits(
        buckets=(1, 2, 4, 8, 16, 24, 32, 48, *range(64, 257, 32)),
        is_gpu=True,
        chunk_tokens=(2048, 8192),
        page_size=16,
        max_batch=256,
        prefill_buckets=(16, 32, 64, 128, 192, 256),
        piecewise_buckets=tuple(range(128, 2049, 128)),
    ),
}


def traits_of(device: torch.device) -> Traits:
    return TRAITS.get(device.type, Traits())


def free_bytes(device: torch.device) -> int:
    """What this process could still allocate there."""
    if device.type != "cpu":
        module = torch.get_device_module(device)
        return module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device)
    import psutil

    process, free = psutil.Process(), [psutil.virtual_memory().available]
    held = process.memory_info()
    free += cgroups.unused_bytes(held.rss)
    if hasattr(process, "rlimit") and (addresses := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        free.append(addresses - held.vms)
    return max(min(free), 0)
