"""`flash_attention` through the vendor's flash kernel for packed sequences, forward and backward.

The kernel takes grouped heads and a window itself. Tensors are `[B, S, H, D]`, and the log-sum-exp is `[B, S, H]`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Arguments(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    mask: None
    cu_seqlens: Tensor | None
    causal: bool
    window: int | None
    scale: float
    max_seqlen: int | None


def can_serve(q: Tensor, queries: int, keys: int, has_sinks: bool, scale: float) -> bool:
    """For heads that are a multiple of 8 wide. A compiler can trace this."""
    if not (q.is_cuda and q.dtype != torch.float32 and 0 < queries <= keys and scale > 0):
        return False
    # AMD's library may align a window with the first key, and the layout of its log-sum-exp varies between releases.
    if torch.version.hip and (has_sinks or queries != keys):
        return False
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_properties(q.device).major >= 8


def _packed(x: Tensor) -> Tensor:
    """Returns `[B S, H, D]`. The kernel takes any strides that keep its 16-byte loads aligned."""
    x = x.flatten(0, 1)
    is_aligned = x.stride(2) == 1 and all(step % 8 == 0 for step in (x.storage_offset(), *x.stride()[:2]))
    return x if is_aligned else x.clone(memory_format=torch.contiguous_format)


class _Call:
    """The library's arguments, which are the same in both directions."""

    def __init__(self, args: Arguments) -> None:
        (batch, queries), keys = args.q.shape[:2], args.k.shape[1]
        self.tensors, self.is_padding = tuple(map(_packed, args[:3])), None
        if args.cu_seqlens is None:
            starts = [
                torch.arange(0, (batch + 1) * length, length, dtype=torch.int32, device=args.q.device)
                for length in (queries, keys)
            ]
        else:  # Bad offsets must not take the library outside the tensors.
            starts = [pad(args.cu_seqlens[1:].clamp(0, keys).cummax(0).values.int(), (1, 0))] * 2
            self.is_padding = (torch.arange(keys, device=args.q.device) >= starts[0][-1])[:, None, None]
            queries = keys = min(keys, args.max_seqlen or keys)
        # Told of a single query, the library would swap the heads into its place, and the log-sum-exp with them.
        self.sizes = *starts, max(queries, 2), keys, 0.0, args.causal
        self.options: dict[str, Any] = {"scale": args.scale}
        if args.window is not None and args.window < keys:
            reach = args.window - 1
            self.options |= {"window_size_left": reach, "window_size_right": 0 if args.causal else reach}

    def attend(self) -> tuple[Tensor, ...]:
        """Returns the result, the log-sum-exp and the two tensors of dropout's state."""
        return torch.ops.aten._flash_attention_forward(*self.tensors, *self.sizes, False, **self.options)[:4]

    def finished(self, result: Tensor, like: Tensor) -> Tensor:
        """The library writes nothing for the tokens past the last sequence."""
        result = result if self.is_padding is None else result.masked_fill_(self.is_padding, 0)
        return result.contiguous().view(like.shape)


def forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = _Call(args := Arguments(*arguments))
    out, lse, *_ = call.attend()
    if torch.version.hip:
        return call.finished(out, args.q), args.q.new_zeros(args.q.shape[:3], dtype=torch.float32)
    lse = lse.T[:, :, None]
    if args.sinks is not None:
        # A sink takes its share of the softmax and adds no value. Given the result and the log-sum-exp with the sink in
        # them, the library's backward pass is exact.
        sinks = args.sinks[:, None]
        out, lse = out.mul_((lse - sinks).sigmoid()), torch.logaddexp(lse, sinks)
    return call.finished(out, args.q), call.finished(lse, args.q[..., 0])


def backward(grad: Tensor, out: Tensor, lse: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    call = _Call(args := Arguments(*arguments))
    if torch.version.hip:  # Only the library knows the layout of its log-sum-exp, so it computes that again.
        _, lse, *dropout_state = call.attend()
    else:
        lse, dropout_state = lse.flatten(0, 1).T.contiguous(), [lse.new_empty(2, dtype=torch.uint64)] * 2
    grads = torch.ops.aten._flash_attention_backward(
        _packed(grad), *call.tensors, _packed(out), lse, *call.sizes, *dropout_state, **call.options
    )
    return tuple(map(call.finished, grads, args[:3]))
