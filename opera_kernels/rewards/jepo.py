"""The JEPO reward (Tang et al., 2025), at any group size."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from opera_kernels.rewards.likelihoods import Logprob
from opera_kernels.rewards.scores import Score


class Jepo(Logprob):
    """R = log mean exp L over the group. A member's advantage is R minus the same without that member."""

    name = "jepo"
    has_advantage = True

    def pool(self, values_G: Tensor) -> Tensor:
        return (values_G.logsumexp(0) - math.log(len(values_G))).expand_as(values_G)

    def compare(self, group: list[Score]) -> list[Score]:
        logprobs_G = torch.tensor([score.reward for score in group], dtype=torch.float64)
        pooled_G = self.pool(logprobs_G)
        tied = bool((logprobs_G == logprobs_G[0]).all())
        advantages_G = torch.zeros_like(pooled_G) if tied else pooled_G - _log_mean_exp_of_others(logprobs_G)
        return [
            replace(score, reward=pooled, advantage=advantage)
            for score, pooled, advantage in zip(group, pooled_G.tolist(), advantages_G.tolist(), strict=True)
        ]

    def penalise(self, group: list[Score]) -> list[Score]:
        """Also adds the penalty's own leave-one-out advantage."""
        group = super().penalise(group)
        if not self.min_length or len({score.penalty for score in group}) == 1:
            return group
        total, others = sum(score.penalty for score in group), len(group) - 1
        return [
            replace(score, advantage=score.advantage + score.penalty - (total - score.penalty) / others)
            for score in group
        ]


def _log_mean_exp_of_others(values_G: Tensor) -> Tensor:
    # From the members before and after each one: taking a dominant member out of the total would cancel every digit.
    nothing = values_G.new_full([1], -math.inf)
    before_G = torch.cat([nothing, values_G[:-1].logcumsumexp(0)])
    after_G = torch.cat([values_G[1:].flip(0).logcumsumexp(0).flip(0), nothing])
    return torch.logaddexp(before_G, after_G) - math.log(len(values_G) - 1)
