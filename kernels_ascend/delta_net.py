"""The private ops of Qwen3.5's layers: the delta rule's kernel, with PyTorch's own ops around it."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from torch.nn.functional import silu

from fusedops.ops.delta_net import DeltaNetArguments

from .delta_rule import Rule
from .device import Unit, kernel, launch
from .tiles import const, i64, load_index, load_run, store_run

CHANNELS = const(2048)


@kernel
def _save_windows(tasks: i64, state, inputs, places, writes, slots: i64, history: i64, channels: i64):
    """Saves each token's convolution window, and skips negative slots without waiting for the device."""
    for token in range(tl.program_id(0), tasks, tl.num_programs(0)):
        slot = load_index(writes + token, -1, slots - 1)
        if slot >= 0:
            for age in range(history):
                source = inputs + tl.load(places + token * (history + 1) + 1 + age) * channels
                for first in range(0, channels, CHANNELS):
                    values = load_run(source + first, channels - first, CHANNELS)
                    store_run(state + (slot * history + age) * channels + first, channels - first, values)


def causal_conv(
    out: Tensor, state: Tensor, x: Tensor, weight: Tensor, q_starts: Tensor | None, reads: Tensor, writes: Tensor
) -> None:
    (tokens, channels), history, rows = x.shape, state.shape[1], len(reads)
    if rows == 0:
        out.zero_()
        return
    token = torch.arange(tokens, device=x.device)
    starts = torch.arange(rows + 1, device=x.device) if q_starts is None else q_starts.long()
    row = (token[:, None] >= starts[1:-1]).sum(1)
    # The inputs are the tokens, and then each row's earlier ones.
    earlier = state.index_select(0, reads.clamp_min(0)).masked_fill_(reads[:, None, None] < 0, 0)
    inputs = torch.cat([x, earlier.flatten(0, 1)])
    own = token[:, None] + torch.arange(-history, 1, device=x.device)
    first = starts[row, None]
    places = torch.where(own >= first, own, tokens + (row[:, None] + 1) * history + own - first)
    sums = sum(inputs.index_select(0, places[:, tap]) * weight[tap] for tap in range(history + 1))
    out.copy_(silu(torch.as_tensor(sums))).masked_fill_(token[:, None] >= starts[-1], 0)
    launch(
        _save_windows,
        Unit.VECTOR,
        tokens if history else 0,
        state,
        inputs,
        places,
        writes.contiguous(),
        len(state),
        history,
        channels,
    )


def delta_net(out: Tensor, *args: Any) -> None:
    net = DeltaNetArguments(*args)
    inputs, scale = net.rule_inputs(), net.state.shape[2] ** -0.5
    outputs = out.new_empty(inputs[2].shape, dtype=torch.float32)
    Rule(*inputs, scale, True, len(net.reads), net.q_starts, net.reads, net.writes).run(outputs, net.state, net.state)
    out.copy_(net.gated_norm(outputs))


def sigmoid_gate(out: Tensor, x: Tensor, gate: Tensor) -> None:
    out.copy_(x * gate.sigmoid())
