"""Where metrics go: the logs, TensorBoard and the terminal, with a warning when a run has gone wrong."""

import warnings
from collections.abc import Iterator, Sequence
from statistics import fmean

from torch.utils.tensorboard import SummaryWriter

from opera_kernels import rewards

from .logs import Line, read_log
from .run import Run

WINDOW = 5  # Steps that are averaged before anything is judged.
COLLAPSED = 0.25  # The share of its first length at which text has collapsed.
SHOWN = ("loss", "reward", "perplexity", "greedy_success", "reasoning_tokens", "time/step")


class Monitor:
    """Logs from the step after `done`. It does nothing outside the main process."""

    def __init__(self, run: Run, done: int) -> None:
        self.run, self.warned = run, set[str]()
        self.history: list[Line] = []
        self.board = None
        if run.world.is_main_process:
            self.history = read_log(run.folder / "metrics.jsonl")
            self.board = SummaryWriter(run.folder / "tensorboard", purge_step=done + 1 if done else 0)

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, *_: object) -> None:
        if self.board:
            self.board.close()

    def flush(self) -> None:
        if self.board:
            self.board.flush()

    def log_step(self, metrics: Line, samples: list[Line]) -> None:
        if not self.board:
            return
        if samples:
            self.run.append("samples.jsonl", samples)
        self._log("metrics.jsonl", "train", metrics)
        self.history.append(metrics)
        last = metrics["step"] == getattr(self.run.config, "steps", None)
        if last or len(self.history) >= WINDOW:
            for kind, message in troubles(self.history, self.run.config.reward):
                if kind not in self.warned:
                    self.warned.add(kind)
                    warnings.warn(f"step {metrics['step']}: {message}", stacklevel=2)

    def log_eval(self, metrics: Line) -> None:
        self._log("eval.jsonl", "eval", metrics)

    def _log(self, file: str, section: str, metrics: Line) -> None:
        if not self.board:
            return
        self.run.append(file, [metrics])
        known = {name: value for name, value in metrics.items() if value is not None and name != "step"}
        for name, value in known.items():
            self.board.add_scalar(f"{section}/{name}", value, metrics["step"])
        shown = "  ".join(f"{name} {known[name]:.4g}" for name in SHOWN if name in known)
        self.run.say(f"{section} {metrics['step']}  {shown}")


def troubles(history: Sequence[Line], reward: str) -> Iterator[tuple[str, str]]:
    """The kind and the message of whatever is wrong with the last steps of an RL run."""
    first, recent = history[:WINDOW], history[-WINDOW:]
    if "groups" not in recent[0]:
        return
    flat = round(sum(line["groups"] * (line["flat_groups"] or 0) for line in recent))
    if message := rewards.flat_warning(reward, flat, sum(line["groups"] for line in recent)):
        yield "reward", message
    counts = {status: sum(line.get(f"status/{status}", 0) for line in recent) for status in rewards.STATUSES}
    if 2 * counts["too_long"] > sum(counts.values()):
        yield "too_long", "most samples and their references are too long for the model; lower max_new_tokens"
    for kind, advice in (("reasoning", "a length penalty, KL or a warm start"), ("answer", "min_answer_ratio or KL")):
        if recent[0][f"{kind}_tokens"] is not None:
            before, now = (fmean(line[f"{kind}_tokens"] for line in lines) for lines in (first, recent))
            if now < COLLAPSED * before:
                yield kind, f"the {kind} has collapsed from {before:.0f} to {now:.0f} tokens; {advice} can hold it"
