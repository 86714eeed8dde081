"""The routing of tokens to experts and back, in float64."""

import torch

from fusedops import combine_routes, route_tokens
from support.inputs import FP32, randn
from support.oracles.bounds import assert_close, same_bits


def check_routing(x, logits, top_k, normalize):
    rows, weights, sizes, places = route_tokens(x, logits, top_k, normalize=normalize)
    chosen = [sorted(range(len(row)), key=lambda e, row=row: (-row[e], e))[:top_k] for row in logits.tolist()]
    routes = sorted((expert, token, i) for token, experts in enumerate(chosen) for i, expert in enumerate(experts))
    experts, tokens, ranks = torch.tensor(routes, dtype=torch.int64).view(-1, 3).T
    assert sizes.tolist() == experts.bincount(minlength=logits.shape[1]).tolist()
    assert places[tokens, ranks].tolist() == list(range(len(routes)))
    assert same_bits(rows, x[tokens])
    expected = logits.double().softmax(1)[tokens, experts]
    if normalize:
        expected /= torch.zeros(len(x), dtype=torch.float64).index_add(0, tokens, expected)[tokens]
    assert_close(weights, expected, FP32, error=2e-6)

    residual, results = randn(*x.shape), randn(*rows.shape, dtype=x.dtype)
    for given, weighted in ((None, results.double()), (weights, results.double() * weights[:, None])):
        total, magnitude = (f(residual.double()).index_add(0, tokens, f(weighted)) for f in (torch.clone, torch.abs))
        assert_close(combine_routes(residual, results, places, weights=given), total, FP32, magnitude)
