"""The loss of each row of logits and its gradient, in two passes over the row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK, _WARPS = 4096, 8  # With 16 warps, some options spill registers.


@triton.jit
def _tanh(x):
    """The series keeps the digits of a small result, which the sigmoid's form would lose."""
    square = x * x
    series = x * (1 - square * (1 / 3 - square * (2 / 15 - square * (17 / 315))))
    return tl.where(square < 0.04, series, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def _load_logits(products, bias, classes, vocab, scale, softcap):
    logits = tl.load(products + classes, classes < vocab, 0.0).to(tl.float32)
    if bias is not None:
        logits += tl.load(bias + classes, classes < vocab, 0.0).to(tl.float32)
    logits *= scale
    if softcap is not None:
        logits = softcap * _tanh(logits / softcap)
    return logits


@triton.jit
def loss_and_gradient(
    products, products_stride, grads, grads_stride, bias, targets, factors, losses, ignore_index, vocab, smoothing,
    scale, softcap, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program has one token. Each of bias, factors, grads, smoothing and softcap may be None."""
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    products += row * products_stride
    target = tl.load(targets + row)
    if target == ignore_index:
        tl.store(losses + row, 0.0)
        if grads is not None:
            for begin in range(0, vocab, BLOCK):
                tl.store(grads + row * grads_stride + begin + lanes, 0.0, begin + lanes < vocab)
        return

    target = tl.minimum(tl.maximum(target, 0), vocab - 1).to(tl.int32)
    expected = _load_logits(products, bias, target, vocab, scale, softcap)
    # The maximum starts finite, so that a block whose logits are all -inf gives no NaN.
    top, total, logits_sum = -3e38, 0.0, 0.0
    for begin in range(0, vocab, BLOCK):
        logits, exists = _load_logits(products, bias, begin + lanes, vocab, scale, softcap), begin + lanes < vocab
        if smoothing is not None:
            logits_sum += tl.sum(tl.where(exists, logits, 0.0))
        logits = tl.where(exists, logits, -float("inf"))
        new_top = tl.maximum(top, tl.max(logits))
        top, total = new_top, total * tl.exp(top - new_top) + tl.sum(tl.exp(logits - new_top))
    own_share, even_share = 1.0, 0.0
    if smoothing is not None:
        own_share, even_share = 1 - smoothing, smoothing / vocab
        expected = own_share * expected + even_share * logits_sum
    tl.store(losses + row, top - expected + tl.log(total))

    if grads is not None:
        factor, inverse_total = scale if factors is None else scale * tl.load(factors + row), 1 / total
        for done in range(0, vocab, BLOCK):  # From the end, which is the likeliest to be in L2 still.
            classes = (vocab - 1) // BLOCK * BLOCK - done + lanes
            logits = _load_logits(products, bias, classes, vocab, scale, softcap)
            grad = tl.exp(logits - top) * inverse_total - tl.where(classes == target, own_share, 0.0) - even_share
            if softcap is not None:
                grad *= 1 - (logits / softcap) * (logits / softcap)
            tl.store(grads + row * grads_stride + classes, grad * factor, classes < vocab)


def launch(
    products: Tensor, grads: Tensor | None, losses: Tensor, bias: Tensor | None, targets: Tensor,
    factors: Tensor | None, ignore_index: int, smoothing: float, scale: float, softcap: float | None,
) -> None:  # fmt: skip
    """Fills `losses`, and `grads` with the gradient of `products`, each row times its factor. Those two may be one."""
    with torch.cuda.device(products.device):
        loss_and_gradient[(len(products),)](
            products, products.stride(0), grads, 0 if grads is None else grads.stride(0), bias, targets, factors,
            losses, ignore_index, products.shape[1], smoothing or None, scale, softcap, _BLOCK,
            num_warps=_WARPS, num_stages=1,
        )  # fmt: skip
