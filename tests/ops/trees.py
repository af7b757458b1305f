"""Layouts, inputs and comparisons for the tests of tree attention."""

import torch

from opera_kernels.ops.tree_attention import tree_attention
from opera_kernels.reference.tree_attention import tree_attention as reference


def ends_of(chains):
    """Each chain (depth, length) hangs below the first `depth` tokens of the path to the token packed before it."""
    ends, path = [], []
    for depth, length in chains:
        path = path[:depth] + list(range(len(ends), len(ends) + length))
        ends += [0] * length
        for token in path:
            ends[token] = len(ends)
    return torch.tensor(ends, dtype=torch.int32)


def trunk_and_branches(trunk, cuts, length):
    return ends_of([(0, trunk), *((cut, length) for cut in cuts)])


def heads(queries, tokens, query_heads=4, key_heads=2, size=16, dtype=torch.float32):
    """Random query, key and value."""
    shapes = [(queries, query_heads), (tokens, key_heads), (tokens, key_heads)]
    return [torch.randn(*shape, size, dtype=dtype) for shape in shapes]


def results(attend, query, key, value, ends, sinks=None, **options):
    """The output and the gradients, under uneven upstream weights that every dtype holds exactly."""
    leaves = [x.detach().requires_grad_() for x in (query, key, value, sinks) if x is not None]
    out = attend(*leaves[:3], ends, sinks=None if sinks is None else leaves[3], **options)
    dout = (torch.arange(out.numel()).square() % 31 - 15).view(out.shape) / 16
    return [out, *torch.autograd.grad(out, leaves, dout.to(out.dtype))]


def assert_matches(query, key, value, ends, attend=tree_attention, **options):
    expected = results(reference, query.double(), key.double(), value.double(), ends, **options)
    got = results(attend, query, key, value, ends, **options)
    torch.testing.assert_close(got, [x.float() for x in expected], rtol=1e-5, atol=1e-5)
