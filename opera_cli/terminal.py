"""What the commands say on standard error: one-line errors and warnings, and progress bars."""

import re
import sys
import warnings
from collections.abc import Callable

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn

# Without markup, emoji codes and highlighting, whatever a user's file holds is shown as it is.
console = Console(stderr=True, markup=False, emoji=False, highlight=False)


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
    line = re.sub(r"\s*\n\s*", " ", message.strip())
    console.print("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line), style=style, soft_wrap=True)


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


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)
