"""One step of reinforcement learning: sample groups, reward them, and update on the objective in `objectives`.

A group stays whole on one process, so its prompt is computed once and its advantages need no communication.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, stdev
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor

from opera_cli.terminal import UserError
from opera_kernels import ref_logprob, rewards
from opera_kernels.scoring import Branch, score_branches

from .config import RlConfig
from .logs import Line, mean
from .loop import Trainer
from .objectives import Rollout, grpo_terms, rloo_terms
from .policy import Policy
from .run import share
from .sampling import Draft, sample
from .task import Completion, Example
from .update import Term

Groups = list[list[Rollout]]


class RlTrainer(Trainer):
    config: RlConfig

    def read(self) -> list[Example]:
        config, reward = self.config, self.task.reward
        if reward.has_advantage and config.objective != "rloo":
            raise UserError(f"{reward.name} expects the rloo algorithm, got {config.objective}")
        if config.group_size == 1 and (reward.has_advantage or not self.direct):
            learner = f"{config.objective} with {reward.name}"
            raise UserError(f"{learner} learns by comparing completions: expected a group_size of at least 2, got 1")
        return self.task.read(config.data, ("reference",))

    @property
    def direct(self) -> bool:
        """Whether the objective holds the reward's own gradient."""
        return self.config.objective == "rloo" and self.task.reward.differentiable

    def length(self, example: Example) -> int:
        task, row = self.task, example.row
        reference = row.reference if task.reward.needs_model(row.task_type) else None
        return task.shortest(example) + len(task.ids(reference or ""))

    def load(self) -> Policy:
        return Policy(self.config, keep_start=self.config.kl > 0)

    def learn(self, step: int) -> tuple[Line, list[Line]]:
        config, slots = self.config, share(list(enumerate(self.batch(step))))
        with self.timed("sample"):
            drafts = self.sample(step, slots)
        with self.timed("reward"):
            groups, scores = self.reward([example for _, example in slots], drafts)
        with self.timed("kl"):
            self.compare_with_start(_flat(groups))
        terms = self.terms(groups)
        updates = [self.update(terms) for _ in range(config.updates_per_step)]
        trained = {name: fmean(values[name] for values in updates) for name in updates[0]}
        rows = [
            {"step": step}
            | self.task.sample_row(example, f"{step}-{slot}", r.sample, r.score)
            | {"truncated": not r.draft.stopped}
            for (slot, example), group in zip(slots, groups, strict=True)
            for r in group
            if config.samples_every and (step == 1 or step % config.samples_every == 0)
        ]
        return self.summary(_flat(groups), scores) | trained, gather_object(rows)

    def sample(self, step: int, slots: Sequence[tuple[int, Example]]) -> list[list[Draft]]:
        config, task, members = self.config, self.task, range(self.config.group_size)
        groups: list[list[Draft]] = [
            [Completion(task, e.prompt, (config.seed, step, slot, i), answer=task.reward.needs_answer) for i in members]
            for slot, e in slots
        ]
        heat = config.temperature
        sample(self.policy.actor, _flat(groups), batch=config.sample_batch, temperature=heat, scored_at=heat)
        return groups

    def reward(self, examples: list[Example], drafts: list[list[Draft]]) -> tuple[Groups, rewards.Scores]:
        config, actor = self.config, self.policy.actor
        plan = self.task.plan(actor, examples, [[draft.ids for draft in group] for group in drafts], self.task.reward)
        if self.direct and plan.branches:
            scores, slopes = scores_and_slopes(plan)
        else:
            scores, slopes = plan.run(), [[] for _ in plan.samples]
        rollouts = []
        for draft, item, score, own in zip(_flat(drafts), plan.samples, scores, slopes, strict=True):
            actions_T = torch.tensor(draft.sampled, device=actor.device)
            rollouts.append(Rollout(draft, item, score, actions_T, own, config.mask_truncated and not draft.stopped))
        return [[rollouts[index] for index in group] for group in plan.groups], scores

    @torch.no_grad()
    def compare_with_start(self, rollouts: list[Rollout]) -> None:
        if not (self.config.kl and rollouts):
            return
        prompts, completions = [r.sample.prompt for r in rollouts], [r.sample.completion for r in rollouts]
        with self.policy.start() as model:
            logps = ref_logprob(model, prompts, completions, reduction="none", temperature=self.config.temperature)
        sums = [logp_T.where(r.actions_T, 0).double().sum() for r, logp_T in zip(rollouts, logps, strict=True)]
        for rollout, logp_T, total in zip(rollouts, logps, torch.stack(sums).tolist(), strict=True):
            rollout.start_logp_T, rollout.log_ratio = logp_T, rollout.draft.logprob - total

    def terms(self, groups: Groups) -> list[Term]:
        if self.config.objective == "rloo":
            return _flat([rloo_terms(group, self.config) for group in groups])
        step_tokens = sum(gather_object([sum(r.draft.sampled) for r in _flat(groups) if not r.masked]))
        return _flat([grpo_terms(group, self.config, step_tokens) for group in groups])

    def summary(self, rollouts: list[Rollout], scores: rewards.Scores) -> Line:
        """The metrics of the step's samples, over all processes."""
        own = [
            (len(d.ids), r.sample.answer_tokens, not d.stopped, sum(d.sampled), d.entropy, r.log_ratio)
            for r in rollouts
            for d in [r.draft]
        ]
        tokens, answer, truncated, actions, entropy, log_ratio = np.mean(gather_object(own), axis=0).tolist()
        groups, flat = gather_object(scores.by_group()), gather_object(scores.flat_groups())
        everyone: list[rewards.Score] = _flat(groups)
        signals = [[score.signal for score in group if score.signal is not None] for group in groups]
        statuses = Counter(score.status for score in everyone)
        return {
            "reward": mean(score.reward for score in everyone),
            "reward_std": mean(stdev(group) if len(group) > 1 else 0.0 for group in signals if group),
            **{f"reward/{name}": value for name, value in rewards.part_means(everyone).items()},
            **{f"status/{name}": statuses[name] for name in rewards.STATUSES},
            "groups": len(flat),
            "flat_groups": mean(flat),
            "completion_tokens": tokens,
            "reasoning_tokens": mean(score.reasoning_tokens for score in everyone),
            "answer_tokens": answer if self.task.reward.needs_answer else None,
            "truncated": truncated,
            "entropy": entropy / actions if actions else None,
            "kl": log_ratio / actions if actions and self.config.kl else None,
        }


def scores_and_slopes(plan: rewards.Plan) -> tuple[rewards.Scores, list[list[tuple[Branch, Tensor]]]]:
    """The scores, and each sample's `Rollout.slopes`. Autograd finds these from the reward's own formula."""
    with torch.no_grad():
        scored = score_branches(plan.model, plan.branches)
    scored.logprobs.requires_grad_()
    (slope_N,) = torch.autograd.grad(plan.values(scored).nansum(), scored.logprobs)
    slopes = zip(plan.sample_branches, plan.logprobs(replace(scored, logprobs=slope_N)), strict=True)
    return plan.scores(scored), [list(zip(branches, own, strict=True)) for branches, own in slopes]


def _flat(groups: Sequence[Sequence[Any]]) -> list[Any]:
    return [member for group in groups for member in group]
