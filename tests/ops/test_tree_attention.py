"""Tree attention on every backend, against its definition in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from opera_kernels.ops.tree_attention import tree_attention
from opera_kernels.reference.tree_attention import tree_attention as reference
from tests.ops.conftest import PLACES
from tests.ops.trees import assert_matches, ends_of, heads, results, trunk_and_branches

# The native kernels are for the CPU alone. Triton's float32 tiles are the same on every chip.
with_all_tiles = pytest.mark.parametrize("device", [place for place in PLACES if place != "cuda-native"], indirect=True)
everywhere = pytest.mark.parametrize(
    "device", [place for place in with_all_tiles.args[1] if not place.endswith("64KiB")], indirect=True
)


@everywhere
def test_equal_scores_average_a_token_and_its_ancestors(device):
    ends = torch.tensor([5, 5, 4, 4, 5], dtype=torch.int32)
    value = torch.tensor([1.0, 3, 8, 4, 20]).view(5, 1, 1)
    zeros = torch.zeros_like(value)

    def attend(**options):
        return tree_attention(zeros, zeros, value, ends, **options).flatten().tolist()

    assert attend() == pytest.approx([1, 2, 4, 4, 8])
    # The last token is at position 2, so its window reaches token 1, three places before it in the packing.
    assert attend(window=2) == pytest.approx([1, 2, 5.5, 6, 11.5])
    assert attend(sinks=torch.zeros(1)) == pytest.approx([1 / 2, 4 / 3, 3, 16 / 5, 6])


def test_the_definition_is_causal_attention_along_each_path():
    ends = trunk_and_branches(9, cuts=[9, 4], length=3)
    query, key, value = heads(15, 15, dtype=torch.float64)
    out = reference(query, key, value, ends)
    for path in [*range(12)], [0, 1, 2, 3, 12, 13, 14]:
        alone = (x[path].transpose(0, 1) for x in (query, key, value))
        expected = torch.nn.functional.scaled_dot_product_attention(*alone, is_causal=True, enable_gqa=True)
        torch.testing.assert_close(out[path], expected.transpose(0, 1))


@everywhere
@pytest.mark.parametrize("size", [1, 7, 64, 80, 96, 128, 256])
def test_head_sizes(device, size):
    ends = trunk_and_branches(37, cuts=[37, 20], length=9)
    assert_matches(*heads(23, 55, 2, 1, size), ends)


@everywhere
@pytest.mark.parametrize("query_heads, key_heads", [(1, 1), (3, 3), (6, 2), (7, 1), (71, 1)])
def test_grouped_queries(device, query_heads, key_heads):
    ends = trunk_and_branches(40, cuts=[33], length=3)
    assert_matches(*heads(5, 43, query_heads, key_heads), ends)


@everywhere
@pytest.mark.parametrize(
    "options",
    [{}, {"window": 1}, {"window": 70}, {"window": 2**40}, {"softcap": 2.0, "scale": 0.7}, {"softcap": 1e4}],
    ids=str,
)
def test_options_over_several_tiles(device, options):
    ends = trunk_and_branches(150, cuts=[150, 131, 64], length=30)
    assert_matches(*heads(110, 240, 2, 1), ends, **options)


@everywhere
def test_sinks_with_every_other_option(device):
    ends = trunk_and_branches(20, cuts=[20, 3], length=5)
    sinks = torch.tensor([0.5, -2, 60, -torch.inf])
    assert_matches(*heads(30, 30), ends, sinks=sinks, window=4, softcap=3.0, scale=0.5)


@everywhere
@settings(max_examples=8)
@given(data=st.data())
def test_random_forests(device, data):
    chains = data.draw(st.lists(st.tuples(st.integers(0, 90), st.integers(1, 45)), min_size=1, max_size=6))
    ends = ends_of(chains)
    # A pass may stop inside a subtree, which leaves ends beyond the last key.
    ends = ends[: len(ends) - data.draw(st.integers(0, len(ends) // 4))]
    queries = len(ends) - data.draw(st.integers(0, len(ends) - 1))
    assert_matches(*heads(queries, len(ends), 2, 1), ends, window=data.draw(st.none() | st.integers(1, 50)))


@everywhere
@pytest.mark.parametrize("window", [None, 5, 2**31 - 1])
def test_any_integers_in_the_layout_follow_the_rule(device, window):
    ends, positions = torch.randint(-20, 90, (2, 70), dtype=torch.int32)
    ends[[0, 66]], positions[[30, 60]] = 2**31 - 1, 2**31 - 1
    ends[[5, 69]], positions[[0, 61]] = -(2**31), -(2**31)
    assert_matches(*heads(50, 70, 2, 1), ends, positions=positions, window=window)


@everywhere
def test_a_query_that_sees_nothing_gives_zeros(device):
    for tensor in results(tree_attention, *heads(3, 5), torch.zeros(5, dtype=torch.int32)):
        assert not tensor.any()


@everywhere
def test_scores_that_overflow_exp(device):
    query, key, value = heads(4, 70, 1, 1)
    # Whole numbers keep the scores exact. They run to thousands, and all of the first query's are far below zero.
    query, key = (query * 30).round(), (key * 30).round().abs()
    query[0] = -query[0].abs()
    out, *gradients = results(tree_attention, query, key, value, ends_of([(0, 70)]))
    torch.testing.assert_close(out, reference(query, key, value, ends_of([(0, 70)])))
    assert all(gradient.isfinite().all() for gradient in gradients)


@with_all_tiles
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_accurate_as_plain_attention(device, dtype):
    ends = trunk_and_branches(140, cuts=[140, 50], length=20)
    inputs, sinks = heads(90, 180, 2, 1, 32, dtype=dtype), torch.randn(2, dtype=dtype)
    exact = results(reference, *(x.double() for x in inputs), ends, sinks=sinks.double())
    ours, plain = (results(attend, *inputs, ends, sinks=sinks) for attend in (tree_attention, reference))
    assert [x.dtype for x in ours] == [dtype] * 5
    for mine, theirs, truth in zip(ours[:4], plain, exact, strict=False):
        assert (mine - truth).norm() <= (theirs - truth).norm()


@everywhere
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        lambda x: x.permute(2, 1, 0).contiguous().permute(2, 1, 0),
        lambda x: torch.nn.functional.pad(x, (1, 2, 1, 1, 1, 1), value=torch.nan)[1:-1, 1:-1, 1:-2],
        lambda x: x[:, :1].expand(x.shape),
    ],
    ids=["heads first", "elements first", "amid NaN", "expanded"],
)
def test_strides(device, view):
    ends = trunk_and_branches(9, cuts=[4], length=4).repeat_interleave(2)[::2]
    positions, sinks = torch.arange(26, dtype=torch.int32)[::2], torch.randn(8)[::2]
    inputs = (view(x) for x in heads(11, 13, size=12))
    assert_matches(*inputs, ends, positions=positions, window=15, sinks=sinks)


@everywhere
def test_offsets_past_2_to_the_31(device):
    inputs, ends = heads(3, 3, 1, 1, dtype=torch.float16), ends_of([(0, 3)])
    memory = torch.empty(2**31 + 64, dtype=torch.float16)  # On the CPU, only the pages that are written take memory.
    spread = [memory.as_strided((3, 1, 16), (2**30, 16, 1), 16 * i).copy_(x) for i, x in enumerate(inputs)]
    torch.testing.assert_close(results(tree_attention, *spread, ends), results(tree_attention, *inputs, ends))


@everywhere
def test_backward_from_a_plain_sum(device):
    inputs, ends = [x.requires_grad_() for x in heads(6, 9)], ends_of([(0, 9)])
    ours, expected = (torch.autograd.grad(f(*inputs, ends).sum(), inputs) for f in (tree_attention, reference))
    torch.testing.assert_close(ours, expected)


@everywhere
@pytest.mark.parametrize("tokens", [0, 4])
def test_no_queries(device, tokens):
    out, _, dkey, dvalue = results(tree_attention, *heads(0, tokens), torch.full((tokens,), 9).int(), window=2)
    assert out.shape == (0, 4, 16)
    torch.testing.assert_close([dkey, dvalue], [torch.zeros(tokens, 2, 16)] * 2)


@everywhere
def test_autocast_computes_in_its_dtype_and_returns_gradients_in_the_inputs(device):
    (query, key, value), ends = heads(6, 9), ends_of([(0, 9)])
    expected = results(tree_attention, query.half(), key.half(), value.half(), ends)
    with torch.autocast(device, torch.float16):
        got = results(tree_attention, query, key, value.half(), ends)
    assert [x.dtype for x in got] == [torch.float16, torch.float32, torch.float32, torch.float16]
    torch.testing.assert_close(got, expected, rtol=0, atol=0, check_dtype=False)
