"""Draw the logs of one or several runs, and work out the length penalty that a run's start suggests."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from opera_cli.terminal import UserError, say
from opera_cli.writers import atomic_path

from .logs import Line, read_log

PANELS = [
    ("eval", "perplexity", "Held-out perplexity"),
    ("eval", "reasoning_tokens", "Held-out reasoning, tokens"),
    ("eval", "greedy_success", "Held-out greedy success"),
    ("metrics", "reward", "Reward"),
    ("metrics", "reward/reflection", "Reflection"),
    ("metrics", "reasoning_tokens", "Reasoning, tokens"),
    ("metrics", "answer_tokens", "Answer, tokens"),
    ("metrics", "flat_groups", "Share of groups without variance"),
    ("metrics", "entropy", "Entropy per token"),
    ("metrics", "kl", "KL per token"),
    ("metrics", "loss", "Loss"),
]
COLUMNS = 3
CALIBRATION_STEPS = 40


def plot_runs(folders: Sequence[Path], out: Path) -> None:
    runs = [{log: read_log(folder / f"{log}.jsonl") for log in ("metrics", "eval")} for folder in folders]
    for folder, logs in zip(folders, runs, strict=True):
        if not any(_series(logs[log], key) for log, key, _ in PANELS):
            raise UserError(f"{folder}: expected a run with metrics.jsonl or eval.jsonl")
    names = [folder.resolve().name for folder in folders]
    figure = draw(runs, names if len(set(names)) == len(names) else list(map(str, folders)))
    if out.suffix.lower()[1:] not in (formats := figure.canvas.get_supported_filetypes()):
        raise UserError(f"{out}: expected a name that ends in one of {', '.join(formats)}")
    with atomic_path(out) as draft:
        figure.savefig(draft, dpi=110)
    say(f"wrote {out}")
    for folder, logs in zip(folders, runs, strict=True):
        if advice := penalty_advice(logs["metrics"]):
            print(f"{folder}: {advice}")


def draw(runs: Sequence[dict[str, list[Line]]], names: Sequence[str]) -> Figure:
    panels = [(log, key, title) for log, key, title in PANELS if any(_series(run[log], key) for run in runs)]
    columns, rows = min(COLUMNS, len(panels)), math.ceil(len(panels) / COLUMNS)
    figure = Figure(figsize=(3.6 * columns, 2.5 * rows + 0.4), layout="constrained")
    handles = {}
    for place, (log, key, title) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, place)
        axes.set_title(title, fontsize="medium")
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(alpha=0.3)
        for index, run in enumerate(runs):
            if points := _series(run[log], key):
                marker = "o" if log == "eval" or len(points) == 1 else ""
                (handles[index],) = axes.plot(*zip(*points, strict=True), f"C{index}{marker}-", markersize=4)
    order = sorted(handles)
    legend = figure.legend([handles[i] for i in order], [names[i] for i in order], loc="outside upper center", ncols=4)
    for text in legend.get_texts():
        text.set_parse_math(False)  # A folder's name is not TeX.
    return figure


def penalty_advice(metrics: list[Line]) -> str | None:
    """r = ΔR / ΔL over the first steps of an RL run without the penalty.

    Each step has other prompts, so the changes are those of fitted lines, not of two noisy end points.
    """
    lines = [line for line in metrics[:CALIBRATION_STEPS] if line.get("reward") is not None]
    if len(lines) < 2 or "reward/penalty" in lines[0]:
        return None
    steps = [line["step"] for line in lines]
    gain, growth = np.polyfit(steps, [[line["reward"], line["reasoning_tokens"]] for line in lines], 1)[0]
    span = f"the first {steps[-1]} steps"
    if gain <= 0 or growth > -1e-9:
        return f"no length_penalty to suggest: over {span}, reward did not rise while reasoning shrank"
    return f"length_penalty r = {gain / -growth:.4g} (reward gained per reasoning token lost over {span})"


def _series(log: list[Line], key: str) -> list[tuple[int, float]]:
    return [(line.get("step", 0), line[key]) for line in log if line.get(key) is not None]
