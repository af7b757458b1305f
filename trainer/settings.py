"""Build one validated config from a run's saved settings, a YAML file and flags, each overriding the one before."""

import re
from dataclasses import asdict, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from opera_cli.terminal import UserError
from opera_kernels import rewards

from .config import COMMANDS, Config

RECIPES = Path(__file__).with_name("recipes")
SAVED = "config.yaml"


class _Yaml(yaml.SafeLoader):
    """Reads 1e-5 as a number, as YAML 1.2 does. PyYAML would want 1.0e-5."""


class _YamlWriter(yaml.SafeDumper):
    """Quotes the texts that `_Yaml` would read as numbers."""


_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
yaml.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, None, _Yaml, _YamlWriter)


def resolve[C: Config](kind: type[C], source: str | None, flags: dict[str, Any], *, resume: bool = False) -> C:
    """`source` is a file or a recipe's name. With `resume`, what is not given comes from the run in `out`."""
    settings = _merge(kind, read(_locate(source), kind) if source else {}, flags)
    if resume and (saved := Path(str(settings.get("out", "")), SAVED)).exists():
        settings = _merge(kind, read(saved, kind), settings)
    return validate(kind, settings)


def read(path: Path, kind: type[Config]) -> dict[str, Any]:
    """A file's settings for one command: those at the top that it has, and over them those in its own section."""
    try:
        document = yaml.load(path.read_bytes(), _Yaml)
    except yaml.YAMLError as error:
        raise UserError(f"{path}: {error}") from error
    if not isinstance(document, dict):
        raise UserError(f"{path}: expected `name: value` lines, got {type(document).__name__}")
    sections = {command: document.pop(command) for command in COMMANDS if command in document}
    if sections and kind.command not in sections:
        raise UserError(f"{path} has settings for {', '.join(sections)}, and none for {kind.command}")
    section = sections.get(kind.command) or {}
    if not isinstance(section, dict):
        raise UserError(f"{path}: expected `name: value` lines under {kind.command}, got {section!r}")
    foreign = _names(*COMMANDS.values()) - _names(kind)
    return _merge(kind, {name: value for name, value in document.items() if name not in foreign}, section)


def validate[C: Config](kind: type[C], settings: dict[str, Any]) -> C:
    for setting in fields(kind):
        # YAML reads words such as "no" and "on" as booleans, and pydantic would take those for 0 and 1.
        if isinstance(value := settings.get(setting.name), bool) and setting.type is not bool:
            raise UserError(f"{setting.name}: expected a number or text, got {value}")
    try:
        return TypeAdapter(kind).validate_python(settings)
    except ValidationError as error:
        raise UserError("; ".join(_explain(kind, fault) for fault in error.errors())) from error


def dump(config: Config) -> str:
    return yaml.dump({config.command: asdict(config)}, Dumper=_YamlWriter, allow_unicode=True, sort_keys=False)


def _locate(source: str) -> Path:
    recipes = {path.stem: path for path in sorted(RECIPES.glob("*.yaml"))}
    if Path(source).is_file():
        return Path(source)
    if source not in recipes:
        raise UserError(f"--config expected a file or a recipe among {', '.join(recipes)}; got {source!r}")
    return recipes[source]


def _merge(kind: type[Config], under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Mappings such as `reward_options` merge key by key, so that a flag can change one option of a recipe."""
    if "reward" in over and isinstance(options := under.get("reward_options"), dict):
        lost = _options(under.get("reward", kind.reward)) - _options(over["reward"])
        under = under | {"reward_options": {name: value for name, value in options.items() if name not in lost}}
    nested = [name for name, value in over.items() if isinstance(value, dict) and isinstance(under.get(name), dict)]
    return under | over | {name: under[name] | over[name] for name in nested}


def _options(reward: Any) -> set[str]:
    try:
        return _names(type(rewards.get(reward)))
    except (ValueError, TypeError):  # The reward that is used is checked later, with its options.
        return set()


def _names(*kinds: type) -> set[str]:
    return {setting.name for kind in kinds for setting in fields(kind)}


def _explain(kind: type[Config], fault: Any) -> str:
    name = ".".join(map(str, fault["loc"]))
    if not name:
        return fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "missing":
        return f"{name} is required: pass --{name}, or set it in the config"
    if fault["type"] == "unexpected_keyword_argument":
        close = get_close_matches(name, _names(kind), n=1)
        return f"{kind.command} has no setting {name!r}" + "".join(f" (did you mean {match!r}?)" for match in close)
    return f"{name}: {fault['msg'].removeprefix('Input ')}, got {fault['input']!r}"
