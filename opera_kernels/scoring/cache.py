"""Keys and values of a growing context, kept between calls."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from opera_kernels.scoring.adapter import Adapter
from opera_kernels.scoring.attention import Store
from opera_kernels.scoring.branches import EMPTY, Branch, BranchScores, Reduction, check_reduction, check_vocabulary
from opera_kernels.scoring.budget import default_budget
from opera_kernels.scoring.inputs import TokenIds, as_ids
from opera_kernels.scoring.models import max_positions, unwrap
from opera_kernels.scoring.passes import TreePasses
from opera_kernels.scoring.score import Progress, check_options, run_passes, score_after
from opera_kernels.scoring.tree import build_extension

_SAMPLES_PER_WEIGHT = 16


class PrefixCache:
    """A context that is computed once, and can then be scored against, extended and forked. It keeps no gradient."""

    def __init__(self, model: nn.Module, *, max_tokens: int | None = None) -> None:
        unwrap(model)
        check_options(1.0, max_tokens)
        self.model, self.max_tokens = model, max_tokens
        self._ids = EMPTY
        self._stored = EMPTY  # The ids that have keys and values: all of them, unless the model needs plain passes.
        self._store: Store = {}
        self._weights: tuple[Any, ...] = ()

    def __len__(self) -> int:
        return len(self._ids)

    @torch.no_grad()
    def extend(self, ids: TokenIds) -> Self:
        """Append `ids` to the context."""
        adapter, added = Adapter(self.model), as_ids(ids, "the extension")
        check_vocabulary(added, adapter.vocabulary, "the extension")
        length, positions = len(self) + len(added), max_positions(self.model)
        if positions is not None and length > positions:
            raise ValueError(f"the context would take {length} positions, but the model has {positions}")
        self._check_weights(adapter)
        tree = build_extension(self._stored, EMPTY if adapter.tree_obstacle(length) else added)
        # A copy of the store, so that a failed pass leaves the cache as it was.
        budget = self.max_tokens or default_budget(adapter, holds_logits=False)
        passes = TreePasses(adapter, tree, EMPTY, budget, dict(self._store))
        run_passes(adapter, passes)
        if not len(self):
            self._weights = _fingerprint(adapter)  # After a pass, which leaves some of FSDP's weights gathered.
        self._ids, self._stored, self._store = np.concatenate([self._ids, added]), tree.tokens, passes.store
        return self

    def fork(self) -> Self:
        """An independent cache of the same context. It copies no keys or values."""
        return copy.copy(self)

    def score(self, reference: TokenIds, *, reduction: Reduction = "sum", temperature: float = 1.0) -> Tensor:
        """log P(reference | context): a 0-d sum or mean, or one value per token. The cache stays as it is."""
        check_reduction(reduction)
        branch = Branch(self._ids, len(self), as_ids(reference, "the reference"))
        return self.score_branches([branch], temperature=temperature).reduce(reduction)[0]

    @torch.no_grad()
    def score_branches(
        self,
        branches: Sequence[Branch],
        *,
        temperature: float = 1.0,
        max_tokens: int | None = None,
        entropy: bool = False,
        progress: Progress | None = None,
    ) -> BranchScores:
        """`score_branches`, reusing as much of the context as each trunk begins with."""
        adapter = Adapter(self.model, temperature=temperature, entropy=entropy)
        self._check_weights(adapter)
        budget = self.max_tokens if max_tokens is None else max_tokens
        return score_after(self._stored, dict(self._store), adapter, branches, budget, progress)

    def _check_weights(self, adapter: Adapter) -> None:
        if len(self) and self._weights != _fingerprint(adapter):
            raise RuntimeError("the model's weights have changed since this cache was extended: make a new PrefixCache")


def _fingerprint(adapter: Adapter) -> tuple[Any, ...]:
    """Changes when the weights do, at a small fraction of the cost of reading them."""
    # A DTensor stands for its shard on this rank.
    weights = [getattr(parameter, "_local_tensor", parameter) for parameter in adapter.parameters()]
    versions = [(weight.dtype, weight.device, weight.is_inference() or weight._version) for weight in weights]
    # Fused optimizers and writes through `.data` leave the version as it was, so some values are compared too.
    samples = [
        weight.reshape(-1)[:: weight.numel() // _SAMPLES_PER_WEIGHT + 1].to(weights[0].device)
        for weight in weights
        if type(weight) in (Tensor, nn.Parameter) and not (weight.is_meta or weights[0].is_meta)
    ]
    values = torch.cat(samples).float().cpu().numpy().tobytes() if samples else b""
    # PEFT changes what a layer computes by choosing, scaling or disabling its adapters.
    adapters = [
        (module.disable_adapters, str(module.active_adapters), str(vars(module).get("scaling")))
        for module in adapter.modules
        if "_disable_adapters" in vars(module)
    ]
    return versions, values, adapters
