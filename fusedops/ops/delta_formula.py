"""The gated delta rule and its gradients in PyTorch's own ops, a token at a time. A state is fp32 `[HV, K, V]`."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

L2_NORM_EPS = 1e-6
_CHUNK = 32


class Tokens(NamedTuple):
    """In fp32, each with the heads of v."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor


def inverse_length(x: Tensor) -> Tensor:
    return (x.square().sum(-1, keepdim=True) + L2_NORM_EPS).rsqrt()


def prepared(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, normalizes: bool) -> Tokens:
    q, k = (x.float() * inverse_length(x.float()) if normalizes else x.float() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    return Tokens(q, k, v.float(), g.float(), beta.float())


def token_ranges(starts: Tensor, tokens: int) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise([0, *starts[1:].clamp(0, tokens).tolist()])))


def recall(state: Tensor, x: Tensor) -> Tensor:
    return (state * x[:, :, None]).sum(1)


def _outer(x: Tensor, y: Tensor) -> Tensor:
    return x[:, :, None] * y[:, None, :]


def step(state: Tensor, tokens: Tokens, at: int) -> Tensor:
    decayed = state * tokens.g[at].exp()[:, None, None]
    return decayed + _outer(tokens.k[at], tokens.beta[at][:, None] * (tokens.v[at] - recall(decayed, tokens.k[at])))


def backward(state: Tensor, state_grad: Tensor, tokens: Tokens, out_grads: Tensor, own: range, grads: Tokens) -> Tensor:
    """Fills `grads` for one sequence, and returns the gradient of its first state."""

    def states_through(first: Tensor, chunk: range) -> list[Tensor]:
        return list(itertools.accumulate(chunk, lambda before, at: step(before, tokens, at), initial=first))

    chunks = [own[i : i + _CHUNK] for i in range(0, len(own), _CHUNK)]
    firsts = list(
        itertools.accumulate(chunks[:-1], lambda first, chunk: states_through(first, chunk)[-1], initial=state)
    )
    for chunk, first in reversed(list(zip(chunks, firsts, strict=False))):
        for at, (before, after) in reversed(
            list(zip(chunk, itertools.pairwise(states_through(first, chunk)), strict=True))
        ):
            k, beta, decay = tokens.k[at], tokens.beta[at][:, None], tokens.g[at].exp()[:, None, None]
            decayed = before * decay
            error = tokens.v[at] - recall(decayed, k)
            state_grad = state_grad + _outer(tokens.q[at], out_grads[at])
            update_grad = recall(state_grad, k)
            grads.q[at] = recall(after.mT, out_grads[at])
            grads.v[at], grads.beta[at] = beta * update_grad, (update_grad * error).sum(1)
            grads.k[at] = recall(state_grad.mT, beta * error) - recall(decayed.mT, beta * update_grad)
            state_grad = state_grad - _outer(k, beta * update_grad)
            grads.g[at] = (state_grad * decayed).sum((1, 2))
            state_grad = state_grad * decay
    return state_grad


def store_gradients(results: Sequence[Tensor], grads: Tokens, q: Tensor, k: Tensor, normalizes: bool) -> None:
    """Takes the gradients back through `prepared`."""

    def of_keys(grad: Tensor, x: Tensor) -> Tensor:
        x = x.flatten(0, 1).float()
        grad = grad.unflatten(1, (x.shape[1], -1)).sum(2)
        unit = x * inverse_length(x)
        through_norm = (grad - unit * (grad * unit).sum(-1, keepdim=True)) * inverse_length(x)
        # Padding has no gradient, and may hold NaN.
        return through_norm.where(grad.ne(0).any(-1, keepdim=True), 0) if normalizes else grad

    for result, grad in zip(results, (of_keys(grads.q, q), of_keys(grads.k, k), *grads[2:]), strict=True):
        result.copy_(grad.view(result.shape))
