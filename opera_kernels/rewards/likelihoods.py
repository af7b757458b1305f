"""Rewards that are functions of the reference's token log-probabilities after the reasoning.

They are those of Kwiatkowski et al., "Likelihood-Based Reward Designs for General LLM Reasoning" (2026). Below, L is
the sum of the target's m token log-probabilities.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from opera_kernels.rewards.base import Reward
from opera_kernels.rewards.samples import Sample
from opera_kernels.rewards.scores import Score
from opera_kernels.scoring import Branch


class Likelihood(Reward):
    """One formula, `value`, gives both the score and the gradient."""

    parts: ClassVar[dict[str, type]] = {"logprob": float, "target_tokens": int}
    needs_answer = False
    differentiable = True
    dtype: ClassVar[torch.dtype] = torch.float32  # Of the tensor that `likelihood` returns.

    @abstractmethod
    def value(self, logprobs_T: Tensor) -> Tensor:
        """One sample's reward, 0-d."""

    def pool(self, values_G: Tensor) -> Tensor:
        """The rewards of a group, from its members' values."""
        return values_G

    def branches(self, sample: Sample) -> list[Branch]:
        return [Branch(sample.ids, sample.cuts[-1], sample.target, sample.bridge)]

    def measure(self, sample: Sample, logprobs: Sequence[Tensor]) -> Score:
        (logprobs_T,) = logprobs
        parts = {"logprob": logprobs_T.sum().item(), "target_tokens": len(logprobs_T)}
        # An unclosed trace is scored like any other, since 0 is the best log-probability there is.
        return Score(self.value(logprobs_T).item(), "ok" if sample.closed else "unclosed", parts)


class Logprob(Likelihood):
    """L, at most 0."""

    name = "logprob"

    def value(self, logprobs_T: Tensor) -> Tensor:
        return logprobs_T.sum()


class AvgLogprob(Likelihood):
    """L / m, at most 0."""

    name = "avg_logprob"

    def value(self, logprobs_T: Tensor) -> Tensor:
        return logprobs_T.mean()


class Probability(Likelihood):
    """exp L, in [0, 1] (VeriFree)."""

    name = "probability"
    dtype = torch.float64  # float32 ends near L = -100.

    def value(self, logprobs_T: Tensor) -> Tensor:
        return logprobs_T.sum().exp()


class AvgProb(Likelihood):
    """The mean of the tokens' probabilities, in [0, 1] (RLPR's signal)."""

    name = "avg_prob"

    def value(self, logprobs_T: Tensor) -> Tensor:
        return logprobs_T.exp().mean()


class GeoProb(Likelihood):
    """exp(L / m), one over the perplexity, in [0, 1] (NOVER's signal)."""

    name = "geo_prob"

    def value(self, logprobs_T: Tensor) -> Tensor:
        return logprobs_T.mean().exp()
