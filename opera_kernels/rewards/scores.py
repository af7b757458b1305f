"""What a reward returns, and the statistics that tell whether it can train anything."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import correlation, fmean
from typing import Any

STATUSES = ("ok", "unclosed", "empty_answer", "too_long", "timeout")
FLAT_SPREAD = 1e-8  # Adam's epsilon: smaller differences between rewards move no weight.


@dataclass(frozen=True)
class Score:
    """One sample's result. The entries of `parts` are attributes too."""

    reward: float | None
    status: str = "ok"
    parts: dict[str, Any] = field(default_factory=dict)
    advantage: float | None = None
    reasoning_tokens: int = 0

    @property
    def signal(self) -> float | None:
        """What ranks the sample within its group."""
        return self.reward if self.advantage is None else self.advantage

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["parts"][name]
        except KeyError:
            raise AttributeError(f"this score has no part {name!r}") from None


class Scores(list[Score]):
    """The scores of one call, in input order."""

    def __init__(
        self, scores: Iterable[Score], groups: list[list[int]], tokens_computed: int, tokens_separate: int
    ) -> None:
        super().__init__(scores)
        self.groups = groups
        self.tokens_computed = tokens_computed
        self.tokens_separate = tokens_separate

    @property
    def statuses(self) -> Counter[str]:
        return Counter(score.status for score in self)

    def by_group(self) -> list[list[Score]]:
        return [[self[index] for index in group] for group in self.groups]

    def flat_groups(self) -> list[bool]:
        """For each group with two or more rewards: does no member have an advantage?"""
        signals = ([score.signal for score in group if score.signal is not None] for group in self.by_group())
        return [max(values) - min(values) < FLAT_SPREAD for values in signals if len(values) > 1]


def flat_warning(reward: Any, flat: int, groups: int) -> str | None:
    """The message for a reward, or its name, if `flat` is nearly all of `groups`."""
    if groups < 2 or flat < 0.9 * groups:
        return None
    name = getattr(reward, "name", reward)
    advice = (
        "It underflows on long references: try logprob."
        if name == "probability"
        else "Check the statuses, and that the completions use the reward's format and tags."
    )
    return f"The {name} reward gives no advantage in nearly every group, so it cannot rank completions. {advice}"


def part_means(scores: Iterable[Score]) -> dict[str, float]:
    """The mean of each part over the scores that have it."""
    values: dict[str, list[float]] = {}
    for score in scores:
        for name, value in score.parts.items():
            if value is not None:
                values.setdefault(name, []).append(value)
    return {name: fmean(part) for name, part in values.items()}


def length_correlations(groups: Sequence[Sequence[Score]]) -> tuple[float | None, float | None]:
    """Pearson's r of reward and reasoning length: over all samples, and the mean of each group's own."""
    within = [r for group in groups if (r := _length_correlation(group)) is not None]
    return _length_correlation([score for group in groups for score in group]), fmean(within) if within else None


def _length_correlation(scores: Sequence[Score]) -> float | None:
    lengths = [score.reasoning_tokens for score in scores if score.signal is not None]
    signals = [score.signal for score in scores if score.signal is not None]
    if len(set(lengths)) < 2 or len(set(signals)) < 2:
        return None
    scale = max(map(abs, signals))  # The squares of tiny probabilities would underflow.
    return correlation(lengths, [signal / scale for signal in signals])
