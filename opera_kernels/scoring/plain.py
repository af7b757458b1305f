"""Runs branches through ordinary forward passes, for models that cannot take a packed tree."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from opera_kernels.scoring.adapter import Adapter
from opera_kernels.scoring.branches import EMPTY, Branch


class PlainPasses:
    """The counterpart of `TreePasses`: right-padded batches of distinct sequences, the longest first."""

    def __init__(self, adapter: Adapter, branches: Sequence[Branch], budget: int) -> None:
        self.adapter = adapter
        self.batches: list[list[Branch]] = []
        first_rows: dict[tuple[bytes, int], int] = {}
        spans, rows = {}, 0
        for index, branch in sorted(enumerate(branches), key=lambda item: -item[1].length):
            key = hashlib.sha256(branch.joined().data).digest(), len(branch.reference)
            if key not in first_rows:
                first_rows[key] = rows
                rows += len(branch.reference)
                self._add(branch, budget)
            spans[index] = first_rows[key] + np.arange(len(branch.reference))
        self.order = np.concatenate([EMPTY, *(spans[index] for index in range(len(branches)))])
        self.tokens = sum(len(batch) * batch[0].length for batch in self.batches)

    def _add(self, branch: Branch, budget: int) -> None:
        batch = self.batches[-1] if self.batches else []
        if batch and (len(batch) + 1) * batch[0].length <= budget and self.adapter.can_pad(batch[0].length):
            batch.append(branch)
        else:
            self.batches.append([branch])

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[tuple[Tensor, int]]:
        for batch in self.batches:
            ids_BT = np.zeros((len(batch), batch[0].length), dtype=np.int64)
            mask_BT, scored_BT = np.zeros_like(ids_BT), np.zeros_like(ids_BT, dtype=bool)
            for row, branch in enumerate(batch):
                ids_BT[row, : branch.length] = branch.joined()
                mask_BT[row, : branch.length] = 1
                scored_BT[row, branch.length - len(branch.reference) : branch.length] = True
            yield self.adapter.padded(ids_BT, mask_BT, scored_BT), ids_BT.size
