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

    def fitting(self, examples: list[Example]) -> list[Example]:
        return self.task.fitting(examples, lambda example: sum(map(len, self.pairs[example.number])))

    def pair(self, example: Example) -> tuple[Ids, Ids]:
        """The context, and the target that carries the loss."""
        task, row = self.task, example.row
        for name in NEEDS[self.form]:
            if not getattr(row, name):
                raise UserError(f"{row.where}: the {self.form} form of sft needs a {name}")
        if self.form == "traces":
            item = task.given(example)
            target = item.ids[item.prompt_length :]
            # A text that was cut off must not teach the model to stop there.
            if target[-1] != self.end_of_turn[0] and row.data.get("truncated") not in (True, "true"):
                target = np.append(target, self.end_of_turn)
            return example.prompt, target
        if self.form == "reference":
            item = task.sample(example, task.opening(example.prompt))
            context, lead = example.prompt, [item.ids[item.prompt_length :], item.bridge]
        else:
            item = task.given(example)
            context, lead = answer_context(item), []
        ending = [self.end_of_turn] if item.target[-1] != self.end_of_turn[0] else []
        return context, np.concatenate([*lead, item.target, *ending])

    def learn(self, step: int) -> tuple[Line, list[Line]]:
        pairs = [self.pairs[example.number] for example in self.batch(step)]
        tokens = sum(len(target) for _, target in pairs)
        terms = [Term(context, target, partial(_loss, tokens)) for context, target in share(pairs)]
        return self.update(terms) | {"tokens": tokens}, []


def _loss(step_tokens: int, logp_T: Tensor) -> dict[str, Tensor]:
    return {"loss": -logp_T.sum() / step_tokens}
