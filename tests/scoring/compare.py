"""A small tree with every awkward feature, and comparisons with plain forward passes."""

import torch

import opera_kernels as ok
from tests.tiny import plain_logprobs

TRUNK = [1, 17, 33, 9, 250, 61, 7, 88, 140, 12, 45, 301]
# Cuts of one trunk, a duplicate, a reference that continues the trunk, one-token references and a second root.
PAIRS = [
    (TRUNK[:3], [5, 6, 7]),
    (TRUNK, [5, 6, 7]),
    (TRUNK[:4], [5, 6, 7, 8, 9, 10, 11]),
    (TRUNK[:9], [5]),
    (TRUNK[:3], [5, 6, 7]),
    (TRUNK[:2], [33, 9, 250, 4]),
    ([*TRUNK[:5], 99, 98], [5, 6]),
    ([40], [41, 42]),
]
CONTEXTS, REFERENCES = (list(items) for items in zip(*PAIRS, strict=True))


def ours(model, pairs=PAIRS, **options):
    contexts, references = [context for context, _ in pairs], [reference for _, reference in pairs]
    return torch.cat(ok.ref_logprob(model, contexts, references, reduction="none", **options))


def plain(model, pairs=PAIRS, **options):
    return torch.cat([plain_logprobs(model, *pair, **options) for pair in pairs])


def assert_same_values(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def gradients(model, logprobs):
    """Every parameter's gradient, under upstream gradients that differ from token to token."""
    model.zero_grad()
    logprobs.backward(torch.linspace(-1, 2, len(logprobs), device=logprobs.device))
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def assert_same_gradients(actual, expected):
    assert expected
    scale = max(gradient.abs().max().item() for gradient in expected.values())
    torch.testing.assert_close(actual, expected, atol=2e-5 * scale, rtol=0)


def assert_matches_plain(model, pairs=PAIRS):
    """Values in one pass and in several, and gradients."""
    actual, expected = ours(model, pairs), plain(model, pairs)
    assert_same_values(actual, expected)
    assert_same_gradients(gradients(model, actual), gradients(model, expected))
    with torch.no_grad():
        assert_same_values(ours(model, pairs, max_tokens=5), expected)
