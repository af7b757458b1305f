"""Rewards as numbers (`score`) and as a tensor with gradients (`likelihood`)."""

import warnings
from collections.abc import Sequence
from typing import Any, Unpack

from torch import Tensor

from opera_kernels.rewards.base import Reward
from opera_kernels.rewards.plan import Plan, SampleOptions, as_likelihood
from opera_kernels.rewards.registry import get
from opera_kernels.rewards.scores import Scores, flat_warning
from opera_kernels.scoring import Progress, score_branches


def score(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[Any],
    completions: Sequence[Any],
    references: Sequence[Any],
    *,
    reward: str | Reward = "opera",
    max_tokens: int | None = None,
    progress: Progress | None = None,
    **options: Unpack[SampleOptions],
) -> Scores:
    """One score per completion, in input order and without gradients.

    Prompts and completions are texts, messages or token ids; references are texts or token ids. `reward` is a name or
    an object such as `Opera(tau=3)`. `model` may be None if no sample needs it. The other options are `groups`,
    `task_types`, `system_prompt` and `chat_template_kwargs`.
    """
    plan = Plan(model, tokenizer, prompts, completions, references, reward=reward, **options)
    scores = plan.run(max_tokens, progress)
    flat = scores.flat_groups()
    if message := flat_warning(plan.reward, sum(flat), len(flat)):
        warnings.warn(message, stacklevel=2)
    return scores


def likelihood(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[Any],
    completions: Sequence[Any],
    references: Sequence[Any],
    *,
    reward: str | Reward = "logprob",
    max_tokens: int | None = None,
    **options: Unpack[SampleOptions],
) -> Tensor:
    """The likelihood rewards of `score` as a tensor [B] that follows the grad mode; NaN where a sample is too long."""
    plan = Plan(model, tokenizer, prompts, completions, references, reward=as_likelihood(get(reward)), **options)
    return plan.values(score_branches(model, plan.branches, max_tokens=max_tokens))
