"""`linear_cross_entropy` as the vendor's three GEMMs around one Triton kernel.

`args` and `results` are the `Arguments` and `Results` of ops/cross_entropy.py, which also has the table.
"""

from typing import Any

import torch
from torch import Tensor

from fusedops.gpu import triton, vendor
from fusedops.sizes import ceil_div, round_up

# Each chunk reads and writes the weight's fp32 gradient. With 2,048 tokens, that takes less time than the GEMM does.
_MOST_TOKENS = 2048
_MOST_SCRATCH_BYTES = 2 << 30
_TILE_ROWS = 128


def accepts(x: Tensor, args: Any, *_: Any) -> bool:
    can_accumulate = vendor.ADDS_TO_FP32 or x.dtype == torch.float32 or not args.wants_weight
    return x.numel() > 0 and args.vocab > 0 and can_accumulate and triton.is_available()


def _chunk_size(tokens: int, bytes_per_token: int) -> int:
    """Chunks are about equal, so that the last is not a small one."""
    most = min(max(_MOST_SCRATCH_BYTES // bytes_per_token // _TILE_ROWS, 1) * _TILE_ROWS, _MOST_TOKENS)
    return min(round_up(ceil_div(tokens, ceil_div(tokens, most)), _TILE_ROWS), tokens)


def _multiply(out: Tensor, left: Tensor, right: Tensor, *, accumulates: bool = False) -> None:
    """`out` is fp32, or has the dtype of the operands."""
    if left.dtype == torch.float32:
        out.addmm_(left, right, beta=int(accumulates))
    else:
        vendor.product(out, left, right.T, out if accumulates else None)


def compute(x: Tensor, args: Any, results: Any, loss_grad: Tensor | None) -> Tensor:
    """Fills the gradients in `results`, and returns each token's loss."""
    from fusedops.gpu.triton import cross_entropy as kernel

    (tokens, _), vocab, weight = x.shape, args.vocab, args.operands.of_weight
    # Products that have the dtype of x are overwritten with their gradient.
    products_dtype = x.dtype if args.round_logits else torch.float32
    has_own_grads = args.wants_gradients and products_dtype != x.dtype
    step = _chunk_size(tokens, vocab * (products_dtype.itemsize + has_own_grads * x.element_size()))
    targets, losses = args.target.contiguous(), x.new_empty(tokens, dtype=torch.float32)
    bias = None if args.bias is None else args.bias.contiguous()
    factors = None if loss_grad is None else loss_grad.float().contiguous()
    # An ignored token's gradient is zero, but zero times a NaN in its row of x would still reach the weight's.
    x = x.masked_fill((targets == args.ignore_index)[:, None], 0) if args.wants_weight else x

    def scratch(dtype: torch.dtype) -> Tensor:
        """Its rows are aligned, whatever the size of the vocabulary."""
        return x.new_empty(step, round_up(vocab, 16), dtype=dtype)[:, :vocab]

    all_products = None if args.format else scratch(products_dtype)
    all_grads = scratch(x.dtype) if has_own_grads else None

    def add_chunk(chunk: slice) -> None:
        rows = x[chunk]
        if all_products is None:
            products = torch.ops.fusedops.preshuffle_gemm(products_dtype, rows, None, None, *weight)
        else:
            _multiply(products := all_products[: len(rows)], rows, args.weight.T)
        grads = products if args.wants_gradients else None
        grads = grads if all_grads is None else all_grads[: len(rows)]
        kernel.launch(
            products, grads, losses[chunk], bias, targets[chunk], None if factors is None else factors[chunk],
            args.ignore_index, args.label_smoothing, args.logit_scale, args.softcap,
        )  # fmt: skip
        if grads is None:
            return
        if args.wants_x and args.format:
            results.x_grad[chunk].copy_(torch.ops.fusedops_composed.input_grad(grads, None, 0, *weight))
        elif args.wants_x:
            _multiply(results.x_grad[chunk], grads, args.weight)
        if args.wants_weight:
            _multiply(results.weight_grad, grads.T, rows, accumulates=chunk.start > 0)
        if args.wants_bias:
            results.bias_grad.add_(grads.sum(0, dtype=torch.float32))

    results.bias_grad.zero_()
    for begin in range(0, tokens, step):
        add_chunk(slice(begin, begin + step))
    return losses
