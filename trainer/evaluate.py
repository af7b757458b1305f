"""Evaluation: sample traces at temperature 1, or take another model's, and measure what follows them.

L is the log-probability of the reference and terminator, m tokens, after a trace and the bridge. Answers are written
from that same context. Every evaluation uses the same seeds, so two of them differ by the weights alone.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from accelerate.utils import gather_object
from rich.progress import Progress

from opera_cli.rows import digest
from opera_cli.terminal import UserError
from opera_cli.values import to_json
from opera_kernels import rewards

from .config import EvalConfig
from .logs import Line, mean, read_log
from .policy import load
from .run import Run, share
from .sampling import Draft, sample
from .task import Completion, Example, Task, answer_context

TRACE, ANSWER = 2**32 - 1, 2**32 - 2  # These stand where a training seed has its step.

Traces = Mapping[int, Sequence[Any]]  # For each example's number, the ids of its completions.


class Result(NamedTuple):
    """What one trace led to. The two verdicts are None where there is nothing to check."""

    likelihood: rewards.Score
    score: rewards.Score
    greedy: bool | None
    sampled: bool | None
    row: Line


def evaluate_model(config: EvalConfig, *, resume: bool = False) -> None:
    run, task = Run(config, resume=resume), Task(config)
    examples = held_out(task, config.data)
    traces = read_traces(task, config.traces, examples) if config.traces else None
    model = load(config)
    task.bind(model)
    kept = task.fitting(examples, (lambda example: len(example.prompt) + 1) if traces else None)
    with run.claim(task.digests(model)):
        if not (finished := read_log(run.folder / "eval.jsonl")):
            with run.progress() as bar:
                metrics, rows = evaluate(task, model, kept, config.eval_samples, bar, traces)
            finished = [metrics | {"skipped_prompts": len(examples) - len(kept)}]
            run.begin({})
            run.append("samples.jsonl", rows)
            run.append("eval.jsonl", finished)
        if run.world.is_main_process:
            print(to_json(finished[0]))


def held_out(task: Task, path: str) -> list[Example]:
    """One example for each distinct prompt and reference, so that a file of traces can serve."""
    distinct: dict[str, Example] = {}
    for example in task.read(path, ("reference",)):
        distinct.setdefault(digest(example.row.prompt, example.row.reference), example)
    return list(distinct.values())


def read_traces(task: Task, path: str, examples: Sequence[Example]) -> Traces:
    found = defaultdict(list)
    for trace in task.read(path, ("completion",)):
        found[trace.prompt.tobytes()].append(task.given(trace).completion)
    for example in examples:
        if example.prompt.tobytes() not in found:
            raise UserError(f"{example.row.where}: {path} has no completion for this prompt")
    return {example.number: found[example.prompt.tobytes()] for example in examples}


def evaluate(
    task: Task, model: Any, examples: Sequence[Example], count: int, bar: Progress, traces: Traces | None = None
) -> tuple[Line, list[Line]]:
    """The metrics of `count` traces for each example, and a row for each trace. Every process must make the call."""
    own, size = share(examples), max(1, task.config.sample_batch // count)
    results: dict[int, list[Result]] = {}
    line = bar.add_task("eval", total=len(own))
    for start in range(0, len(own), size):
        chunk = own[start : start + size]
        given = traces or _sample_traces(task, model, chunk, count)
        results |= _measure(task, model, chunk, [given[example.number][:count] for example in chunk])
        bar.advance(line, len(chunk))
    bar.remove_task(line)
    results = dict(gather_object(list(results.items())))
    groups = [results[example.number] for example in examples]
    return summarise(groups), [result.row for group in groups for result in group]


def summarise(groups: Sequence[Sequence[Result]]) -> Line:
    results = [result for group in groups for result in group]
    statuses = Counter(result.likelihood.status for result in results)
    pooled, per_prompt = rewards.length_correlations([[result.score for result in group] for group in groups])
    scored = [[result.likelihood for result in group if result.likelihood.reward is not None] for group in groups]
    return {
        "prompts": len(groups),
        "greedy_success": mean(mean(result.greedy for result in group) for group in groups),
        "sampled_success": mean(mean(result.sampled for result in group) for group in groups),
        **(_likelihoods([group for group in scored if group], max(map(len, groups))) if any(scored) else {}),
        "reward": mean(result.score.reward for result in results),
        **{f"reward/{name}": value for name, value in rewards.part_means(result.score for result in results).items()},
        "reasoning_tokens": mean(result.likelihood.reasoning_tokens for result in results),
        "length_correlation_pooled": pooled,
        "length_correlation_per_prompt": per_prompt,
        **{f"status/{name}": statuses[name] for name in ("ok", "unclosed", "too_long")},
    }


def _likelihoods(groups: Sequence[Sequence[rewards.Score]], count: int) -> Line:
    """Each prompt weighs the same, however many of its `count` traces have a score."""
    sums = [np.array([score.logprob for score in group]) for group in groups]
    mean_P = np.array([logprobs.mean() for logprobs in sums])
    lengths_P = np.array([group[0].target_tokens for group in groups])
    per_answer = np.mean(mean_P / lengths_P)
    metrics = {
        "expected_exact_match": np.mean([np.exp(logprobs).mean() for logprobs in sums]),
        "logprob_per_token": mean_P.sum() / lengths_P.sum(),
        "logprob_per_answer": per_answer,
        "perplexity": np.exp(-per_answer),
        f"logprob_mc{count}": np.mean([np.logaddexp.reduce(logprobs) - np.log(len(logprobs)) for logprobs in sums]),
    } | {"logprob_mc1": mean_P.mean()}
    return {name: float(value) for name, value in metrics.items()}


def _sample_traces(task: Task, model: Any, examples: Sequence[Example], count: int) -> Traces:
    seed = task.config.seed
    groups = {
        e.number: [Completion(task, e.prompt, (seed, TRACE, e.number, i), answer=False) for i in range(count)]
        for e in examples
    }
    sample(model, [draft for group in groups.values() for draft in group], batch=task.config.sample_batch)
    return {number: [draft.ids for draft in group] for number, group in groups.items()}


def _measure(
    task: Task, model: Any, examples: Sequence[Example], traces: Sequence[Sequence[Any]]
) -> dict[int, list[Result]]:
    plan = task.plan(model, examples, traces, _sibling(task.reward, rewards.Logprob))
    items, likelihoods = plan.samples, plan.run()
    owners = [(example, i) for example, own in zip(examples, traces, strict=True) for i in range(len(own))]
    seeds = [(task.config.seed, ANSWER, example.number, i) for example, i in owners]
    verified = isinstance(task.reward, rewards.Verifier)
    checked = [(verified or item.task_type == "math") and not plan.too_long[i] for i, item in enumerate(items)]
    sampled = _answered(task, model, items, seeds, [check or task.reward.needs_answer for check in checked], 1.0)
    greedy = _answered(task, model, items, seeds, checked, 0.0)
    scores = likelihoods
    if task.reward != plan.reward:
        read = sampled if task.reward.needs_answer else items
        completions = [[read[i].completion for i in group] for group in plan.groups]
        scores = task.plan(model, examples, completions, task.reward).run()
    verifier, results = _sibling(task.reward, rewards.Verifier), defaultdict(list)
    for i, (example, _) in enumerate(owners):
        first, second = (verifier.measure(own[i], []).correct if checked[i] else None for own in (greedy, sampled))
        row = task.sample_row(example, str(example.number + 1), sampled[i], scores[i])
        results[example.number].append(Result(likelihoods[i], scores[i], first, second, row))
    return results


def _sibling(reward: rewards.Reward, kind: type[rewards.Reward]) -> rewards.Reward:
    """A reward of another kind that reads completions as this one does."""
    names = ("format", "open_tag", "close_tag", "exact", "timeout")
    return kind(**{name: getattr(reward, name) for name in names if hasattr(reward, name) and hasattr(kind, name)})


def _answered(
    task: Task, model: Any, items: list[rewards.Sample], seeds: Sequence[Any], wanted: list[bool], temperature: float
) -> list[rewards.Sample]:
    """The traces, the wanted ones followed by the bridge and an answer of up to `max_new_tokens`."""
    drafts = {}
    for i in np.flatnonzero(wanted).tolist():
        context = answer_context(items[i]).tolist()
        drafts[i] = Draft(context, task.room(len(context)), task.stop_ids, seeds[i])
    sample(model, list(drafts.values()), batch=task.config.sample_batch, temperature=temperature)
    return [task.continued(item, drafts[i]) if i in drafts else item for i, item in enumerate(items)]
