"""The OPERA reward (Jiang et al., 2026, arXiv 2606.25757)."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from torch import Tensor

from opera_kernels.rewards.base import Logprobs
from opera_kernels.rewards.options import NON_NEGATIVE, NUMBER, POSITIVE, SHARE, TEXT, WORDS, option
from opera_kernels.rewards.rounds import compute_in_rounds
from opera_kernels.rewards.samples import Sample
from opera_kernels.rewards.scores import Score
from opera_kernels.rewards.steps import KEYWORDS, keyword_pattern
from opera_kernels.rewards.verifier import ChecksAnswers
from opera_kernels.scoring import Branch, Progress, is_sharded


@dataclass(frozen=True, kw_only=True)
class Opera(ChecksAnswers):
    """reflection_weight · tanh(productive steps / tau) + igrp_weight · igrp, in [0, 1] by default.

    Step j is productive if it holds a keyword and raises log P(reference | context) by more than `min_gain`. `igrp`
    is the share of the group's other members after whose whole completion the reference is less likely. Maths
    samples get 1 or 0 from the answer verifier instead.
    """

    name = "opera"
    parts: ClassVar[dict[str, type]] = {
        "reflection": float,
        "igrp": float,
        "productive_steps": int,
        "steps": int,
        "hybrid_logprob": float,
    }

    tau: float = option(2.0, POSITIVE)
    reflection_weight: float = option(0.7, NON_NEGATIVE)
    igrp_weight: float = option(0.3, NON_NEGATIVE)
    keywords: tuple[str, ...] = option(KEYWORDS, WORDS)
    min_gain: float = option(0.0, NUMBER)
    bridge: str = option("", TEXT)
    min_answer_ratio: float = option(0.0, NON_NEGATIVE)
    tolerance: float = option(0.0, SHARE)

    def needs_model(self, task_type: str | None = None) -> bool:
        return task_type != "math"

    def status(self, sample: Sample) -> str:
        if not sample.closed:
            return "unclosed"
        short = not sample.answer or sample.answer_tokens < self.min_answer_ratio * len(sample.reference)
        return "empty_answer" if short else "ok"

    def keyword_steps(self, sample: Sample) -> list[int]:
        """The numbers, from 1, of the steps that hold a keyword."""
        pattern = keyword_pattern(self.keywords)
        return [number for number, step in enumerate(sample.steps, 1) if pattern.search(step)]

    def step_branch(self, sample: Sample, context: int) -> Branch:
        return Branch(sample.ids, sample.cuts[context], sample.reference, sample.encoder.ids(self.bridge))

    def branches(self, sample: Sample) -> list[Branch]:
        """The whole completion, then the contexts on either side of each keyword step, in order."""
        if self.status(sample) != "ok":
            return []
        steps = [self.step_branch(sample, context) for context in _contexts(self.keyword_steps(sample))]
        return [Branch(sample.ids, sample.end, sample.reference), *steps]

    def gains(self, steps: list[int], logprobs: Sequence[Tensor]) -> list[float]:
        """What each of the keyword `steps` adds to the reference's log-probability, as far as `logprobs` reach."""
        sums = {context: own.sum().item() for context, own in zip(_contexts(steps), logprobs[1:], strict=False)}
        return [sums[step] - sums[step - 1] for step in steps if step in sums]

    def measure(self, sample: Sample, logprobs: Sequence[Tensor]) -> Score:
        if sample.task_type == "math":
            verdict, status = self.check(sample)
            return Score(float(verdict == "correct"), status)
        status, steps = self.status(sample), self.keyword_steps(sample)
        productive = 0
        for done, gain in enumerate(self.gains(steps, logprobs)):
            if self._is_settled(productive, len(steps) - done):
                break
            productive += gain > self.min_gain
        reflection = math.tanh(productive / self.tau)
        parts = {
            "reflection": reflection,
            "igrp": 0.0,
            "productive_steps": productive,
            "steps": len(sample.steps),
            "hybrid_logprob": logprobs[0].sum().item() if status == "ok" else None,
        }
        return Score(self.reflection_weight * reflection, status, parts)

    def compare(self, group: list[Score]) -> list[Score]:
        ranked = sorted(score.hybrid_logprob for score in group if score.hybrid_logprob is not None)
        below_all = len(group) - len(ranked)

        def with_igrp(score: Score) -> Score:
            lower = below_all + bisect_left(ranked, score.hybrid_logprob)
            igrp = lower / (len(group) - 1) if len(group) > 1 else 1.0
            reward = self.reflection_weight * score.reflection + self.igrp_weight * igrp
            return replace(score, reward=reward, parts=score.parts | {"igrp": igrp})

        return [score if score.hybrid_logprob is None else with_igrp(score) for score in group]

    def positions(self, sample: Sample, branches: list[Branch]) -> int:
        # Every context counts, scored or not, so that `too_long` depends on neither keywords nor status.
        return max(sample.end + len(sample.reference), self.step_branch(sample, len(sample.steps)).length)

    def separate_tokens(self, sample: Sample, branches: list[Branch]) -> int:
        """The authors' n + 2 passes."""
        return branches[0].length + sum(self.step_branch(sample, j).length for j in range(len(sample.cuts)))

    def compute(
        self,
        model: Any,
        samples: list[Sample],
        branches: list[list[Branch]],
        max_tokens: int | None,
        progress: Progress | None,
    ) -> tuple[Logprobs, int]:
        # The ranks of a sharded model would need different numbers of rounds.
        if not self.tolerance or is_sharded(model):
            return super().compute(model, samples, branches, max_tokens, progress)
        return compute_in_rounds(model, samples, branches, self._branches_needed, max_tokens, progress)

    def _is_settled(self, productive: int, unscored: int) -> bool:
        """Would the reward move by less than `tolerance` if all unscored keyword steps were productive?"""
        room = math.tanh((productive + unscored) / self.tau) - math.tanh(productive / self.tau)
        return self.reflection_weight * room < self.tolerance

    def _branches_needed(self, sample: Sample, logprobs: Sequence[Tensor]) -> int:
        """How many of the sample's branches are needed for certain, given the results of its first ones."""
        steps = self.keyword_steps(sample)
        gains = self.gains(steps, logprobs)
        done, productive = len(gains), sum(gain > self.min_gain for gain in gains)
        # tanh is concave, so nothing settles the reward sooner than a run of productive steps.
        while done < len(steps) and not self._is_settled(productive, len(steps) - done):
            done, productive = done + 1, productive + 1
        return 1 + len(_contexts(steps[:done]))


def _contexts(steps: list[int]) -> list[int]:
    return sorted({context for step in steps for context in (step - 1, step)})
