"""Where a trace gained and lost: the reference's log-probability after every step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from torch import Tensor

from opera_kernels.rewards.base import Reward, compute_branches
from opera_kernels.rewards.opera import Opera
from opera_kernels.rewards.plan import Plan, SampleOptions
from opera_kernels.rewards.samples import Sample
from opera_kernels.rewards.scores import Scores
from opera_kernels.scoring import Branch, Progress, max_positions


@dataclass(frozen=True)
class Step:
    text: str
    keyword: bool
    gain: float | None
    productive: bool


@dataclass(frozen=True)
class Profile:
    """`logprobs[j]` is log P(reference | context j), for j = 0 to n. A trace too long for the model has none."""

    logprobs: list[float]
    steps: list[Step]
    answer: str


def profile(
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
) -> tuple[Scores, list[Profile]]:
    """The scores of `score` and each trace's profile, from one tree.

    Steps are judged as OPERA judges them: with the reward's options if it is OPERA, and otherwise with the defaults.
    """
    plan = Plan(model, tokenizer, prompts, completions, references, reward=reward, **options)
    opera = plan.reward if isinstance(plan.reward, Opera) else Opera()
    limit = max_positions(model)
    curves = [_curve(opera, sample, limit) for sample in plan.samples]
    logprobs, tokens = compute_branches(model, plan.sample_branches + curves, max_tokens, progress)
    count = len(plan.samples)
    profiles = [_profile(opera, sample, own) for sample, own in zip(plan.samples, logprobs[count:], strict=True)]
    return plan.collect(logprobs[:count], tokens), profiles


def _curve(opera: Opera, sample: Sample, limit: int | None) -> list[Branch]:
    branches = [opera.step_branch(sample, context) for context in range(len(sample.cuts))]
    return branches if limit is None or branches[-1].length <= limit else []


def _profile(opera: Opera, sample: Sample, logprobs: list[Tensor]) -> Profile:
    sums, keyword_steps = [own.sum().item() for own in logprobs], set(opera.keyword_steps(sample))
    steps = []
    for number, text in enumerate(sample.steps, 1):
        keyword, gain = number in keyword_steps, sums[number] - sums[number - 1] if sums else None
        steps.append(Step(text, keyword, gain, keyword and gain is not None and gain > opera.min_gain))
    return Profile(sums, steps, sample.answer)
