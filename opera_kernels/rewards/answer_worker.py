"""The process that runs math-verify for `answers.py`: a JSON request a line in, a verdict a line out."""

import json
import logging
import signal
import sys
from functools import lru_cache
from typing import Any

from math_verify import parse, verify


def judge(given: str, whole: bool, expected: str, expected_whole: bool, exact: bool) -> str:
    found = _parse(given, whole)
    if not found:
        return "unparsable"
    if exact:
        return "correct" if found[-1] == expected else "wrong"  # The last item is the text that was found.
    wanted = _parse(expected, expected_whole) or _parse(expected, True)
    equal = verify(wanted, found, timeout_seconds=None) and not _are_small_and_unequal(wanted[0], found[0])
    return "correct" if equal else "wrong"


def _are_small_and_unequal(*values: Any) -> bool:
    """math-verify rounds to six decimals, under which all small numbers are equal."""
    if not all(getattr(value, "is_number", False) and value.is_real for value in values):
        return False
    left, right = (value.evalf() for value in values)
    size = max(abs(left), abs(right))
    return bool(size < 1e-3 and abs(left - right) > 1e-3 * size)


@lru_cache(maxsize=4096)  # A reference comes once for each member of its group.
def _parse(text: str, whole: bool) -> list[Any]:
    if whole:
        text = "\\boxed{" + text.removesuffix(".").replace("\n", " ") + "}"
    return parse(text, parsing_timeout=None)


def main() -> None:
    verdicts, sys.stdout = sys.stdout, sys.stderr  # A library's print must not pass for a verdict.
    logging.disable()
    # The timer's signal ends the process even inside C code, and even if the parent is gone. It counts CPU time,
    # so a busy machine turns no right answer into a timeout.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    judge("It is $\\frac{x}{2}$.", False, "0.5 x", True, exact=False)  # The first call builds the parsers.
    print("ready", file=verdicts, flush=True)
    for line in sys.stdin:
        *request, timeout = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, timeout)
        verdict = judge(*request)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(verdict, file=verdicts, flush=True)


if __name__ == "__main__":
    main()
