"""The `opera-kernels` command line. Each command imports its work when it runs, so that --help is quick."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option, Typer

from opera_cli.settings import Settings
from opera_cli.terminal import run

app = Typer(
    help="Rewards for reasoning traces, from the log-probability of a reference answer.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

MaxGroups = Annotated[int | None, Option(metavar="N", min=1, help="Take only the file's first N groups.")]


def _with_settings(function: Callable[..., None]) -> Callable[..., None]:
    """Give a command, in place of its first parameter, the fields of `Settings` as arguments and flags."""
    shared = inspect.signature(Settings).parameters
    _, *own = inspect.signature(function).parameters.values()
    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*shared.values(), *own)]

    def command(**values: Any) -> None:
        function(Settings(**{name: values.pop(name) for name in shared}), **values)

    command.__name__, command.__doc__ = function.__name__, function.__doc__
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return command


@app.command()
@_with_settings
def score(
    settings: Settings,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="Ends in .jsonl, .json, .csv, .tsv or .parquet. Default: standard output."),
    ] = None,
    restart: Annotated[bool, Option("--restart", help="Discard what an interrupted job has saved.")] = False,
) -> None:
    """Write each row back with its reward. An interrupted job goes on where it stopped."""
    from opera_cli.score import score_file

    score_file(settings, None if str(out) == "-" else out, restart=restart)


@app.command()
@_with_settings
def explain(
    settings: Settings,
    out: Annotated[Path, Option(metavar="FILE", help="The HTML page to write.")],
    max_groups: MaxGroups = None,
) -> None:
    """Draw where each trace gained and lost, as one HTML page."""
    from opera_cli.explain import explain_file

    explain_file(settings, out, max_groups)


@app.command()
@_with_settings
def audit(
    settings: Settings,
    out: Annotated[Path | None, Option(metavar="FILE", help="Also write the figures as JSON.")] = None,
    max_groups: MaxGroups = None,
) -> None:
    """Measure whether a reward can be trusted on this model and these traces."""
    from opera_cli.audit import audit_file

    audit_file(settings, out, max_groups)


@app.command()
def info(
    check: Annotated[bool, Option("--check", help="Compare every backend with the reference, here.")] = False,
) -> None:
    """Show the versions, and the backend that each op uses and why."""
    from opera_cli.info import check_backends, show_backends

    show_backends()
    if check and not check_backends():
        raise Exit(1)


def main() -> None:
    run(lambda: app(prog_name="opera-kernels"))
