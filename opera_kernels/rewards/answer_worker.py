"""The process that runs math-verify for `answers.py`: a JSON request a line in, a verdict a line out."""

import json
import logging
import signal
import sys

from math_verify import parse, verify


def judge(given: str, expected: str, whole: bool, exact: bool) -> str:
    found = parse(_as_formula(given) if whole else given, parsing_timeout=None)
    if not found:
        return "unparsable"
    if exact:
        return "correct" if found[-1] == expected else "wrong"  # The last item is the text that was found.
    wanted = parse(_as_formula(expected), parsing_timeout=None)
    return "correct" if verify(wanted, found, timeout_seconds=None) else "wrong"


def _as_formula(text: str) -> str:
    return "\\boxed{" + text.removesuffix(".").replace("\n", " ") + "}"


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
