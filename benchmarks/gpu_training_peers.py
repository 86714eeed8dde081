"""The training ops against their best rivals, forward and backward together. `gpu_peers.py` prints these rows."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import fusedops
from fusedops.bench import ops
from fusedops.bench.timing import Machine

ROW = "{:42}{:>10}{:>10}{:>10}{:>8}{:>10}{:>10}  {}".format


class Sizes(NamedTuple):
    tokens: int
    hidden: tuple[int, ...]
    vocab: int
    heads: int
    head_dim: int
    experts: int
    expert_width: int


FULL, TINY = Sizes(8192, (1024, 4096), 151_936, 16, 128, 128, 768), Sizes(64, (32,), 96, 2, 16, 8, 16)
_SAMPLES, _TOP_K = 8, 8


class Contest(NamedTuple):
    title: str
    aim: float  # Our speed over the best rival's, on an H100.
    leaves: Sequence[Tensor]
    ours: Callable[..., Tensor]
    rivals: dict[str, Callable[..., Tensor]]


def _randn(device: torch.device, *shape: int, scale: float = 1) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device) * scale


def _loss(sizes: Sizes, hidden: int, device: torch.device) -> Contest:
    target = torch.randint(sizes.vocab, (sizes.tokens,), device=device)

    def plain(x: Tensor, weight: Tensor) -> Tensor:
        return functional.cross_entropy(functional.linear(x, weight).float(), target)

    leaves = _randn(device, sizes.tokens, hidden), _randn(device, sizes.vocab, hidden, scale=hidden**-0.5)
    rivals: dict[str, Any] = (
        {"Inductor": torch.compile(plain, dynamic=False)} if device.type == "cuda" else {"eager": plain}
    )
    ours = functools.partial(fusedops.linear_cross_entropy, target=target)
    return Contest(f"the loss, hidden {hidden}", 1, leaves, ours, rivals)


def _packed_attention(sizes: Sizes, device: torch.device) -> Contest:
    length = sizes.tokens // _SAMPLES
    ends = torch.arange(0, sizes.tokens + 1, length, dtype=torch.int32, device=device)

    def ours(*qkv: Tensor) -> Tensor:
        by_head = (each.transpose(0, 1)[None] for each in qkv)
        return fusedops.flash_attention(*by_head, causal=True, cu_seqlens=ends, max_seqlen=length)[0].transpose(0, 1)

    def as_a_batch(*qkv: Tensor) -> Tensor:
        """Only samples of equal length allow this."""
        q, k, v = (each.unflatten(0, (_SAMPLES, length)).transpose(1, 2) for each in qkv)
        return (
            functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            .transpose(1, 2)
            .flatten(0, 1)
        )

    def varlen(*qkv: Tensor) -> Tensor:
        return torch.ops.aten._flash_attention_forward(*qkv, ends, ends, length, length, 0.0, True, False)[0]

    leaves = [_randn(device, sizes.tokens, sizes.heads // share, sizes.head_dim) for share in (1, 2, 2)]
    rivals = {"SDPA": as_a_batch} | ({"varlen flash": varlen} if device.type == "cuda" else {})
    return Contest(f"attention, {_SAMPLES} packed samples", 1, leaves, ours, rivals)


def _experts(sizes: Sizes, device: torch.device) -> Contest:
    hidden, width = 2 * sizes.hidden[0], sizes.expert_width
    weights, ids = torch.randn(sizes.tokens, sizes.experts, device=device).softmax(1).topk(_TOP_K)

    def grouped(x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        chosen, order = ids.flatten().sort()
        ends = torch.searchsorted(chosen, torch.arange(sizes.experts, device=device), right=True).int()
        gate, up = torch._grouped_mm(x[order // _TOP_K], gate_up.mT, ends).chunk(2, 1)
        rows = torch._grouped_mm(functional.silu(gate) * up, down.mT, ends)
        return (rows[order.argsort()].view(len(x), _TOP_K, -1) * weights[:, :, None].to(x.dtype)).sum(1)

    leaves = (
        _randn(device, sizes.tokens, hidden),
        _randn(device, sizes.experts, 2 * width, hidden, scale=hidden**-0.5),
        _randn(device, sizes.experts, hidden, width, scale=width**-0.5),
    )
    ours = functools.partial(fusedops.fused_experts, expert_ids=ids, expert_weights=weights)
    return Contest(f"{sizes.experts} experts of {width}", 1, leaves, ours, {"_grouped_mm": grouped})


def _delta_rule(sizes: Sizes, device: torch.device) -> Contest:
    def through(rule: Callable[..., Any], *leaves: Tensor) -> Tensor:
        return rule(*leaves, use_qk_l2norm_in_kernel=True)[0]

    shape, rivals = (1, sizes.tokens, sizes.heads), {}
    leaves = [_randn(device, *shape, sizes.head_dim) for _ in "qkv"]
    leaves += [-torch.rand(shape, device=device) / 8, torch.rand(shape, device=device).bfloat16()]
    if device.type == "cuda" and importlib.util.find_spec("fla"):
        theirs = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
        rivals["flash-linear-attention"] = functools.partial(through, theirs)
    return Contest("the delta rule", 0.7, leaves, functools.partial(through, fusedops.gated_delta_rule), {**rivals})


def _contests(sizes: Sizes, device: torch.device) -> Iterator[Contest]:
    yield from (_loss(sizes, hidden, device) for hidden in sizes.hidden)
    yield from (make(sizes, device) for make in (_packed_attention, _experts, _delta_rule))


def _both_ways(function: Callable[..., Tensor], leaves: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
    with torch.enable_grad():
        result = function(*leaves)
        return [result.detach(), *torch.autograd.grad(result, leaves, grad)]


def _peak_megabytes(run: Callable[[], Any], device: torch.device) -> str:
    if device.type != "cuda":
        return ""
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    run()
    return f"{(torch.cuda.max_memory_allocated(device) - before) / 1e6:.0f}"


def print_table(sizes: Sizes, machine: Machine) -> None:
    print("\n" + ROW(f"Both ways, on {sizes.tokens} tokens", "us", "rival", "vs rival", "aim", "our MB", "its MB", ""))
    for contest in _contests(sizes, machine.device):
        grad = torch.randn_like(contest.ours(*contest.leaves))
        leaves = [leaf.requires_grad_() for leaf in contest.leaves]
        everyone = {"ours": contest.ours, **contest.rivals}
        runs = {name: functools.partial(_both_ways, function, leaves, grad) for name, function in everyone.items()}
        ours = runs["ours"]()
        for name in contest.rivals:
            for result, expected in zip(ours, runs[name](), strict=True):
                ops.check_agreement(f"{contest.title}: ours and {name}", result, expected, 0.05)
        seconds = machine.time({**runs}).seconds
        best = min(contest.rivals, key=seconds.__getitem__, default=None)
        rival = ("", "") if best is None else (f"{seconds[best] * 1e6:.0f}", f"{seconds[best] / seconds['ours']:.2f}x")
        peaks = [_peak_megabytes(runs[name], machine.device) if name else "" for name in ("ours", best)]
        name = best or "no rival here; it needs a GPU and flash-linear-attention"
        print(ROW(contest.title, f"{seconds['ours'] * 1e6:.0f}", *rival, f"{contest.aim:g}x", *peaks, name))
