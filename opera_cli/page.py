"""The page of `explain`: ranks, plot coordinates and marked text, handed to an escaping template."""

import base64
import hashlib
import math
import re
from collections.abc import Iterable, Iterator
from importlib.resources import files
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from opera_cli.rows import Row
from opera_cli.terminal import figure

if TYPE_CHECKING:
    from opera_kernels.rewards import Profile, Score


class Trace(NamedTuple):
    row: Row
    score: "Score"
    profile: "Profile"


class Group:
    """A group's traces, best first, with one scale for all their plots so that they can be compared by eye."""

    def __init__(self, traces: list[Trace]) -> None:
        self.first = traces[0].row
        self.traces = sorted(traces, key=lambda trace: (trace.score.signal is None, -(trace.score.signal or 0)))
        logprobs = [value for trace in traces for value in trace.profile.logprobs if math.isfinite(value)]
        low, high = min(logprobs, default=0.0), max(logprobs, default=0.0)
        margin = max(0.08 * (high - low), 0.05)  # Rounding noise must not fill a plot.
        self.low, self.high = low - margin, high + margin

    def rank(self, trace: Trace) -> int | None:
        """Equal rewards share a rank, and no reward has none."""
        if (signal := trace.score.signal) is None:
            return None
        return 1 + sum(other.score.signal is not None and other.score.signal > signal for other in self.traces)

    def y(self, logprob: float) -> float:
        """Per cent from the plot's top. An impossible reference lies on the floor."""
        return round(100 * min((self.high - logprob) / (self.high - self.low), 1), 2)

    @property
    def levels(self) -> list[float]:
        return ticks(self.low, self.high)


def ticks(low: float, high: float, smallest: float = 0) -> list[float]:
    """Two to six round numbers from `low` to `high`, at least `smallest` apart."""
    rough = max((high - low) / 5, smallest)
    power = 10 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    return [round(count * step, 6) for count in range(math.ceil(low / step), math.floor(high / step) + 1)]


def render(groups: Iterable[Group], *, keywords: re.Pattern[str], **context: Any) -> Iterator[str]:
    """The page, piece by piece."""

    def split_at_keywords(text: str) -> list[str]:
        """Plain text and keywords by turns."""
        edges = [0, *(edge for match in keywords.finditer(text) for edge in match.span()), len(text)]
        return [text[start:end] for start, end in pairwise(edges)]

    environment = Environment(
        loader=PackageLoader("opera_cli"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": _typeset, "split_at_keywords": split_at_keywords}
    # The page's security policy names its own script by hash, so that no other could run.
    script = files("opera_cli").joinpath("templates/explain.js").read_text(encoding="utf-8")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    template = environment.get_template("explain.html")
    return template.generate(groups=groups, ticks=ticks, script=script, script_hash=script_hash, **context)


def _typeset(value: object) -> str:
    return figure(value).replace("-", "−")
