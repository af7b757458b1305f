"""Scores each sample's branches a few at a time, for a reward that may not need them all."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from opera_kernels.rewards.base import Logprobs, compute_branches, flatten, to_host, unflatten
from opera_kernels.rewards.samples import Sample
from opera_kernels.scoring import Branch, PrefixCache, Progress

# How many of a sample's branches are needed, given the results of the first ones.
Needed = Callable[[Sample, Sequence[Tensor]], int]


def compute_in_rounds(
    model: Any,
    samples: list[Sample],
    branches: list[list[Branch]],
    needed: Needed,
    max_tokens: int | None,
    progress: Progress | None,
) -> tuple[Logprobs, int]:
    """Like `compute_branches`, but a sample's results may stop before its last branch.

    Each prompt and each trunk is still computed once. Progress counts the tokens that all branches would take.
    """
    may_stop = {index for index, own in enumerate(branches) if own and needed(samples[index], []) < len(own)}
    by_prompt: dict[bytes, list[int]] = {}
    for index, sample in enumerate(samples):
        if branches[index]:
            by_prompt.setdefault(sample.prompt.tobytes(), []).append(index)
    cached = [members for members in by_prompt.values() if may_stop.intersection(members)]
    left_out = {index for members in cached for index in members}
    work = [sample.end + len(own) * len(sample.reference) for sample, own in zip(samples, branches, strict=True)]
    total, done = sum(work), sum(work) - sum(work[index] for index in left_out)
    report = progress or (lambda done, total: None)

    whole = [[] if index in left_out else own for index, own in enumerate(branches)]
    logprobs, tokens = compute_branches(model, whole, max_tokens, lambda part, of: report(done * part // of, total))
    for members in cached:
        rounds = _Rounds(PrefixCache(model, max_tokens=max_tokens).extend(samples[members[0]].prompt), needed)
        at_once = [index for index in members if index not in may_stop]
        for index, own in zip(at_once, rounds.score(rounds.prompt, [branches[i] for i in at_once]), strict=True):
            logprobs[index] = own
        for index in members:
            if index in may_stop:
                logprobs[index] = rounds.until_settled(samples[index], branches[index])
            done += work[index]
            report(done, total)
        tokens += rounds.tokens
    return logprobs, tokens


class _Rounds:
    """The rounds of the samples of one prompt."""

    def __init__(self, prompt: PrefixCache, needed: Needed) -> None:
        self.prompt, self.needed, self.tokens = prompt, needed, len(prompt)
        self._results: dict[tuple[bytes, bytes], list[Tensor]] = {}

    def score(self, cache: PrefixCache, branches: list[list[Branch]]) -> Logprobs:
        scored = cache.score_branches(flatten(branches))
        self.tokens += scored.tokens
        return unflatten(to_host(scored), branches)

    def until_settled(self, sample: Sample, branches: list[Branch]) -> list[Tensor]:
        key = sample.ids[: sample.end].tobytes(), sample.reference.tobytes()  # Identical completions tie exactly.
        if key not in self._results:
            trunk = self.prompt.fork().extend(sample.ids[sample.prompt_length : sample.end - 1])
            self.tokens += len(trunk) - len(self.prompt)
            logprobs = self._results[key] = []
            while (count := self.needed(sample, logprobs)) > len(logprobs):
                logprobs += self.score(trunk, [branches[len(logprobs) : count]])[0]
        return self._results[key]
