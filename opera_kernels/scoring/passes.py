"""Runs a packed tree through the model, a slice at a time.

In depth-first order, all that the later tokens need of the earlier ones is the path from the root to the next
token. So what is stored between passes is one sequence of keys and values, never longer than the longest branch.
"""

import itertools
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from opera_kernels.scoring.adapter import Adapter
from opera_kernels.scoring.attention import PassAttention, Store
from opera_kernels.scoring.branches import EMPTY, Ids, to_device
from opera_kernels.scoring.tree import Tree


class TreePasses:
    """Iterating runs the passes, and yields each one's values [1 or 2, rows] and its number of tokens."""

    def __init__(self, adapter: Adapter, tree: Tree, targets: Ids, budget: int, store: Store) -> None:
        self.adapter, self.tree, self.store = adapter, tree, store
        # Equal questions are asked once, so their answers tie exactly. This also sorts them by pass.
        questions, self.order = np.unique(tree.predictors * adapter.vocabulary + targets, return_inverse=True)
        self.predictors, self.targets = np.divmod(questions, adapter.vocabulary)
        self.tokens = len(tree.tokens) - tree.stored
        # Passes of equal size: a short last one would run at a small matmul's rate.
        self.bounds = np.linspace(tree.stored, len(tree.tokens), -(-self.tokens // budget) + 1).round().astype(int)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __iter__(self) -> Iterator[tuple[Tensor, int]]:
        tree, device = self.tree, self.adapter.device
        path = np.arange(tree.stored) if tree.stored else EMPTY
        for start, stop in itertools.pairwise(self.bounds.tolist()):
            ancestors = int(tree.positions[start])
            keys = np.concatenate([path[:ancestors], np.arange(start, stop)])
            kept = (tree.ends[keys] > stop).nonzero()[0]
            attention = PassAttention(
                self.store,
                ends_S=to_device((tree.ends[keys] - start + ancestors).astype(np.int32), device),
                positions_S=to_device(tree.positions[keys].astype(np.int32), device),
                kept=to_device(kept, device) if len(kept) else None,
            )
            asked = slice(*np.searchsorted(self.predictors, [start, stop]))
            rows = self.predictors[asked] - start
            yield self.adapter.packed(tree.tokens[start:stop], attention, rows, self.targets[asked]), stop - start
            path = keys[kept]
