"""Supervised fine-tuning: the mean negative log-probability of the step's target tokens.

traces      prompt                      -> the row's completion
reference   prompt                      -> empty reasoning, then the reference
warm_start  prompt + the row's reasoning -> the reference
"""

from functools import partial

import numpy as np
from torch import Tensor

from opera_cli.terminal import UserError
from opera_kernels import rewards
from opera_kernels.scoring import Ids

from .config import SftConfig
from .logs import Line
from .loop import Trainer
from .run import share
from .task import Example, answer_context, blame
from .update import Term

NEEDS = {"traces": ("completion",), "reference": ("reference",), "warm_start": ("completion", "reference")}


class SftTrainer(Trainer):
    config: SftConfig

    def read(self) -> list[Example]:
        config, task = self.config, self.task
        examples = task.read(config.data, NEEDS.get(config.form or "", ()))
        self.form = config.form or ("traces" if any(e.row.completion is not None for e in examples) else "reference")
        with blame(config.model):
            self.end_of_turn = rewards.Format("think").terminator(task.tokenizer, config.chat_template_kwargs)
        self.pairs = [self.pair(example) for example in examples]
        return examples

    def length(self, example: Example) -> int:
        return sum(map(len, self.pairs[example.number]))

    def pair(self, example: Example) -> tuple[Ids, Ids]:
        """The context, and the target that carries the loss."""
        task, row = self.task, example.row
        for name in NEEDS[self.form]:
            if getattr(row, name) is None:
                raise UserError(f"{row.where}: the {self.form} form of sft needs a {name}")
        if self.form == "traces":
            return example.prompt, self.trace(example)
        if self.form == "reference":
            item = task.sample(example, task.encoder.opening(example.prompt))
            context, lead = example.prompt, [item.completion, item.bridge]
        else:
            item = task.given(example)
            context, lead = answer_context(item), []
        ending = [self.end_of_turn] if item.target[-1] != self.end_of_turn[0] else []
        return context, np.concatenate([*lead, item.target, *ending])

    def trace(self, example: Example) -> Ids:
        """The completion and one stop token. A text that was cut off gets none: it must not teach stopping there."""
        task, item = self.task, self.task.given(example)
        if not len(text := item.ids[item.prompt_length : item.length]):
            raise UserError(f"{example.row.where}: the traces form of sft needs a completion")
        opened = task.layout.open_tag in item.text or not task.encoder.opening(example.prompt)
        truncated = str(example.row.data.get("truncated")).strip().casefold() in ("true", "1")
        return text if truncated or (opened and not item.closed) else np.append(text, self.end_of_turn)

    def learn(self, step: int) -> tuple[Line, list[Line]]:
        pairs = [self.pairs[example.number] for example in self.batch(step)]
        tokens = sum(len(target) for _, target in pairs)
        terms = [Term(context, target, partial(_loss, tokens)) for context, target in share(pairs)]
        return self.update(terms) | {"tokens": tokens}, []


def _loss(step_tokens: int, logp_T: Tensor) -> dict[str, Tensor]:
    return {"loss": -logp_T.sum() / step_tokens}
