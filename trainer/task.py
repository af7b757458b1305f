"""What every command shares: rows as token ids, completions in the reward's format, and their rewards."""

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from opera_cli.models import fingerprint, load_tokenizer
from opera_cli.rows import Row, digest, parse_map, read_rows
from opera_cli.terminal import UserError
from opera_kernels import rewards
from opera_kernels.scoring import Ids, max_positions

from .config import Config
from .sampling import Draft

TAIL = 48  # Tokens decoded to look for a tag or a keyword: enough for a long one spelled byte by byte.
MIN_ROOM = 32  # A prompt that leaves the model fewer positions than this to write in is too long.


class Example(NamedTuple):
    number: int  # Its place in the file, from 0.
    row: Row
    prompt: Ids


class Task:
    """Creating one loads the tokenizer and checks the reward, but loads no model."""

    def __init__(self, config: Config) -> None:
        self.config = config
        with blame("reward"):
            self.reward = rewards.get(config.reward, **config.reward_options)
        self.layout = self.reward.layout
        self.tokenizer = load_tokenizer(config.model, trust_remote_code=config.trust_remote_code)
        with blame("chat template"):
            options = config.chat_template_kwargs
            self.encoder = rewards.Encoder(self.tokenizer, self.layout, chat_template_kwargs=options)
        self.stop_ids = frozenset[int]()
        self.positions: int | None = None
        self._files: list[str] = []

    def bind(self, model: Any) -> None:
        """Take the stop tokens and the length limit from the loaded model."""
        self.stop_ids = rewards.stop_ids(self.tokenizer, model, self.config.chat_template_kwargs)
        self.positions = max_positions(model)

    def digests(self, model: Any) -> dict[str, str]:
        """What a run's results depend on, apart from its settings."""
        return {"data": digest(self._files), "starting model": fingerprint(model, self.tokenizer)}

    def read(self, path: str, required: Collection[str]) -> list[Example]:
        config, examples = self.config, []
        for number, row in enumerate(read_rows(path, required=required, mapping=parse_map(config.map))):
            with blame(row.where):
                prompt = rewards.encode_prompt(
                    self.tokenizer,
                    row.prompt,
                    system_prompt=config.system_prompt,
                    chat_template_kwargs=config.chat_template_kwargs,
                )
            examples.append(Example(number, row, prompt))
        self._files.append(digest([digest(example.row.data) for example in examples]))
        return examples

    def room(self, context_length: int) -> int:
        """The most tokens to sample after a context."""
        limit = self.config.max_new_tokens
        return min(limit, self.positions - context_length) if self.positions else limit

    def shortest(self, example: Example) -> int:
        """The positions that the prompt and a short completion take."""
        return len(example.prompt) + min(self.config.max_new_tokens, MIN_ROOM)

    def fitting(self, examples: list[Example], length: Callable[[Example], int] | None = None) -> list[Example]:
        """The examples whose `length`, by default `shortest`, is within the limits."""
        config = self.config
        limits = f"the model has {self.positions} positions"
        limits += f", max_prompt_tokens is {config.max_prompt_tokens}" if config.max_prompt_tokens else ""

        def fits(example: Example) -> bool:
            needed = (length or self.shortest)(example)
            return needed <= (self.positions or needed) and len(example.prompt) <= (config.max_prompt_tokens or needed)

        kept = list(filter(fits, examples))
        if len(kept) < len(examples):
            first = next(example for example in examples if not fits(example)).row.where
            if not kept:
                raise UserError(f"every row is too long, from {first} on: {limits}")
            skipped = f"{len(examples) - len(kept)} of {len(examples)} rows"
            warnings.warn(f"skipping {skipped} as too long, the first at {first}: {limits}", stacklevel=2)
        return kept

    def ids(self, text: str) -> list[int]:
        return self.encoder.ids(text).tolist()

    def decode(self, ids: Any) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def sample(self, example: Example, completion: Any) -> rewards.Sample:
        """A completion, split as the rewards split it. A row without a reference gets a stand-in that nobody reads."""
        return self.encoder.sample(example.prompt, completion, example.row.reference or "-", example.row.task_type)

    def given(self, example: Example) -> rewards.Sample:
        """The row's own completion. It may come from a model whose template opens the reasoning differently."""
        row, opening = example.row, self.encoder.opening(example.prompt)
        completion = row.completion
        if isinstance(completion, str) and self.layout.close_tag in completion:
            before, tag, after = completion.partition(self.layout.open_tag)
            if tag and not opening and not before.strip():
                completion = after.removeprefix("\n")
            elif self.layout.close_tag in before:
                completion = opening + completion
        with blame(row.where):
            item = self.sample(example, completion)
        if (highest := item.ids.max()) >= len(self.tokenizer):
            raise UserError(f"{row.where}: expected token ids below {len(self.tokenizer)}, got {highest}")
        return item

    def continued(self, item: rewards.Sample, draft: Draft) -> rewards.Sample:
        """The sample that `item` has become through a draft on one of its contexts."""
        completion = [*draft.context[item.prompt_length :], *draft.ids]
        return self.encoder.sample(item.prompt, completion, item.reference_text, item.task_type)

    def plan(
        self, model: Any, examples: Sequence[Example], groups: Sequence[Sequence[Any]], reward: rewards.Reward
    ) -> rewards.Plan:
        """The reward's work on one group of completion ids for each example."""
        members = [(place, example) for place, example in enumerate(examples) for _ in groups[place]]
        return rewards.Plan(
            model,
            self.tokenizer,
            [example.prompt for _, example in members],
            [ids for group in groups for ids in group],
            [example.row.reference for _, example in members],
            reward=reward,
            groups=[place for place, _ in members],
            task_types=[example.row.task_type for _, example in members],
            chat_template_kwargs=self.config.chat_template_kwargs,
        )

    def sample_row(self, example: Example, group: str, item: rewards.Sample, score: rewards.Score) -> dict[str, Any]:
        """A scored completion, as `opera-kernels explain` and `score` read it."""
        return {"group": group, **source_fields(example), "completion": item.text, **self.reward.record(score)}


class Completion(Draft):
    """A draft that opens and closes its reasoning as the config asks. Without `answer`, it ends at the closing tag."""

    def __init__(self, task: Task, prompt: Ids, seed: Sequence[int], *, answer: bool) -> None:
        super().__init__(prompt.tolist(), task.room(len(prompt)), task.stop_ids, seed)
        self.task, self.answer, self.budget = task, answer, task.config.reasoning_budget
        self.watching = not answer or self.budget is not None
        for token in task.ids(task.encoder.opening(prompt))[: self.limit] if task.config.prefill else ():
            self.insert(token)
        self._watch()

    def accept(self, token: int, logprob: float, entropy: float) -> None:
        super().accept(token, logprob, entropy)
        self._watch()

    def _watch(self) -> None:
        if not self.watching or self.stopped:
            return
        close_tag = self.task.layout.close_tag
        if close_tag in self.task.decode(self.ids[-TAIL:]):
            self.watching, self.stopped = False, not self.answer
        elif self.budget is not None and len(self.ids) >= self.budget and not self.forced:
            self.forced.extend(self.task.ids(close_tag))


def answer_context(item: rewards.Sample) -> Ids:
    """The prompt and the reasoning, closed by the format's bridge in place of any tag of its own."""
    return np.append(item.ids[: item.cuts[-1]], item.bridge)


def source_fields(example: Example) -> dict[str, Any]:
    """What a row that we write repeats of the row that it came from."""
    fields = {name: getattr(example.row, name) for name in ("prompt", "reference", "task_type")}
    return {name: value for name, value in fields.items() if value is not None}


@contextmanager
def blame(where: str) -> Iterator[None]:
    """Show the library's refusal of some input as one line that says where the input came from."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise UserError(f"{where}: {error}") from error
