"""The training loop that `sft` and `rl` share: step, log, evaluate, checkpoint, and resume from any of them."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
import torch
from rich.progress import Progress

from opera_cli.terminal import UserError

from . import checkpoint
from .config import TrainConfig
from .evaluate import evaluate, held_out
from .logs import Line
from .monitor import Monitor
from .policy import Policy
from .run import Run
from .task import Example, Task
from .update import Term, learning_rate, update


class Trainer(ABC):
    """Creating one checks the folder, the config and every row, and only then loads the model. It writes nothing."""

    def __init__(self, config: TrainConfig, *, resume: bool = False) -> None:
        self.config, self.run, self.task = config, Run(config, resume=resume), Task(config)
        examples = self.read()
        eval_examples = held_out(self.task, config.eval_data) if config.eval_data else []
        self.policy = self.load()
        self.task.bind(self.policy.actor)
        self.examples, self.eval_examples = self.task.fitting(examples, self.length), self.task.fitting(eval_examples)
        self.skipped = len(examples) - len(self.examples)
        self.eval_skipped = len(eval_examples) - len(self.eval_examples)
        parameters = self.policy.parameters.values()
        self.optimizer = torch.optim.AdamW(parameters, weight_decay=config.weight_decay, fused=True)
        self.times: dict[str, float] = {}

    @abstractmethod
    def read(self) -> list[Example]: ...

    @abstractmethod
    def learn(self, step: int) -> tuple[Line, list[Line]]:
        """Update the weights from this step's batch, and return its metrics and any samples to save."""

    @abstractmethod
    def length(self, example: Example) -> int:
        """The positions that the model needs to learn from this example."""

    def load(self) -> Policy:
        return Policy(self.config)

    def train(self) -> None:
        config, run = self.config, self.run
        with run.claim(self.task.digests(self.policy.actor)):
            if (run.folder / "final").exists() and config.steps == run.saved["steps"]:
                return run.say(f"{run.folder} has finished its {config.steps} steps")
            done = self._restore()
            with Monitor(run, done) as monitor, run.progress() as bar:
                row = bar.add_task(config.command, total=config.steps, completed=done)
                if not done:
                    self._evaluate(0, monitor, bar)
                for step in range(done + 1, config.steps + 1):
                    last = step == config.steps
                    monitor.log_step(*self.step(step))
                    if last or step % config.eval_every == 0:
                        self._evaluate(step, monitor, bar)
                    if config.save_every and (last or step % config.save_every == 0):
                        monitor.flush()
                        state = {"step": step, "logs": run.sizes()}
                        checkpoint.save(run.folder, self.policy.parameters, self.optimizer, state)
                    bar.advance(row)
            self.policy.export(run.folder / "final", self.task.tokenizer)
            run.say(f"saved the model to {run.folder / 'final'}")

    def step(self, step: int) -> tuple[Line, list[Line]]:
        """Step number `step`, counted from 1. It returns its lines for `metrics.jsonl` and `samples.jsonl`."""
        self.times = {}
        self.optimizer.param_groups[0]["lr"] = rate = learning_rate(self.config, step)
        with self.timed("step"):
            metrics, samples = self.learn(step)
        return {"step": step, **metrics, "learning_rate": rate, "skipped_prompts": self.skipped, **self.times}, samples

    def batch(self, step: int) -> list[Example]:
        """The step's examples for all processes, from one shuffle of the data after another."""
        size, count = self.config.prompts_per_step, len(self.examples)
        places = (divmod(position, count) for position in range((step - 1) * size, step * size))
        return [self.examples[_order(self.config.seed, epoch, count)[place]] for epoch, place in places]

    def update(self, terms: list[Term]) -> dict[str, float]:
        with self.timed("update"):
            return update(self.policy, self.optimizer, terms)

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.times[f"time/{phase}"] = self.times.get(f"time/{phase}", 0) + time.perf_counter() - start

    def _evaluate(self, step: int, monitor: Monitor, bar: Progress) -> None:
        if self.eval_examples:
            metrics, _ = evaluate(self.task, self.policy.actor, self.eval_examples, self.config.eval_samples, bar)
            monitor.log_eval({"step": step, **metrics, "skipped_prompts": self.eval_skipped})

    def _restore(self) -> int:
        """Go back to the last checkpoint, or to the start, and return the number of steps that it has made."""
        run, folder = self.run, checkpoint.latest(self.run.folder)
        state: Line = checkpoint.read_state(folder) if folder else {"step": 0, "logs": {}}
        finished = (run.folder / "final").exists()
        if finished and state["step"] < run.saved["steps"]:
            raise UserError(f"cannot extend {run.folder}: it has no checkpoint of its last step")
        if folder:
            checkpoint.load(folder, self.policy.parameters, self.optimizer)
            self.policy.refresh_actor()
        run.world.wait_for_everyone()
        if finished and run.world.is_main_process:
            (run.folder / "final").rename(run.folder / f"final-{state['step']}")
        run.begin(state["logs"])
        return state["step"]


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(count)  # Samples have their step, from 1, second.
