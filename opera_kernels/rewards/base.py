"""The class that every reward extends."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, ClassVar

import torch
from torch import Tensor

from opera_kernels.rewards.formats import FORMATS, Format
from opera_kernels.rewards.options import COUNT, POSITIVE, WORD, Rule, check_options, option
from opera_kernels.rewards.samples import Sample
from opera_kernels.rewards.scores import Score
from opera_kernels.scoring import Branch, BranchScores, Progress, score_branches

Logprobs = list[list[Tensor]]  # For each sample, for each of its branches, the reference's tokens.

_RATE = Rule(POSITIVE.words, lambda value: value is None or POSITIVE.accepts(value))


@dataclass(frozen=True, kw_only=True)
class Reward(ABC):
    """A reward names the log-probabilities that it needs (`branches`) and turns them into a score (`measure`).

    With `min_length` set, every reward gains length_penalty · min(reasoning tokens − min_length, 0).
    """

    name: ClassVar[str]
    parts: ClassVar[dict[str, type]] = {}
    needs_answer: ClassVar[bool] = True
    differentiable: ClassVar[bool] = False
    has_advantage: ClassVar[bool] = False

    format: str = option("think", FORMATS)
    open_tag: str = option("<think>", WORD)
    close_tag: str = option("</think>", WORD)
    min_length: int = option(0, COUNT)
    length_penalty: float | None = option(None, _RATE)

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)

    def __post_init__(self) -> None:
        check_options(self)
        _ = self.layout  # Checks the tags against each other.
        if bool(self.min_length) != (self.length_penalty is not None):
            raise ValueError(
                "expected the options min_length and length_penalty together, "
                f"got min_length={self.min_length} and length_penalty={self.length_penalty}"
            )

    @property
    def layout(self) -> Format:
        return Format(self.format, self.open_tag, self.close_tag)

    @property
    def columns(self) -> dict[str, type]:
        """The name and type of every part of a score."""
        return self.parts | ({"penalty": float} if self.min_length else {})

    def record(self, score: Score) -> dict[str, Any]:
        """A score as the columns of a row."""
        advantage = {"advantage": score.advantage} if self.has_advantage else {}
        return {"reward": score.reward, **advantage, "status": score.status, **score.parts}

    def needs_model(self, task_type: str | None = None) -> bool:
        return True

    @abstractmethod
    def branches(self, sample: Sample) -> list[Branch]:
        """The references to score, each after a cut of `sample.ids`."""

    @abstractmethod
    def measure(self, sample: Sample, logprobs: Sequence[Tensor]) -> Score:
        """The sample's score, from each branch's per-token log-probabilities (float64, on the CPU)."""

    def compare(self, group: list[Score]) -> list[Score]:
        """Adds what depends on the other members of the group. Members that are `too_long` are not among them."""
        return group

    def penalty(self, reasoning_tokens: int) -> float:
        return (self.length_penalty or 0.0) * min(reasoning_tokens - self.min_length, 0)

    def penalise(self, group: list[Score]) -> list[Score]:
        if not self.min_length:
            return group
        penalties = [self.penalty(score.reasoning_tokens) for score in group]
        return [
            replace(score, reward=score.reward + penalty, parts=score.parts | {"penalty": penalty})
            if score.reward is not None
            else score
            for score, penalty in zip(group, penalties, strict=True)
        ]

    def positions(self, sample: Sample, branches: list[Branch]) -> int:
        """The positions that the model must have, or the sample is `too_long`."""
        return max((branch.length for branch in branches), default=0)

    def separate_tokens(self, sample: Sample, branches: list[Branch]) -> int:
        """The tokens that whole forward passes would take."""
        return sum(branch.length for branch in branches)

    def compute(
        self,
        model: Any,
        samples: list[Sample],
        branches: list[list[Branch]],
        max_tokens: int | None,
        progress: Progress | None,
    ) -> tuple[Logprobs, int]:
        """The log-probabilities for `measure`, and the number of tokens that went through the model."""
        return compute_branches(model, branches, max_tokens, progress)


def compute_branches(
    model: Any, branches: list[list[Branch]], max_tokens: int | None, progress: Progress | None
) -> tuple[Logprobs, int]:
    """All samples' branches in one tree, so that whatever they share is computed once."""
    with torch.no_grad():
        scored = score_branches(model, flatten(branches), max_tokens=max_tokens, progress=progress)
    return unflatten(to_host(scored), branches), scored.tokens


def flatten(branches: list[list[Branch]]) -> list[Branch]:
    return [branch for own in branches for branch in own]


def unflatten(logprobs_N: Tensor, branches: list[list[Branch]]) -> Logprobs:
    """Hands each sample its own part of `logprobs_N`, which may go on after the last branch."""
    lengths = [len(branch.reference) for branch in flatten(branches)]
    pieces = iter(logprobs_N[: sum(lengths)].split(lengths))
    return [list(islice(pieces, len(own))) for own in branches]


def to_host(scored: BranchScores) -> Tensor:
    """One transfer, then float64: a gain is a small difference between two large sums."""
    logprobs_N = scored.logprobs.detach().cpu().double()
    if logprobs_N.isnan().any():
        raise FloatingPointError("the model gave NaN log-probabilities: check its weights and dtype")
    return logprobs_N
