"""What is particular to tree attention in csrc/: the division of work among threads, and the binding's checks."""

import re
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from opera_kernels import _C
from opera_kernels.ops.backends import use_backend
from opera_kernels.ops.tree_attention import Options, tree_attention
from tests.ops.trees import assert_matches, ends_of, heads, results, trunk_and_branches


@pytest.fixture(autouse=True)
def native():
    torch.manual_seed(0)
    with use_backend("native"):
        yield


def threads(count):
    return mock.patch("torch.get_num_threads", lambda: count)


@settings(max_examples=30)
@given(
    chains=st.lists(st.tuples(st.integers(0, 300), st.integers(1, 150)), min_size=1, max_size=8),
    stored=st.floats(0, 0.99),
    window=st.none() | st.integers(1, 200),
    group=st.integers(1, 4),
    count=st.integers(1, 5),
)
def test_trees_of_many_blocks_on_any_number_of_threads(chains, stored, window, group, count):
    ends = ends_of(chains)
    inputs = heads(len(ends) - int(stored * len(ends)), len(ends), 2 * group, 2, size=8)
    with threads(count):
        assert_matches(*inputs, ends, window=window)


def test_results_repeat_bit_for_bit():
    inputs, ends = heads(700, 700, 3, 1), trunk_and_branches(400, cuts=[400, 300, 7], length=100)
    with threads(3):
        first, *others = (results(tree_attention, *inputs, ends) for _ in range(3))
    torch.testing.assert_close(others, [first] * 2, rtol=0, atol=0)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"query": torch.zeros(6, 4, 16)}, "T <= S"),
        ({"value": torch.zeros(4, 2, 16)}, "value of shape [5, 2, 16], got [4, 2, 16]"),
        ({"key": torch.zeros(5, 2, 16).half()}, "key in torch.float32, got torch.float16"),
        ({"key": torch.zeros(5, 2, 1).expand(5, 2, 16)}, "key with contiguous heads"),
        ({"options": Options(ends_of([(0, 4)]), None, None, 0, 1.0, 0.0)}, "ends of shape [5], got [4]"),
        ({"lse": torch.zeros(3, 2)}, "lse of shape [3, 4], got [3, 2]"),
        ({"dkey": torch.zeros(0, 5, 2, 16)}, "dkey of shape [1, 5, 2, 16], got [0, 5, 2, 16]"),
    ],
)
def test_the_binding_refuses_what_would_reach_outside_a_tensor(change, message):
    query, key, value = heads(3, 5)
    good = {"query": query, "key": key, "value": value, "options": Options(ends_of([(0, 5)]), None, None, 0, 1.0, 0.0)}
    good |= {"out": query, "lse": torch.zeros(3, 4), "dout": query, "dquery": query.clone()}
    good |= {"dkey": torch.zeros(1, 5, 2, 16), "dvalue": torch.zeros(1, 5, 2, 16), "delta": torch.zeros(3, 4)}
    with pytest.raises(ValueError, match=re.escape(message)):
        _C.tree_attention_backward(*(good | change).values(), 1)
