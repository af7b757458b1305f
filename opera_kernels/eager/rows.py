"""What the backends of `token_logprobs` and `linear_logprobs` know about each of N rows of logits x.

Every backend writes log p = (x - top) * scale - logsum, where top is the row's largest x. The two terms stay apart
because their float32 sum would lose the small one when logits are large.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Scores(NamedTuple):
    """A forward pass's results: contiguous float32, and zero in ignored rows."""

    logp_N: Tensor  # NaN where the target is not a column of the logits
    entropy_N: Tensor  # zero unless asked for
    normaliser_N2: Tensor  # top, logsum

    @classmethod
    def empty(cls, target_N: Tensor) -> "Scores":
        logp_N = target_N.new_empty(target_N.shape, dtype=torch.float32)
        return cls(logp_N, torch.empty_like(logp_N), logp_N.new_empty(*target_N.shape, 2))


class Upstream(NamedTuple):
    """What a backward pass needs to rebuild each row's gradient: contiguous float32."""

    dlogp_N: Tensor
    dentropy_N: Tensor | None
    entropy_N: Tensor | None  # given with dentropy_N
    normaliser_N2: Tensor

    def take(self, rows: slice | Tensor) -> "Upstream":
        return Upstream._make(None if field is None else field[rows] for field in self)
