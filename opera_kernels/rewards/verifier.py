"""The verifier reward, Base RL in Kwiatkowski et al. (2026)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from opera_kernels.rewards.answers import verify
from opera_kernels.rewards.base import Reward
from opera_kernels.rewards.options import FLAG, POSITIVE, Rule, option
from opera_kernels.rewards.samples import Sample
from opera_kernels.rewards.scores import Score
from opera_kernels.scoring import Branch

_SECONDS = Rule("seconds above 0 and at most 3600", lambda value: POSITIVE.accepts(value) and value <= 3600)


@dataclass(frozen=True, kw_only=True)
class ChecksAnswers(Reward):
    """The options and the verdict of the rewards that check an answer."""

    exact: bool = option(False, FLAG)
    timeout: float = option(5.0, _SECONDS)

    def check(self, sample: Sample) -> tuple[str, str]:
        """The verdict, and the status."""
        if not sample.answer:
            return "unparsable", "empty_answer" if sample.closed else "unclosed"
        verdict = verify(sample.answer, sample.reference_text, exact=self.exact, timeout=self.timeout)
        if verdict == "unparsable" and self.format == "answer" and "\\boxed" not in sample.answer:
            verdict = "wrong"  # Whatever stands between the answer tags is an answer.
        return verdict, "timeout" if verdict == "timeout" else "ok"


class Verifier(ChecksAnswers):
    """100 for a correct answer, 10 for a wrong one, and 0 where there is no answer to extract."""

    name = "verifier"
    parts: ClassVar[dict[str, type]] = {"correct": bool, "well_formed": bool}

    def needs_model(self, task_type: str | None = None) -> bool:
        return False

    def branches(self, sample: Sample) -> list[Branch]:
        return []

    def measure(self, sample: Sample, logprobs: Sequence[Tensor]) -> Score:
        verdict, status = self.check(sample)
        reward = {"correct": 100.0, "wrong": 10.0, "timeout": 10.0, "unparsable": 0.0}[verdict]
        return Score(reward, status, {"correct": verdict == "correct", "well_formed": verdict != "unparsable"})
