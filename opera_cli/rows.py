"""Read a file as checked rows of prompt, completion and reference, in our layout, TRL's or verl's."""

import hashlib
import json
import math
import re
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any
from unicodedata import normalize

from opera_cli.readers import MAX_DEPTH, MAX_ROW_SIZE, TABLES, TOO_DEEP, TOO_LARGE, Records, format_of, plain_name
from opera_cli.terminal import UserError
from opera_cli.values import decoder, to_text

# Where each field is looked for, in order. A dot reaches into an object.
COLUMNS = {
    "prompt": ("prompt",),
    "completion": ("completion",),
    "reference": ("reference", "reward_model.ground_truth"),
    "group": ("group",),
    "task_type": ("task_type", "reward_model.task_type"),
}

_ABSENT = object()
_REASONING = {"reasoning_content", "reasoning", "thinking"}  # Servers differ in where a message holds it.
_MESSAGES = re.compile(rf"""\s*\[\s*\{{\s*["'](role|content|{"|".join(_REASONING)})["']\s*:""")
_IDS = re.compile(r"\[(0|[1-9][0-9]*)(, ?(0|[1-9][0-9]*))*\]")
_SURROGATE = re.compile("[\ud800-\udfff]")

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Row:
    number: int  # from 1
    where: str  # "traces.jsonl, row 3"
    data: dict[str, Any]  # every column, as it stood in the file
    prompt: str | Messages
    completion: str | Messages | list[int] | None
    reference: str | None
    group: str | None
    task_type: str | None

    @property
    def messages(self) -> Messages:
        """The prompt as messages: a text is one message from the user."""
        return [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt

    @property
    def group_key(self) -> str:
        """Equal for the rows of one group."""
        if self.group is not None:
            return digest(self.group)
        return digest(self.messages, self.reference, self.task_type == "math")

    @property
    def size(self) -> int:
        """About how many characters are scored."""
        return sum(len(str(part)) for part in (self.prompt, self.completion, self.reference))


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:32]


def parse_map(pairs: Iterable[str]) -> dict[str, str]:
    """["reference=answer"] as {"reference": "answer"}."""
    mapping: dict[str, str] = {}
    for pair in pairs:
        field, _, column = pair.partition("=")
        if (field := plain_name(field)) not in COLUMNS or not column.strip():
            raise UserError(f"--map expected FIELD=COLUMN with a field among {', '.join(COLUMNS)}; got {pair!r}")
        if mapping.setdefault(field, column) != column:
            raise UserError(f"--map names two columns for {field}: {mapping[field]!r} and {column!r}")
    return mapping


def read_rows(
    path: str | Path,
    *,
    required: Collection[str] = ("completion", "reference"),
    mapping: Mapping[str, str] | None = None,
) -> Iterator[Row]:
    """The rows of a file, or of standard input for "-", one at a time. Each has a prompt and the `required` fields."""
    path, unseen = Path(path), dict(mapping or {})
    columns = COLUMNS | {field: (column,) for field, column in unseen.items()}
    records = Records(path, [name for names in columns.values() for name in names])
    in_table = format_of(path) in TABLES
    # CSV has no lists, so its first completion tells whether that column holds token ids.
    holds_ids = None if format_of(path) in (".csv", ".tsv") else False
    for record in records:
        try:
            _check_record(record)
            found = {field: _find(record, names, in_table) for field, names in columns.items()}
            for field in ("prompt", *required):
                _require(field, found[field], columns[field][0], record)
            if holds_ids is not False and not _blank(cell := found["completion"]):
                is_ids = isinstance(cell, str) and bool(_IDS.fullmatch(cell))
                if holds_ids and not is_ids:
                    raise ValueError(f"expected token ids, as in the first completion, got {reprlib.repr(cell)}")
                holds_ids, found["completion"] = is_ids, json.loads(cell) if is_ids else cell
            row = _row(records, record, found)
        except RecursionError as error:
            raise UserError(f"{records.where}: {TOO_DEEP}") from error
        except ValueError as error:
            raise UserError(f"{records.where}: {error}") from error
        unseen = {field: column for field, column in unseen.items() if found[field] is _ABSENT}
        yield row
    if records.row == 1:
        raise UserError(f"{records.name}: no rows")
    for field, column in unseen.items():
        raise UserError(f"{records.name}: no row has the column {column!r} that --map names for {field}")


def _check_record(record: Any) -> None:
    if not isinstance(record, dict):
        raise ValueError(f"expected an object with named fields, got {reprlib.repr(record)}")
    level: list[Any] = [record]
    for _ in range(MAX_DEPTH):
        items = (item for value in level for item in (value.values() if isinstance(value, dict) else value))
        if not (level := [item for item in items if isinstance(item, dict | list)]):
            return
    raise ValueError(TOO_DEEP)


def _find(record: dict[str, Any], names: Iterable[str], in_table: bool) -> Any:
    """The value under the first name that has one; else a blank value; else _ABSENT."""
    values = [value for name in names if (value := _get(record, name)) is not _ABSENT]
    value = next((value for value in values if not _blank(value)), values[0] if values else _ABSENT)
    if in_table and isinstance(value, str) and _MESSAGES.match(value):
        return _json_cell(value)
    return value


def _get(record: Any, name: str) -> Any:
    if isinstance(record, str) and record.startswith("{"):  # an object in a table's cell
        record = _json_cell(record)
    if not isinstance(record, dict):
        return _ABSENT
    if name in record:
        return record[name]
    wanted = plain_name(name)
    keys = [key for key in record if plain_name(key) == wanted]
    if len(keys) > 1:
        raise ValueError(f"both {keys[0]!r} and {keys[1]!r} could be the column {name!r}")
    if keys:
        return record[keys[0]]
    outer, dot, inner = name.partition(".")
    return _get(_get(record, outer), inner) if dot else _ABSENT


def _json_cell(cell: str) -> Any:
    try:
        value = decoder.decode(cell)
    except json.JSONDecodeError as error:
        raise ValueError(f"messages or an object in a cell must be JSON ({error.msg}): {cell[:40]!r}") from error
    _check_record({"cell": value})
    return value


def _missing(value: Any) -> bool:
    return value is _ABSENT or value is None or (isinstance(value, float) and math.isnan(value))  # pandas writes NaN


def _blank(value: Any) -> bool:
    return _missing(value) or value == [] or (isinstance(value, str) and not value.strip())


def _require(field: str, value: Any, column: str, record: dict[str, Any]) -> None:
    if value is _ABSENT:
        present = ", ".join(repr(name[:40]) for name in list(record)[:12]) or "none"
        raise ValueError(f"missing field {column!r} (the row has {present}); name another with --map {field}=COLUMN")
    # A model can write nothing at all, and that is a sample like any other.
    if _missing(value) or (field != "completion" and _blank(value)):
        raise ValueError(f"{field!r} is {'null' if _missing(value) else 'empty'}")


def _row(records: Records, record: dict[str, Any], found: dict[str, Any]) -> Row:
    reference, group, task_type = (
        None if _blank(found[field]) else _text(field, found[field]) for field in ("reference", "group", "task_type")
    )
    row = Row(
        records.row,
        records.where,
        record,
        prompt=_text_or_messages("prompt", found["prompt"]),
        completion=_completion(found["completion"]),
        reference=reference,
        group=group and normalize("NFC", group).strip(),
        task_type=task_type and normalize("NFKC", task_type).strip().rstrip(".").casefold(),
    )
    if row.size > MAX_ROW_SIZE:
        raise ValueError(TOO_LARGE)
    return row


def _completion(value: Any) -> str | Messages | list[int] | None:
    if _missing(value):
        return None
    if isinstance(value, list) and all(type(item) is int and 0 <= item < 2**63 for item in value):
        return value or ""
    if isinstance(value, list) and len(value) > 1 and all(isinstance(item, dict) for item in value):
        raise ValueError(f"expected one message as the completion, got {len(value)}")
    return _text_or_messages("completion", value)


def _text_or_messages(field: str, value: Any) -> str | Messages:
    if isinstance(value, dict | list):
        return [_message(field, message) for message in (value if isinstance(value, list) else [value])]
    return _text(field, value)


def _message(field: str, given: Any) -> dict[str, Any]:
    if not isinstance(given, dict) or not given.keys() & {"content", "tool_calls", *_REASONING}:
        raise ValueError(f"expected {field!r} to be text or messages with a 'content', got {reprlib.repr(given)}")
    # Parquet gives every message every key, and chat templates ask which keys there are.
    message = {key: value for key, value in given.items() if value is not None}
    if field == "completion":
        message.setdefault("role", "assistant")
    content = message.setdefault("content", "")
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        message["content"] = "".join(_text(f"{field}.content", part["text"]) for part in content)
    for key in ("role", "content", *message.keys() & _REASONING):
        message[key] = _text(f"{field}.{key}", message.get(key))
    return message


def _text(field: str, value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal):
        raise ValueError(f"expected {field!r} to be text or a number, got {reprlib.repr(value)}")
    # A float column has no spelling, and a whole number in one is most often an integer that pandas widened.
    text = repr(value).removesuffix(".0") if type(value) is float else to_text(value)
    if found := _SURROGATE.search(text):
        raise ValueError(f"{field!r} holds half of a character, the lone surrogate {found[0]!a}")
    return text
