"""Times the entries that compete, at a model's sizes, and notes their order in the verdict."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from fusedops import gpu
from fusedops.gpu import contests, gemm, hopper, paged_attention, vendor_gemm
from fusedops.gpu.kernels import Gemm
from fusedops.gpu_check.comparison import compare
from fusedops.native.first_use import Verdict
from fusedops.native.recording import Graph
from fusedops.weights import layout
from fusedops.weights.formats import FORMATS, WeightFormat

# The weights are cut from a pool that is larger than L2. Reading it before each turn pushes them out of that cache, as
# a model's other layers would.
POOL_BYTES = 128 << 20
PROMPT_TOKENS = 2048
_HOPPER_SHAPES, _TURNS = 6, 3
# One format, with its group of inputs, stands for each kind.
_FORMATS = ((WeightFormat.BFLOAT16, 0), (WeightFormat.INT8, 0), (WeightFormat.INT4, 128), (WeightFormat.INT5, 128))


class _Timer:
    def __init__(self, device: torch.device) -> None:
        # With one bit of each byte cleared, the pool is finite in every format. Its period is prime, so rows differ.
        period = (torch.randint(-128, 128, (65521,), dtype=torch.int8) & ~0x40).to(device)
        self.pool = period.repeat(POOL_BYTES // len(period) + 1)[:POOL_BYTES]
        self._first_graph: Graph | None = None  # The later ones reuse its memory and its stream.

    def __call__(self, function: Callable[[], Tensor]) -> tuple[float, Tensor]:
        """The milliseconds of its fastest replay, and its result."""
        result = function().float()
        graph, times = Graph(function, self.pool.device, self._first_graph), []
        self._first_graph = self._first_graph or graph
        for _ in range(_TURNS):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            self.pool.view(torch.int64).max()  # This also keeps the GPU busy until the replay has been queued.
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end))
        return min(times), result


def _gemm_of(pool: Tensor, weight_format: int, group: int, m: int, n: int, k: int, experts: int | None) -> Gemm:
    leading, device = () if experts is None else (experts,), pool.device
    shape = (*leading, *layout.for_device(weight_format, device).shape(n, k))
    scales = None
    if FORMATS[weight_format].groups:
        dtype, count = FORMATS[weight_format].scale_dtypes[0], FORMATS[weight_format].scale_count(k, group)
        scales = pool.new_full((*shape[:-2], count, layout.PANEL_WIDTH), 2**-7, dtype=dtype).view(
            layout.bits_dtype(dtype)
        )
    sizes = None if experts is None else pool.new_full((experts,), m, dtype=torch.int32)
    rows = m * (experts or 1)
    x = pool[-rows * k :].view(rows, k).to(torch.bfloat16) + 32
    weight = pool[: math.prod(shape)].view(shape)
    return Gemm(
        out=x.new_empty(rows, n), residual=None, activation=None, clamp=None, group_sizes=sizes, group_offset=0, x=x,
        x_scale=None, bias=None, weight=weight, weight_scale=scales, format=weight_format, n=n, k=k, group=group,
        frozen=True,
    )  # fmt: skip


def _rank_gemm(verdict: Verdict, table: gpu.Table, call: Gemm, timer: _Timer) -> None:
    """Small trials cannot fill the GPU, so each result is checked again at this size."""
    contest, sms = contests.contest_of(call), torch.cuda.get_device_properties(call.x.device).multi_processor_count
    assert contest is not None
    rows = call.m if call.group_sizes is None else call.m // len(call.group_sizes)
    shapes = [
        each for each in hopper.candidates(rows, call.n, call.k, sms) if call.group_sizes is None or not each.splits_k
    ]
    times: dict[str, float] = {}
    expected = None
    for entry in reversed(table.entries.values()):
        if not (entry is table.last or f"{table.name}/{entry.name}" in verdict.passed) or not entry.accepts(call):
            continue
        for shape in shapes[:_HOPPER_SHAPES] if entry is hopper.ENTRY else (None,):
            call.out.fill_(math.nan)
            with hopper.forced_shape(shape) if shape else contextlib.nullcontext():
                time, result = timer(functools.partial(entry.launch, call))
            expected = result if expected is None else expected
            compare([result], [expected])
            if time < times.get(entry.name, math.inf):
                times[entry.name] = time
                verdict.shapes |= {contest: list(shape)} if shape else {}
    ranking = sorted(times, key=times.__getitem__)
    if table is gemm.dense and vendor_gemm.IN_16_BITS.name in ranking:  # The same GEMM, where it can add a residual.
        ranking.insert(ranking.index(vendor_gemm.IN_16_BITS.name), vendor_gemm.WITH_RESIDUAL.name)
    verdict.rankings[contest] = ranking


def time_gemms(verdict: Verdict, device: torch.device) -> bool:
    timer = _Timer(device)
    for table, weights, counts, experts in (
        (gemm.dense, contests.WEIGHTS, contests.ROWS, None),
        (gemm.grouped, contests.EXPERT_WEIGHTS, contests.EXPERT_ROWS, contests.EXPERTS),
    ):
        for (weight_format, group), (n, k), m in itertools.product(_FORMATS, weights, counts):
            _rank_gemm(verdict, table, _gemm_of(timer.pool, weight_format, group, m, n, k, experts), timer)
    return True


def time_attention(verdict: Verdict, device: torch.device) -> bool:
    table, tokens = paged_attention.table, PROMPT_TOKENS
    names = [name for name in table.entries if f"{table.name}/{name}" in verdict.passed]
    if len(names) < 2:
        return False
    timer = _Timer(device)
    q, k, v = (torch.randn(shape).bfloat16().to(device) for shape in ((tokens, 16, 128), *[(1, 8, tokens, 128)] * 2))
    ends = torch.tensor([0, tokens], dtype=torch.int32).to(device)
    call = paged_attention.Attention(
        q, k, v, None, None, ends, ends[1:], None, None, None, tokens, tokens, 0, False, None
    )
    timed = {}
    for name in names:
        with gpu.forced(table.name, name):
            timed[name] = timer(lambda: torch.ops.fusedops.flash_varlen_attention(*call)[0])
    compare(*([result] for _, result in timed.values()))
    verdict.rankings[str(paged_attention.contest_of(call))] = sorted(names, key=lambda name: timed[name][0])
    return True
