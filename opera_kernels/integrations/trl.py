"""This library's rewards as a reward function for TRL's `GRPOTrainer`, scored by the live policy."""

import warnings
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from opera_kernels import rewards
from opera_kernels.scoring import is_sharded, unwrap

_WATCHED_GROUPS = 16  # A few flat groups in a row are ordinary; nearly all of this many are not.


class _Row(NamedTuple):
    prompt: list[int]
    completion: list[int]
    reference: Any
    task_type: str | None


def reward_function(
    model: Any,
    tokenizer: Any,
    reward: str | rewards.Reward = "opera",
    *,
    reference_column: str = "reference",
    max_tokens: int | None = None,
    **options: Any,
) -> "RewardFunction":
    """A function for `GRPOTrainer`'s `reward_funcs`. It reads the dataset's reference and `task_type` columns.

    `model` is the policy, or None if the trainer loads the policy itself. `options` are the reward's.
    """
    chosen = rewards.get(reward, **options)
    if chosen.has_advantage:
        raise ValueError(
            f"TRL cannot train with {chosen.name}: a group shares one reward, so TRL's advantages would all be 0. "
            f"Use `opera-train rl --reward {chosen.name}`, or the logprob reward."
        )
    return RewardFunction(model, tokenizer, chosen, reference_column, max_tokens)


class RewardFunction:
    """TRL hands each process a slice of the batch, which may split a group.

    So the processes gather the rows and each scores whole groups: a prompt is computed once, and identical completions
    tie exactly.
    """

    def __init__(
        self, model: Any, tokenizer: Any, reward: rewards.Reward, reference_column: str, max_tokens: int | None
    ) -> None:
        self.model, self.tokenizer, self.reward = model, tokenizer, reward
        self.reference_column, self.max_tokens = reference_column, max_tokens
        self.__name__ = reward.name  # The name that TRL logs.
        self._flat: deque[bool] = deque(maxlen=_WATCHED_GROUPS)
        self._warned = False

    def __call__(
        self,
        prompts: Sequence[Any],
        completion_ids: Sequence[list[int]],
        log_metric: Callable[[str, float], None] | None = None,
        log_extra: Callable[[str, list[Any]], None] | None = None,
        **columns: Any,
    ) -> list[float]:
        # A method of the trainer is the only way to its group size, chat template and wrapped model.
        owner = getattr(log_metric, "__self__", None)
        trainer = owner if hasattr(owner, "num_generations") else None
        rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        own_rows = self._rows(trainer, prompts, completion_ids, columns)
        rows = _gathered(own_rows, world)
        groups = _groups(trainer, rows)
        scored = self._score(trainer, rows, groups[rank::world])
        by_index = dict(_gathered(scored, world))
        scores = rewards.Scores((by_index[index] for index in range(len(rows))), groups, 0, 0)

        own = slice(rank * len(prompts), (rank + 1) * len(prompts))
        if log_metric:
            self._log(scores, log_metric)
        if log_extra:
            log_extra(f"{self.__name__}_status", [score.status for score in scores[own]])
        if rank == 0:
            self._watch(scores)
        return _filled(scores)[own]

    def _rows(
        self, trainer: Any, prompts: Sequence[Any], completion_ids: Sequence[list[int]], columns: dict[str, Any]
    ) -> list[_Row]:
        if self.reference_column not in columns:
            raise ValueError(
                f"expected a dataset column {self.reference_column!r} with the references: add it, name another with "
                "reference_column=, and leave remove_unused_columns=False"
            )
        references = [str(item) if isinstance(item, int | float) else item for item in columns[self.reference_column]]
        task_types = columns.get("task_type", [None] * len(prompts))
        prompt_ids = _prompt_ids(trainer, self.tokenizer, prompts)
        return [_Row(*row) for row in zip(prompt_ids, completion_ids, references, task_types, strict=True)]

    def _score(self, trainer: Any, rows: list[_Row], groups: list[list[int]]) -> list[tuple[int, rewards.Score]]:
        indices = [index for group in groups for index in group]
        plan = rewards.Plan(
            self._scorer(trainer),
            self.tokenizer,
            [rows[index].prompt for index in indices],
            [rows[index].completion for index in indices],
            [rows[index].reference for index in indices],
            reward=self.reward,
            groups=[group[0] for group in groups for _ in group],
            task_types=[rows[index].task_type for index in indices],
            chat_template_kwargs=_template_options(trainer),
        )
        return list(zip(indices, plan.run(self.max_tokens), strict=True))

    def _scorer(self, trainer: Any) -> Any:
        """The policy in the wrappers that the trainer has put around it, such as PEFT's and FSDP's."""
        if trainer is None or (self.model is not None and unwrap(self.model) is not unwrap(trainer.model)):
            return self.model
        return trainer.model_wrapped if is_sharded(trainer.model_wrapped) else trainer.model

    def _log(self, scores: rewards.Scores, log_metric: Callable[[str, float], None]) -> None:
        # TRL averages each metric over the processes. All of them log the whole batch's, so their keys agree.
        statuses = scores.statuses
        shares = {f"status/{status}": statuses[status] / len(scores) for status in (*rewards.STATUSES, *statuses)}
        for name, value in (rewards.part_means(scores) | shares).items():
            log_metric(f"rewards/{self.__name__}/{name}", value)

    def _watch(self, scores: rewards.Scores) -> None:
        self._flat.extend(scores.flat_groups())
        if len(self._flat) == _WATCHED_GROUPS and not self._warned:
            message = rewards.flat_warning(self.reward, sum(self._flat), len(self._flat))
            if message:
                self._warned = True
                warnings.warn(message, stacklevel=2)


def _gathered(items: list[Any], world: int) -> list[Any]:
    parts = [items] * world
    if world > 1:
        dist.all_gather_object(parts, items)
    return [item for part in parts for item in part]


def _template_options(trainer: Any) -> dict[str, Any]:
    if trainer is None:
        return {}
    return {"tools": trainer.tools or None, "chat_template": trainer.chat_template, **trainer.chat_template_kwargs}


def _prompt_ids(trainer: Any, tokenizer: Any, prompts: Sequence[Any]) -> list[list[int]]:
    """The ids that TRL sampled after. It does not put a plain string through the chat template."""
    if isinstance(prompts[0], str):
        has_bos = tokenizer.bos_token is not None and prompts[0].startswith(tokenizer.bos_token)
        return tokenizer(list(prompts), add_special_tokens=not has_bos)["input_ids"]
    options = _template_options(trainer)
    return [rewards.encode_prompt(tokenizer, prompt, chat_template_kwargs=options).tolist() for prompt in prompts]


def _groups(trainer: Any, rows: list[_Row]) -> list[list[int]]:
    """Runs of `num_generations`. Outside a trainer, the rows with the same prompt, reference and task type."""
    size = trainer and (trainer.num_generations if trainer.model.training else trainer.num_generations_eval)
    groups: dict[Any, list[int]] = {}
    for index, row in enumerate(rows):
        groups.setdefault(index // size if size else repr(row._replace(completion=[])), []).append(index)
    return list(groups.values())


def _filled(scores: rewards.Scores) -> list[float]:
    """A missing reward becomes its group's lowest. TRL would make it 0, the best log-probability there is."""

    def lowest(among: Sequence[rewards.Score], default: float) -> float:
        return min((score.reward for score in among if score.reward is not None), default=default)

    floor, floors = lowest(scores, 0.0), {}
    for group, members in zip(scores.groups, scores.by_group(), strict=True):
        floors.update(dict.fromkeys(group, lowest(members, floor)))
    return [floors[index] if score.reward is None else score.reward for index, score in enumerate(scores)]
