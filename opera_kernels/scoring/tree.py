"""Merges branches into a prefix tree, packed depth first so that each distinct prefix token stands once.

The trunk `abcd` with the reference `xyz` after `ab` and after `abcd` packs as below. No `z` is packed, since
nothing is predicted from it.

    index      0 1 2 3 4 5 6 7
    tokens     a b c d x y x y
    positions  0 1 2 3 4 5 2 3
    ends       8 8 6 6 6 6 8 8      one past the token's last descendant
    predictors 1 6 7, 3 4 5         the tokens whose output predicts x, y and z in each branch
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from opera_kernels.scoring.branches import EMPTY, Branch, Ids


@dataclass(frozen=True)
class Tree:
    tokens: Ids
    positions: Ids
    ends: Ids
    stored: int
    """The keys and values of this many leading tokens exist already."""
    predictors: Ids
    """For every reference token, one branch after another, the index of the token before it."""


@dataclass(eq=False, slots=True)
class _Chain:
    """A run of tokens, each the child of the one before it."""

    tokens: Ids
    first_position: int
    children: dict[tuple[int, int], "_Chain"] = field(default_factory=dict)
    """Chains that leave this one, by their first position and first token."""
    offset: int = 0
    """Packed index minus position, set by `_pack`."""


# The chains that a sequence runs through, each with the positions that it takes there.
_Path = list[tuple[_Chain, int, int]]


def build_tree(branches: Sequence[Branch], stored: Ids = EMPTY) -> Tree:
    """The tree of `branches`, grown from the `stored` tokens wherever a trunk begins with some of them."""
    root = _Chain(stored, 0)
    # A context's last token goes with the reference. Its output is needed, which a stored token no longer has.
    stems: dict[int, Ids] = {}
    for trunk, cut, _, _ in sorted(branches, key=lambda branch: -branch.cut):
        stems.setdefault(id(trunk), trunk[: cut - 1])
    # The longest go in first and stay in one piece, so a token's ancestors are a few long ranges of keys.
    paths = {key: _insert(root, 0, stem) for key, stem in stems.items()}

    tails = []
    for trunk, cut, reference, bridge in branches:
        chain = next(chain for chain, _, stop in paths[id(trunk)] if stop >= cut - 1)
        tail = np.concatenate([trunk[cut - 1 : cut], bridge, reference[:-1]])
        tails.append(_insert(chain, cut - 1, tail, follow=chain is not root))

    tokens, positions, ends = _pack(root)
    predictors = [
        chain.offset + np.arange(max(start, branch.cut - 1 + len(branch.bridge)), stop)
        for branch, tail_path in zip(branches, tails, strict=True)
        for chain, start, stop in tail_path
    ]
    return Tree(tokens, positions, ends, len(stored), np.concatenate([EMPTY, *predictors]))


def build_extension(stored: Ids, added: Ids) -> Tree:
    """One chain whose every token has descendants still to come, so that all its keys and values are kept."""
    tokens = np.concatenate([stored, added])
    return Tree(tokens, np.arange(len(tokens)), np.full_like(tokens, len(tokens) + 1), len(stored), EMPTY)


def _insert(chain: _Chain, position: int, tokens: Ids, *, follow: bool = True) -> _Path:
    """Add `tokens` from `position` of `chain` on. Without `follow`, they share no token of that chain itself."""
    path = []
    while True:
        shared = _shared_length(chain.tokens[position - chain.first_position :], tokens) if follow else 0
        path.append((chain, position, position + shared))
        position, tokens, follow = position + shared, tokens[shared:], True
        if not len(tokens):
            return path
        chain = chain.children.setdefault((position, int(tokens[0])), _Chain(tokens, position))


def _shared_length(left: Ids, right: Ids) -> int:
    length = min(len(left), len(right))
    differences = (left[:length] != right[:length]).nonzero()[0]
    return int(differences[0]) if len(differences) else length


def _pack(root: _Chain) -> tuple[Ids, Ids, Ids]:
    """Lay each chain out whole, then its children from the deepest to the shallowest."""
    order, stack, size = [], [root], 0
    while stack:
        chain = stack.pop()
        chain.offset = size - chain.first_position
        size += len(chain.tokens)
        children = sorted(chain.children.values(), key=lambda child: -child.first_position)
        order.append((chain, children))
        stack += reversed(children)

    ends = np.empty(size, dtype=np.int64)
    subtree_end: dict[_Chain, int] = {}
    for chain, children in reversed(order):
        start = chain.offset + chain.first_position
        stop = end = start + len(chain.tokens)
        # Walking up the chain, each child that leaves it adds its subtree to the descendants of the tokens above.
        for child in children:
            fork = chain.offset + child.first_position
            ends[fork:stop] = end
            stop, end = fork, subtree_end[child]
        ends[start:stop] = subtree_end[chain] = end

    tokens = np.concatenate([chain.tokens for chain, _ in order])
    offsets = np.repeat([chain.offset for chain, _ in order], [len(chain.tokens) for chain, _ in order])
    return tokens, np.arange(size) - offsets, ends
