"""`opera-train`: a command for each config class, with a flag for each field. Heavy imports wait for the command."""

import inspect
import json
from dataclasses import MISSING, Field, fields
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from opera_cli.terminal import UserError, run

from .config import COMMANDS, Config, EvalConfig, RlConfig, SftConfig, SynthConfig

EXTRA = ("yaml", "pydantic", "peft", "matplotlib", "tensorboard")

app = typer.Typer(
    help="Train reasoning models with OPERA and likelihood rewards.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def main() -> None:
    run(app)


def execute(config: Config, *, resume: bool = False) -> None:
    """Run the command that `config` belongs to."""
    from .evaluate import evaluate_model
    from .rl import RlTrainer
    from .sft import SftTrainer
    from .synth import synthesize

    match config:
        case RlConfig():
            RlTrainer(config, resume=resume).train()
        case SftConfig():
            SftTrainer(config, resume=resume).train()
        case SynthConfig():
            synthesize(config, resume=resume)
        case EvalConfig():
            evaluate_model(config, resume=resume)


def _add_command(kind: type[Config]) -> None:
    def command(
        config: Annotated[str | None, typer.Option(help="A YAML file or a recipe's name; flags override it.")] = None,
        resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in --out.")] = False,
        **flags: Any,
    ) -> None:
        _require_extra()
        from .settings import resolve

        given = {name: value for name, value in flags.items() if value is not None}
        try:
            execute(resolve(kind, config, given, resume=resume), resume=resume)
        except FloatingPointError as error:
            raise UserError(f"stopped: {error}") from error

    *fixed, _ = inspect.signature(command).parameters.values()
    vars(command)["__signature__"] = inspect.Signature([*fixed, *map(_flag, fields(kind))])
    app.command(kind.command, help=kind.__doc__)(command)


def _flag(setting: Field) -> inspect.Parameter:
    """An option that is None unless given, so that it does not hide the config file's value."""
    kind: Any = setting.type
    if type(None) in get_args(kind):
        kind = get_args(kind)[0]
    default = "" if setting.default in (MISSING, None) else f"  [default: {setting.default}]"
    options: dict[str, Any] = {"help": setting.metadata["description"] + default, "show_default": False}
    if get_origin(kind) is dict:
        kind, options = dict, options | {"parser": json.loads, "metavar": "JSON"}
    elif get_origin(kind) is Literal:
        kind, options = str, options | {"metavar": "|".join(get_args(kind))}
    annotation = Annotated[kind | None, typer.Option(**options)]
    return inspect.Parameter(setting.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _require_extra() -> None:
    if missing := [module for module in EXTRA if find_spec(module) is None]:
        raise UserError(f"training needs {', '.join(missing)}: in a clone of the project, run pip install '.[train]'")


for _kind in COMMANDS.values():
    _add_command(_kind)


@app.command()
def plot(
    runs: Annotated[list[Path], typer.Argument(help="The folders of one or more runs.")],
    out: Annotated[Path | None, typer.Option(help="The picture to write; plot.png in the first run if unset.")] = None,
) -> None:
    """Draw runs side by side, and print the length penalty that each one's start suggests."""
    _require_extra()
    from .plot import plot_runs

    plot_runs(runs, out or runs[0] / "plot.png")
