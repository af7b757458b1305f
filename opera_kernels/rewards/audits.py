"""Measures, on a user's own model and traces, how far a reward can be trusted."""

import copy
import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Unpack

import torch
from torch import nn

from opera_kernels.rewards.base import Logprobs, Reward, compute_branches
from opera_kernels.rewards.opera import Opera
from opera_kernels.rewards.plan import Plan, SampleOptions
from opera_kernels.rewards.probes import PROBES, Variant, variants
from opera_kernels.rewards.scores import Score, Scores, length_correlations, part_means
from opera_kernels.scoring import Branch, Progress, is_sharded, unwrap


@dataclass(frozen=True)
class Share:
    count: int
    total: int
    share: float | None

    @classmethod
    def of(cls, flags: Iterable[bool]) -> "Share":
        flags = list(flags)
        return cls(sum(flags), len(flags), fmean(flags) if flags else None)


@dataclass(frozen=True)
class Probe:
    """What a doctored completion earns in the real one's place. Means are over the same samples on both sides."""

    name: str
    description: str
    samples: int
    reward: float | None
    real_reward: float | None
    wins: Share  # The doctored completion earns strictly more.
    parts: dict[str, float]
    real_parts: dict[str, float]


@dataclass(frozen=True)
class Audit:
    reward: str
    samples: int
    statuses: dict[str, int]
    probes: list[Probe]
    signs: Share  # Keyword steps that are productive in only one of bf16 and float32.
    ranks: Share  # Samples whose place in their group differs between the two.
    flat_groups: Share
    pooled_correlation: float | None
    per_prompt_correlation: float | None
    min_gain: float | None  # The largest difference between a step's two gains, rounded up.


def audit(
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
) -> Audit:
    """Scores the traces of `score`, doctored copies of them, and the traces again in the other precision.

    The other precision takes a second copy of the weights. `progress` starts again for it.
    """
    plan = Plan(model, tokenizer, prompts, completions, references, reward=reward, **options)
    runs_model = any(plan.sample_branches)
    if runs_model and is_sharded(model):
        raise ValueError("expected a model that is whole on this process, since the audit copies it; got a sharded one")

    def compute(model: Any, branches: list[list[Branch]]) -> Logprobs:
        return compute_branches(model, branches, max_tokens, progress)[0] if any(branches) else [[] for _ in branches]

    doctored = variants(plan)
    logprobs = compute(model, plan.sample_branches + [variant.branches for variant in doctored])
    real, fake = logprobs[: len(plan.samples)], logprobs[len(plan.samples) :]
    scores = plan.collect(real, 0)
    signs, ranks, min_gain = _noise(plan, real, compute) if runs_model else (Share.of([]), Share.of([]), None)
    pooled, per_prompt = length_correlations(scores.by_group())
    return Audit(
        reward=plan.reward.name,
        samples=len(scores),
        statuses=dict(scores.statuses),
        probes=_probes(plan, real, scores, doctored, fake),
        signs=signs,
        ranks=ranks,
        flat_groups=Share.of(scores.flat_groups()),
        pooled_correlation=pooled,
        per_prompt_correlation=per_prompt,
        min_gain=min_gain,
    )


def _probes(plan: Plan, real: Logprobs, scores: Scores, doctored: list[Variant], fake: Logprobs) -> list[Probe]:
    groups = {index: members for members in map(plan.scorable, plan.groups) for index in members}
    measured = {index: plan.measure(plan.samples[index], real[index]) for index in groups}
    pairs: dict[str, list[tuple[Score, Score]]] = {name: [] for name in PROBES}
    for variant, logprobs in zip(doctored, fake, strict=True):
        others = [measured[index] for index in groups[variant.index] if index != variant.index]
        earned = plan.settle([plan.measure(variant.sample, logprobs), *others])[0]
        pairs[variant.probe].append((earned, scores[variant.index]))
    return [_probe(name, own) for name, own in pairs.items()]


def _probe(name: str, pairs: list[tuple[Score, Score]]) -> Probe:
    signals = [
        (fake.signal, real.signal) for fake, real in pairs if fake.signal is not None and real.signal is not None
    ]
    return Probe(
        name=name,
        description=PROBES[name],
        samples=len(signals),
        reward=fmean(fake for fake, _ in signals) if signals else None,
        real_reward=fmean(real for _, real in signals) if signals else None,
        wins=Share.of(fake > real for fake, real in signals),
        parts=part_means(fake for fake, _ in pairs),
        real_parts=part_means(real for _, real in pairs),
    )


def _noise(
    plan: Plan, real: Logprobs, compute: Callable[[Any, list[list[Branch]]], Logprobs]
) -> tuple[Share, Share, float | None]:
    """The step signs and ranks that differ between float32 and bf16, and the largest difference in a gain."""
    model = unwrap(plan.model)
    # Under mixed precision, neither run would be in the precision that it stands for.
    mixed = torch.is_autocast_enabled(model.device.type) or "_original_forward" in vars(model)
    with torch.autocast(model.device.type, enabled=False):
        runs = [
            real if model.dtype == dtype and not mixed else compute(_copy_as(model, dtype), plan.sample_branches)
            for dtype in (torch.float32, torch.bfloat16)
        ]
    places = zip(*(_places(plan.collect(logprobs, 0)) for logprobs in runs), strict=True)
    ranks = Share.of(precise != rounded for precise, rounded in places)
    opera = plan.reward
    if not isinstance(opera, Opera):
        return Share.of([]), ranks, None
    gains = [
        pair
        for sample, *both in zip(plan.samples, *runs, strict=True)
        for pair in zip(*(opera.gains(opera.keyword_steps(sample), own) for own in both), strict=True)
    ]
    signs = Share.of((precise > opera.min_gain) != (rounded > opera.min_gain) for precise, rounded in gains)
    noise = max((abs(precise - rounded) for precise, rounded in gains), default=None)
    return signs, ranks, None if noise is None else math.ceil(noise * 1000) / 1000


def _places(scores: Scores) -> Iterable[int]:
    """For each member of a group of two or more, how many others it beats."""
    for group in scores.by_group():
        signals = [score.signal for score in group if score.signal is not None]
        if len(ranked := sorted(signals)) > 1:
            yield from (bisect_left(ranked, signal) for signal in signals)


def _copy_as(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """The model as `from_pretrained` loads it in `dtype`: `to` would round its rotary frequencies too."""
    weights = {
        id(weight): nn.Parameter(weight.detach().to(dtype), requires_grad=False)
        if weight.is_floating_point()
        else weight
        for weight in model.parameters()
    }
    clone = copy.deepcopy(model, weights)
    if "_original_forward" in vars(clone):  # accelerate has wrapped it in autocast.
        clone.forward = clone._original_forward  # type: ignore[assignment]
    return clone
