"""The RL objectives, as loss terms. With i over a group of N, t over sampled tokens, and P prompts in the step:

GRPO  Σᵢₜ [min(ρ Aᵢ, clip(ρ) Aᵢ) − β k3] / (sampled tokens in the step),  Aᵢ = (Rᵢ − mean) / (deviation + 1e-4)
RLOO  meanᵢ [Aᵢ Σₜ log π + Rᵢ(θ)] / P,  Aᵢ = Rᵢ − mean of the others, with −β Σₜ log π/π_start inside each Rᵢ
JEPO  [Σᵢ Aᵢ Σₜ log π + R(θ)] / P,  Aᵢ from the reward, plus the leave-one-out advantage of −β Σₜ log π/π_start

Advantages are constants, and R(θ) has a gradient for likelihood rewards only. The loss is minus the objective.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean, stdev

import torch
from torch import Tensor

from opera_kernels.rewards import Sample, Score
from opera_kernels.scoring import Branch

from .config import RlConfig
from .sampling import Draft
from .update import Term


@dataclass
class Rollout:
    """One scored completion."""

    draft: Draft
    sample: Sample
    score: Score
    actions_T: Tensor  # False for tokens that the trainer inserted.
    # For each branch that the reward reads, the derivative of the group's summed rewards by its log-probabilities.
    # These carry the gradient of R(θ) into any micro-batch, so a group never has to fit in one.
    slopes: list[tuple[Branch, Tensor]]
    masked: bool  # It counts in its group's baseline, and carries no loss.
    start_logp_T: Tensor | None = None
    log_ratio: float = 0.0  # Σₜ log π/π_start over the actions.

    def term(self, loss: Callable[[Tensor], dict[str, Tensor]], temperature: float) -> Term:
        return Term(self.sample.prompt, self.sample.completion, loss, temperature)


def standardised(values: Sequence[float | None]) -> list[float]:
    return _advantages(values, lambda value, known: (value - fmean(known)) / (stdev(known) + 1e-4))


def leave_one_out(values: Sequence[float | None]) -> list[float]:
    return _advantages(values, lambda value, known: (value - fmean(known)) * len(known) / (len(known) - 1))


def _advantages(values: Sequence[float | None], formula: Callable[[float, list[float]], float]) -> list[float]:
    """Exactly 0 for a missing value, and for all of a group whose values are equal."""
    known = [value for value in values if value is not None]
    return [0.0 if value is None or min(known) == max(known) else formula(value, known) for value in values]


def grpo_terms(group: Sequence[Rollout], config: RlConfig, step_tokens: int) -> list[Term]:
    advantages = standardised([rollout.score.reward for rollout in group])
    return [
        rollout.term(ClippedLoss(rollout, advantage, config, step_tokens), config.temperature)
        for rollout, advantage in zip(group, advantages, strict=True)
        if not rollout.masked and (advantage or config.kl)
    ]


@dataclass
class ClippedLoss:
    rollout: Rollout
    advantage: float
    config: RlConfig
    step_tokens: int
    old_logp_T: Tensor | None = None

    def __call__(self, logp_T: Tensor) -> dict[str, Tensor]:
        actions_T, start_T, clip = self.rollout.actions_T, self.rollout.start_logp_T, self.config.clip
        if self.old_logp_T is None:
            self.old_logp_T = logp_T.detach()  # The first update sees the weights that sampled.
        # Masking comes before exp, whose overflow on an inserted token would reach the gradient as NaN.
        ratio_T = (logp_T - self.old_logp_T).where(actions_T, 0).exp()
        gain_T = torch.minimum(ratio_T * self.advantage, ratio_T.clamp(1 - clip, 1 + clip) * self.advantage)
        loss = -gain_T.where(actions_T, 0).sum() / max(self.step_tokens, 1)
        if start_T is None:
            return {"loss": loss}
        gap_T = (start_T - logp_T).where(actions_T, 0)
        kl = (gap_T.expm1() - gap_T).sum() / max(self.step_tokens, 1)
        return {"loss": loss + self.config.kl * kl, "kl": kl}


def rloo_terms(group: Sequence[Rollout], config: RlConfig) -> list[Term]:
    scored = [(rollout, reward) for rollout in group if (reward := rollout.score.reward) is not None]
    costs = [-config.kl * rollout.log_ratio for rollout, _ in scored]
    share = 1 / (config.prompts_per_step * max(len(scored), 1))
    own = [advantage for rollout, _ in scored if (advantage := rollout.score.advantage) is not None]
    if own:
        weights = [(a + b) / config.prompts_per_step for a, b in zip(own, leave_one_out(costs), strict=True)]
    else:
        weights = [a * share for a in leave_one_out([r + c for (_, r), c in zip(scored, costs, strict=True)])]
    terms = []
    for (rollout, reward), weight in zip(scored, weights, strict=True):
        if rollout.masked:
            continue
        if weight:
            loss = partial(_reinforce, rollout.actions_T, weight)
            terms.append(rollout.term(loss, config.temperature))
        for branch, slope_T in rollout.slopes:
            loss = partial(_direct, slope_T * share, reward * share / len(rollout.slopes))
            terms.append(Term(branch.joined()[: -len(branch.reference)], branch.reference, loss))
    return terms


def _reinforce(actions_T: Tensor, weight: float, logp_T: Tensor) -> dict[str, Tensor]:
    return {"loss": -weight * logp_T.where(actions_T, 0).sum()}


def _direct(slope_T: Tensor, value: float, logp_T: Tensor) -> dict[str, Tensor]:
    """The reward's tangent at the present weights: it has the reward's value and its gradient."""
    return {"loss": -value - (slope_T * (logp_T - logp_T.detach())).sum()}
