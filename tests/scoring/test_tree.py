"""Random trees: their packing against a brute-force trie, and their scores against plain forward passes."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

import opera_kernels as ok
from opera_kernels.scoring import Branch, score_branches
from opera_kernels.scoring.tree import build_tree
from tests.scoring.compare import assert_same_values, plain
from tests.tiny import tiny_model

MODEL = tiny_model("mistral", sliding_window=5)


def ids(low, high):
    # Three letters make duplicates, prefixes and references that run along a trunk common.
    return st.lists(st.integers(3, 5), min_size=low, max_size=high).map(lambda x: np.array(x, dtype=np.int64))


@st.composite
def branch_lists(draw):
    trunks = draw(st.lists(ids(1, 10), min_size=1, max_size=4))
    branches = []
    for _ in range(draw(st.integers(1, 8))):
        trunk = trunks[draw(st.integers(0, len(trunks) - 1))]
        branches.append(Branch(trunk, draw(st.integers(1, len(trunk))), draw(ids(1, 4)), draw(ids(0, 2))))
    return branches


def pairs(branches):
    return [([*b.trunk[: b.cut].tolist(), *b.bridge.tolist()], b.reference.tolist()) for b in branches]


def visible(tree, index):
    return [key for key in range(index + 1) if tree.ends[key] > index]


def test_the_documented_example():
    trunk, reference = np.arange(4), np.arange(10, 13)
    tree = build_tree([Branch(trunk, 2, reference), Branch(trunk, 4, reference)])
    assert tree.tokens.tolist() == [0, 1, 2, 3, 10, 11, 10, 11]
    assert tree.positions.tolist() == [0, 1, 2, 3, 4, 5, 2, 3]
    assert tree.ends.tolist() == [8, 8, 6, 6, 6, 6, 8, 8]
    assert tree.predictors.tolist() == [1, 6, 7, 3, 4, 5]


@given(branch_lists())
def test_each_distinct_prefix_is_packed_once_and_sees_its_own_path(branches):
    tree = build_tree(branches)
    paths = [tuple(tree.tokens[visible(tree, index)]) for index in range(len(tree.tokens))]
    prefixes = {tuple(b.joined()[:stop]) for b in branches for stop in range(1, b.length)}
    assert sorted(paths) == sorted(prefixes)
    assert tree.positions.tolist() == [len(path) - 1 for path in paths]
    asked = [tuple(b.joined()[:stop]) for b in branches for stop in range(b.length - len(b.reference), b.length)]
    assert [paths[index] for index in tree.predictors] == asked


@given(branch_lists(), st.integers(1, 30))
@torch.no_grad()
def test_any_budget_gives_plain_scores(branches, budget):
    assert_same_values(score_branches(MODEL, branches, max_tokens=budget).logprobs, plain(MODEL, pairs(branches)))


@given(branch_lists(), ids(1, 10), st.booleans(), st.integers(1, 12))
@torch.no_grad()
def test_a_cache_serves_whatever_prefix_a_trunk_shares_with_it(branches, other, related, budget):
    cache = ok.PrefixCache(MODEL, max_tokens=budget).extend(branches[0].trunk if related else other)
    assert_same_values(cache.score_branches(branches).logprobs, plain(MODEL, pairs(branches)))


@given(branch_lists(), st.integers(1, 12), st.randoms())
@torch.no_grad()
def test_copies_tie_exactly_in_any_order(branches, budget, random):
    doubled = pairs(branches) + pairs(branches)
    order = random.sample(range(len(doubled)), len(doubled))
    contexts, references = zip(*(doubled[index] for index in order), strict=True)
    sums = ok.ref_logprob(MODEL, contexts, references, max_tokens=budget)[np.argsort(order)]
    assert torch.equal(*sums.chunk(2))


@torch.no_grad()
def test_a_trunk_is_computed_once_however_many_passes_its_branches_take(model):
    trunk, reference, passes = np.arange(10, 110), np.arange(200, 211), []
    model.model.embed_tokens.register_forward_hook(lambda _, inputs, __: passes.append(inputs[0].numel()))
    reports = []
    branches = [Branch(trunk, cut, reference) for cut in range(10, 101, 10)]
    scores = score_branches(model, branches, max_tokens=32, progress=lambda *report: reports.append(report))
    assert scores.tokens == sum(passes) == 100 + 10 * 10
    assert max(passes) <= 32
    assert reports == [(done, 200) for done in np.cumsum(passes)]


def test_a_staircase_of_thousands_of_chains_needs_no_recursion():
    trunks = [np.array([1] * step + [2, 3]) for step in range(1, 1200)]
    tree = build_tree([Branch(trunk, len(trunk), np.array([4])) for trunk in trunks])
    assert len(tree.tokens) == 3 * len(trunks)
