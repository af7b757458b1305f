"""What the commands show: one-line errors and warnings, progress bars and tables."""

import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Table

LOG_INTERVAL = 30  # seconds between lines of progress in a log

# Without markup, emoji codes and highlighting, whatever a user's file holds is shown as it is.
console = Console(stderr=True, markup=False, emoji=False, highlight=False)
results = Console(markup=False, emoji=False, highlight=False)


class UserError(ValueError):
    """A fault that the user can mend. `run` shows its message and no traceback."""


def run(app: Callable[[], object]) -> None:
    """Run a command, with each warning and each fault of the user's or the system's as one line."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}", style="yellow")
        try:
            app()
        except (UserError, OSError) as error:
            say("; ".join([f"error: {_cause(error)}", *getattr(error, "__notes__", [])]), style="red")
            sys.exit(1)
        except KeyboardInterrupt:
            sys.exit(130)


def say(message: str, style: str | None = None) -> None:
    """Print one line. Control characters are spelled out, so that no text can drive the terminal."""
    line = " ".join(part.strip() for part in message.strip().split("\n"))
    console.print("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line), style=style, soft_wrap=True)


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """On standard output, unless it has no rows."""
    table = Table(title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*map(figure, row))
    if table.row_count:
        results.print(table)


def figure(value: object) -> str:
    """A result for people to read: about four digits, and a dash for none."""
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "-" if value is None else str(value)


def tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in Counter(counts).most_common())


def progress_bar(*, disable: bool = False) -> Progress:
    """A bar that leaves standard output alone, and vanishes when it is done."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        console=console,
        redirect_stdout=False,
        transient=True,
        disable=disable or not console.is_terminal,
    )


@contextmanager
def meter(label: str, total: float, *, start: float = 0, shown: bool = True) -> Iterator[Callable[[float], None]]:
    """Yields a function that shows how much of `total` is done: as a bar, or in a log as a line now and then."""
    due = time.monotonic() + LOG_INTERVAL

    def show(done: float) -> None:
        nonlocal due
        bar.update(task, completed=done)
        if shown and bar.disable and time.monotonic() >= due:
            say(f"{label}: {done / total:.0%}")
            due = time.monotonic() + LOG_INTERVAL

    with progress_bar(disable=not shown) as bar:
        task = bar.add_task(label, total=total, completed=int(start))
        yield show


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)
