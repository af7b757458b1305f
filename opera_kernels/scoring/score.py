"""Scores branches: through the prefix tree where the model allows it, and with plain passes otherwise."""

import itertools
import math
import numbers
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from opera_kernels.scoring.adapter import Adapter
from opera_kernels.scoring.attention import Store
from opera_kernels.scoring.branches import EMPTY, Branch, BranchScores, Ids, check_branches, to_device
from opera_kernels.scoring.budget import default_budget
from opera_kernels.scoring.distributed import agreed_passes, synchronised_only_if
from opera_kernels.scoring.models import max_positions
from opera_kernels.scoring.passes import TreePasses
from opera_kernels.scoring.plain import PlainPasses
from opera_kernels.scoring.tree import build_tree

Progress = Callable[[int, int], None]

_DUMMY = Branch(np.zeros(1, dtype=np.int64), 1, np.zeros(1, dtype=np.int64))
_WARNED: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def score_branches(
    model: nn.Module,
    branches: Sequence[Branch],
    *,
    temperature: float = 1.0,
    max_tokens: int | None = None,
    entropy: bool = False,
    progress: Progress | None = None,
) -> BranchScores:
    """The log-probability of every branch's reference tokens, with each shared prefix computed once.

    It follows the grad mode. Equal branches get equal bits. `progress(tokens done, tokens in all)` is called after
    each pass. On a sharded model every rank must make the call, even with no branches.
    """
    adapter = Adapter(model, temperature=temperature, entropy=entropy)
    return score_after(EMPTY, {}, adapter, branches, max_tokens, progress)


def score_after(
    stored: Ids,
    store: Store,
    adapter: Adapter,
    branches: Sequence[Branch],
    max_tokens: int | None,
    progress: Progress | None,
) -> BranchScores:
    """`score_branches`, reusing the keys and values of the tokens `stored`. The `store` is used up."""
    check_options(adapter.temperature, max_tokens)
    check_branches(branches, adapter.vocabulary, max_positions(adapter.model))
    passes = _plan(adapter, branches, max_tokens, stored, store)
    values_KN = run_passes(adapter, passes, progress).index_select(1, to_device(passes.order, adapter.device))
    lengths = [len(branch.reference) for branch in branches]
    return BranchScores(values_KN[0], values_KN[1] if adapter.entropy else None, lengths, passes.tokens)


def run_passes(adapter: Adapter, passes: TreePasses | PlainPasses, progress: Progress | None = None) -> Tensor:
    """The values of all passes side by side, followed by those of any dummies that keep this rank in step."""
    count = agreed_passes(adapter.model, len(passes), adapter.device)
    steps = itertools.chain(passes, _dummies(adapter))
    results, done = [torch.empty(1 + adapter.entropy, 0, dtype=torch.float32, device=adapter.device)], 0
    for index in range(count):
        with synchronised_only_if(index == count - 1, adapter.model):
            values_KN, tokens = next(steps)
        results.append(values_KN)
        done += tokens
        if progress and tokens:
            progress(done, passes.tokens)
    return torch.cat(results, dim=1)


def check_options(temperature: float, max_tokens: int | None) -> None:
    if not (isinstance(temperature, numbers.Real) and 0 < temperature < math.inf):
        raise ValueError(f"expected a positive, finite temperature, got {temperature!r}")
    if max_tokens is not None and not (isinstance(max_tokens, numbers.Integral) and max_tokens > 0):
        raise ValueError(f"expected max_tokens to be a positive integer, got {max_tokens!r}")


def _plan(
    adapter: Adapter, branches: Sequence[Branch], max_tokens: int | None, stored: Ids, store: Store
) -> TreePasses | PlainPasses:
    if obstacle := adapter.tree_obstacle(max((branch.length for branch in branches), default=1)):
        if adapter.inner not in _WARNED:
            _WARNED.add(adapter.inner)
            warnings.warn(f"scoring with plain forward passes, exact but slower, because {obstacle}", stacklevel=2)
        return PlainPasses(adapter, branches, max_tokens or default_budget(adapter, holds_logits=True))
    if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in adapter.parameters()):
        # Splitting would save no memory, and stored keys would cut the gradient under reentrant checkpointing.
        budget = sys.maxsize
    else:
        budget = max_tokens or default_budget(adapter, holds_logits=not adapter.fuses_head)
    targets = np.concatenate([EMPTY, *(branch.reference for branch in branches)])
    return TreePasses(adapter, build_tree(branches, stored), targets, budget, store)


def _dummies(adapter: Adapter) -> Iterator[tuple[Tensor, int]]:
    while True:
        for values_K1, _ in _plan(adapter, [_DUMMY], None, EMPTY, {}):
            yield values_K1, 0
