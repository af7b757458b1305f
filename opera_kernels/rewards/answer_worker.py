"""The process that runs math-verify for `answers.py`: a JSON request a line in, a verdict a line out."""

import json
import logging
import signal
import sys
from functools import lru_cache
from typing import Any

from math_verify import parse, verify


def judge(given: str, expected: str, whole: bool, exact: bool) -> str:
    found = _parse(given, whole)
    if not found:
        return "unparsable"
    if exact:
        return "correct" if found[-1] == expected else "wrong"  # The last item is the text that was found.
    return "correct" if verify(_parse(expected, True), found, timeout_seconds=None) else "wrong"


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
    judge("It is $\\frac{x}{2}$.", "0.5 x", whole=False, exact=False)  # The first call builds the parsers.
    print("ready", file=verdicts, flush=True)
    for line in sys.stdin:
        *request, timeout = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, timeout)
        verdict = judge(*request)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(verdict, file=verdicts, flush=True)


if __name__ == "__main__":
    main()
