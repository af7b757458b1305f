"""What scoring takes and gives: references that branch off a trunk of tokens, and their log-probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ids = NDArray[np.int64]
Reduction = Literal["sum", "mean", "none"]

EMPTY: Ids = np.empty(0, dtype=np.int64)


class Branch(NamedTuple):
    """Asks for log P(reference | trunk[:cut] + bridge). Branches of one trunk should hold the same array."""

    trunk: Ids
    cut: int
    reference: Ids
    bridge: Ids = EMPTY

    @property
    def length(self) -> int:
        return self.cut + len(self.bridge) + len(self.reference)

    def joined(self) -> Ids:
        return np.concatenate([self.trunk[: self.cut], self.bridge, self.reference])


@dataclass(frozen=True)
class BranchScores:
    """Float32 values for every reference token, one branch after another."""

    logprobs: Tensor
    entropy: Tensor | None
    lengths: list[int]
    tokens: int
    """How many tokens went through the model."""

    def reduce(self, reduction: Reduction) -> Tensor | list[Tensor]:
        return reduce_segments(self.logprobs, self.lengths, reduction)


def reduce_segments(values_N: Tensor, lengths: list[int], reduction: Reduction) -> Tensor | list[Tensor]:
    check_reduction(reduction)
    if reduction == "none":
        return list(values_N.split(lengths)) if lengths else []
    if not lengths:
        return values_N
    lengths_B = to_device(np.array(lengths), values_N.device)
    # A float32 running sum over a long reference would round away the gains that rewards compare.
    return torch.segment_reduce(values_N.double(), reduction, lengths=lengths_B, unsafe=True).float()


def check_reduction(reduction: str) -> None:
    if reduction not in get_args(Reduction):
        raise ValueError(f"expected reduction to be 'sum', 'mean' or 'none', got {reduction!r}")


def check_branches(branches: Sequence[Branch], vocabulary: int, positions: int | None) -> None:
    checked: set[int] = set()
    for index, branch in enumerate(branches):
        if branch.cut == 0:
            raise ValueError(f"context {index} is empty: the reference's first token needs a token before it")
        if not 0 < branch.cut <= len(branch.trunk):
            raise ValueError(f"context {index}: expected a cut from 1 to {len(branch.trunk)}, got {branch.cut}")
        if not len(branch.reference):
            raise ValueError(f"reference {index} is empty")
        if positions is not None and branch.length > positions:
            raise ValueError(
                f"context {index} and its reference take {branch.length} positions, but the model has {positions}"
            )
        for name, ids in (("context", branch.trunk), ("bridge", branch.bridge), ("reference", branch.reference)):
            if id(ids) not in checked:
                checked.add(id(ids))
                check_vocabulary(ids, vocabulary, f"{name} {index}")


def check_vocabulary(ids: Ids, vocabulary: int, name: str) -> None:
    outside = ids[(ids < 0) | (ids >= vocabulary)]
    if len(outside):
        raise ValueError(f"{name} holds id {outside[0]}, outside the model's vocabulary of {vocabulary}")


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy from pinned memory, so that the host does not wait for the work queued on a GPU."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
