"""Dataclass fields that check their own values."""

import math
from collections.abc import Callable
from dataclasses import field, fields
from typing import Any, NamedTuple


class Rule(NamedTuple):
    """The values that an option takes, in words and as a test."""

    words: str
    accepts: Callable[[Any], bool]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _is_word(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


NUMBER = Rule("a finite number", _is_number)
POSITIVE = Rule("a number above 0", lambda value: _is_number(value) and value > 0)
NON_NEGATIVE = Rule("a number of at least 0", lambda value: _is_number(value) and value >= 0)
SHARE = Rule("a number from 0 to 1", lambda value: _is_number(value) and 0 <= value <= 1)
COUNT = Rule("a whole number of at least 0", lambda value: type(value) is int and value >= 0)
FLAG = Rule("true or false", lambda value: isinstance(value, bool))
TEXT = Rule("a string", lambda value: isinstance(value, str))
WORD = Rule("a string that is not blank", _is_word)
WORDS = Rule(
    "a list of one or more strings that are not blank",
    lambda value: isinstance(value, list | tuple) and bool(value) and all(map(_is_word, value)),
)


def one_of(*choices: str) -> Rule:
    return Rule(f"one of {', '.join(choices)}", lambda value: value in choices)


def option[T](default: T, rule: Rule) -> T:
    """A field that `check_options` holds to `rule`."""
    return field(default=default, metadata={"rule": rule})


def check_options(instance: Any) -> None:
    for entry in fields(instance):
        rule, value = entry.metadata.get("rule"), getattr(instance, entry.name)
        if rule and not rule.accepts(value):
            raise ValueError(f"option {entry.name}: expected {rule.words}, got {value!r}")
        if isinstance(value, list):  # Lists come from JSON and YAML; as tuples they keep the instance hashable.
            object.__setattr__(instance, entry.name, tuple(value))
