"""A value as JSON or as a spreadsheet cell, and back, with every number spelled as it arrived."""

import base64
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any

# A table needs its columns before its first row, so a writer may ask for the rows more than once.
Rows = Callable[[], Iterable[dict[str, Any]]]

# Apostrophes in front count too, so that `unguard` undoes `guard` exactly.
_FORMULA = re.compile(r"'*(?:\s*[=+\-@＝＋－＠]|[\t\r])")
_SIGNED_NUMBER = re.compile(r"[+-](?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")


class Number(float):
    """A JSON float that keeps its spelling: as references, 1.50 and 1.5 are different tokens."""

    def __init__(self, text: str) -> None:
        self.text = text


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice")
    return result


decoder = json.JSONDecoder(parse_float=Number, object_pairs_hook=_object)


def to_json(value: Any) -> str:
    """Standard JSON on one line. It has no NaN or infinity, so these become null and 1e999."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{to_json(str(key))}: {to_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(to_json, value)) + "]"
    if isinstance(value, Number | Decimal):
        return to_text(value)
    if isinstance(value, float) and not math.isfinite(value):
        return {math.inf: "1e999", -math.inf: "-1e999"}.get(value, "null")
    text = json.dumps(value, ensure_ascii=False, default=to_text)
    # JSON allows these bare, but some readers end a line at them and some terminals obey them.
    return re.sub("[\x7f-\x9f\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", text)


def to_text(value: Any) -> str:
    """Text as it is, lists and objects as JSON, bytes as Base64, and nothing as the empty string."""
    if isinstance(value, Number):
        return value.text
    if isinstance(value, Decimal):
        return format(value, "f")
    if isinstance(value, dict | list | tuple | bool):
        return to_json(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return "" if value is None else str(value)


def guard(cell: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _SIGNED_NUMBER.fullmatch(cell) else cell


def unguard(cell: str) -> str:
    return cell[1:] if guard(cell[1:]) == cell else cell
