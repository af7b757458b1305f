"""One call of a reward: its samples, their groups, and the branches that the model must score."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict

import torch
import torch.distributed as dist
from torch import Tensor

from opera_kernels.rewards.base import Logprobs, Reward, flatten, to_host, unflatten
from opera_kernels.rewards.likelihoods import Likelihood
from opera_kernels.rewards.registry import REWARDS, get
from opera_kernels.rewards.samples import Encoder, Sample
from opera_kernels.rewards.scores import Score, Scores
from opera_kernels.scoring import (
    Branch,
    BranchScores,
    Progress,
    check_vocabulary,
    is_table,
    max_positions,
    table_rows,
    unwrap,
)


class SampleError(ValueError):
    """Bad input in the sample at `index`."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(index, cause)
        self.index, self.cause = index, cause

    def __str__(self) -> str:
        return f"sample {self.index}: {self.cause}"


class SampleOptions(TypedDict, total=False):
    """The keyword arguments that every entry point hands on to `Plan`."""

    groups: Sequence[Hashable] | None
    task_types: Sequence[str | None] | None
    system_prompt: str | None
    chat_template_kwargs: Mapping[str, Any] | None


class Plan:
    """Tokenises and checks the arguments of `score`, and runs nothing.

    `run` then scores them. To add branches of your own to the same tree, call `score_branches` with `branches` first
    and hand its result to `scores`, `values` or `logprobs`.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        prompts: Sequence[Any],
        completions: Sequence[Any],
        references: Sequence[Any],
        *,
        reward: str | Reward = "opera",
        groups: Sequence[Hashable] | None = None,
        task_types: Sequence[str | None] | None = None,
        system_prompt: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self.model, self.reward = model, get(reward)
        prompts, references = (
            table_rows(batch, kind, model, tokenizer) if is_table(batch) else batch
            for batch, kind in ((prompts, "prompt"), (references, "reference"))
        )
        count = len(_column("completions", completions))
        kinds = [_task_type(index, kind) for index, kind in enumerate(_column("task_types", task_types, count))]
        runs_model = any(map(self.reward.needs_model, kinds))
        if runs_model and model is None:
            raise ValueError(f"expected a model, which the {self.reward.name} reward runs on these samples; got None")
        self._limit = max_positions(model) if runs_model else None
        encoder = Encoder(
            tokenizer,
            self.reward.layout,
            model=model if isinstance(model, torch.nn.Module) else None,
            system_prompt=system_prompt,
            chat_template_kwargs=chat_template_kwargs,
        )
        columns = _column("prompts", prompts, count), completions, _column("references", references, count), kinds
        vocabulary = unwrap(model).config.get_text_config().vocab_size if runs_model else None
        rows = enumerate(zip(*columns, strict=True))
        self.samples = [_sample(encoder, vocabulary, index, row) for index, row in rows]
        self.groups = _find_groups(self.samples, _column("groups", groups, count))
        planned = [self.branches_of(sample) for sample in self.samples]
        self.too_long = [own is None for own in planned]
        self.sample_branches = [own or [] for own in planned]

    @property
    def branches(self) -> list[Branch]:
        return flatten(self.sample_branches)

    def branches_of(self, sample: Sample) -> list[Branch] | None:
        """None for a sample that is too long for the model."""
        if not self.reward.needs_model(sample.task_type):
            return []
        branches = self.reward.branches(sample)
        return branches if self._limit is None or self.reward.positions(sample, branches) <= self._limit else None

    def run(self, max_tokens: int | None = None, progress: Progress | None = None) -> Scores:
        # A rank may have to take part in the other ranks' passes, even with nothing of its own to score.
        collective = self.model is not None and self.reward.needs_model() and dist.is_initialized()
        if not collective and not any(self.sample_branches):
            return self.collect([[] for _ in self.samples], 0)
        return self.collect(*self.reward.compute(self.model, self.samples, self.sample_branches, max_tokens, progress))

    def scores(self, scored: BranchScores) -> Scores:
        return self.collect(unflatten(to_host(scored), self.sample_branches), scored.tokens)

    def logprobs(self, scored: BranchScores) -> Logprobs:
        """For each sample, each branch's per-token log-probabilities, on the device and with their gradients."""
        return unflatten(scored.logprobs, self.sample_branches)

    def values(self, scored: BranchScores) -> Tensor:
        """The rewards [B] with their gradients, and NaN for a sample that is too long."""
        reward, logprobs = as_likelihood(self.reward), self.logprobs(scored)
        # Starting from the model's output keeps the result in its graph, even when no sample fits.
        values_B = scored.logprobs[:0].double().sum() + scored.logprobs.new_full([len(self.samples)], torch.nan)
        values = list(values_B.double())
        for group in map(self.scorable, self.groups):
            if group:
                own_G = torch.stack([reward.value(logprobs[index][0].double()) for index in group])
                for index, value in zip(group, reward.pool(own_G), strict=True):
                    values[index] = value + reward.penalty(self.samples[index].reasoning_tokens)
        return (torch.stack(values) if values else values_B).to(reward.dtype)

    def scorable(self, group: list[int]) -> list[int]:
        return [index for index in group if not self.too_long[index]]

    def measure(self, sample: Sample, logprobs: Sequence[Tensor] | None) -> Score:
        """A sample's score before it meets its group. Without `logprobs` it is too long."""
        score = Score(None, "too_long") if logprobs is None else self.reward.measure(sample, logprobs)
        parts = dict.fromkeys(self.reward.columns) | score.parts
        return replace(score, parts=parts, reasoning_tokens=sample.reasoning_tokens)

    def settle(self, group: list[Score]) -> list[Score]:
        """The final scores of a group's measured members."""
        return self.reward.penalise(self.reward.compare(group)) if group else []

    def collect(self, logprobs: Logprobs, tokens: int) -> Scores:
        scores = [
            self.measure(sample, None if too_long else own)
            for sample, own, too_long in zip(self.samples, logprobs, self.too_long, strict=True)
        ]
        for group in map(self.scorable, self.groups):
            for index, score in zip(group, self.settle([scores[index] for index in group]), strict=True):
                scores[index] = score
        pairs = zip(self.samples, self.sample_branches, strict=True)
        separate = sum(self.reward.separate_tokens(sample, own) for sample, own in pairs if own)
        return Scores(scores, self.groups, tokens, separate)


def as_likelihood(reward: Reward) -> Likelihood:
    if not isinstance(reward, Likelihood):
        names = ", ".join(name for name, kind in REWARDS.items() if kind.differentiable)
        raise ValueError(f"expected a likelihood reward ({names}), got {reward.name}")
    return reward


def _column(name: str, values: Any, count: int | None = None) -> Sequence[Any]:
    if values is None and count is not None:
        return [None] * count
    if isinstance(values, str | Mapping) or not hasattr(values, "__len__"):
        raise TypeError(f"expected a list with one item per sample as {name}, got {type(values).__name__}")
    if count is not None and len(values) != count:
        raise ValueError(f"expected {count} {name}, one per completion, got {len(values)}")
    return [item.tolist() if isinstance(item, Tensor) else item for item in values]  # Tensors do not hash by value.


def _task_type(index: int, task_type: Any) -> str | None:
    if task_type is not None and not isinstance(task_type, str):
        raise SampleError(index, f"expected a string or None as the task type, got {task_type!r}")
    return (task_type or "").strip().lower() or None


def _sample(encoder: Encoder, vocabulary: int | None, index: int, row: tuple[Any, ...]) -> Sample:
    try:
        sample = encoder.sample(*row)
        if vocabulary:
            check_vocabulary(sample.ids, vocabulary, "the prompt or completion")
            check_vocabulary(sample.reference, vocabulary, "the reference")
    except (TypeError, ValueError) as error:
        raise SampleError(index, str(error)) from error
    return sample


def _find_groups(samples: list[Sample], names: Sequence[Hashable]) -> list[list[int]]:
    """Samples with the same name or, without one, the same task, wherever they stand."""
    groups: dict[Hashable, tuple[dict[str, Any], list[int]]] = {}
    for index, (sample, name) in enumerate(zip(samples, names, strict=True)):
        task = {
            "prompt": sample.prompt.tobytes(),
            "reference": sample.reference.tobytes(),
            "task type": sample.task_type,
        }
        key = (name,) if name is not None else (task["prompt"], task["reference"], sample.task_type == "math")
        first, members = groups.setdefault(key, (task, []))
        if name is not None and (differing := [part for part in task if task[part] != first[part]]):
            raise SampleError(index, f"its {differing[0]} differs from that of the first sample in group {name!r}")
        members.append(index)
    return [members for _, members in groups.values()]
