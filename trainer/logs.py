"""The lines of a run's logs. Nothing here loads torch."""

import json
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any

from opera_cli.terminal import UserError

Line = dict[str, Any]


def mean(values: Iterable[float | None]) -> float | None:
    """The mean of the values that are known; a log has null where there are none."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def read_log(path: Path) -> list[Line]:
    """The whole lines of a log that may be missing, or in the middle of a write."""
    try:
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []
    except ValueError as error:
        raise UserError(f"{path}: expected a JSON object on each line ({error})") from error
