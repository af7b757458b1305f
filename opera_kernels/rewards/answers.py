"""Finds the final answer in a text and checks it against a reference.

SymPy can compute for hours inside one call that no thread can interrupt, so math-verify runs in worker processes
that end themselves when their time is up. A thread takes an idle worker or starts one.
"""

import atexit
import contextlib
import json
import os
import re
import subprocess
import sys
from functools import lru_cache
from pathlib import Path

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")  # An escaped brace is matched so that it is skipped.
_COMMAND = re.compile(r"\\(?:text[a-z]*|mbox|mathrm|begin|end)\{[^{}]*\}|\\[A-Za-z]+|\\[\\$]")
_PROSE = re.compile(r"[$\n]|\\[(\[]|\*\*\S+\*\*|[A-Za-z]{4}|[A-Za-z]{2}:?\s+\w|[\u3040-\u9fff\uac00-\ud7af]")
_WORDS = re.compile(r"[A-Za-z ]{4,}|[A-Z]{2,3}")
_DELIMITER = re.compile(r"\$|\\[(\[]")
# What ends a formula that stands in prose: a word, the end of a sentence, bold marks, or East Asian text.
_BREAK = re.compile(r"(?<![\w\\{])(?:\d*[A-Za-z]{2,}|[aI](?= [a-z]{2}))\b|[.:;!?](?!\S)|\n|\*\*|[\u3000-\uffef]")
# As Python writes a float. With fewer digits, as in 2e-3, the e may be Euler's number.
_SCIENTIFIC = re.compile(r"(-?\d+(?:\.\d+)?)[eE]([-+]\d{2,})")

_Worker = subprocess.Popen[str]
_idle: list[_Worker] = []


def verify(answer: str, reference: str, *, exact: bool = False, timeout: float = 5.0) -> str:
    """The verdict on the text `answer`: "correct", "wrong", "unparsable" or, after `timeout` CPU seconds, "timeout".

    The last box holds the final answer. Without one it is the whole text if that is a bare formula, and otherwise
    what math-verify finds. `exact` compares it with the reference as a string.
    """
    (given, whole), (expected, expected_whole) = _final(answer), _final(reference)
    if given and (given == expected or given == reference.strip() or answer.strip() == reference.strip()):
        return "correct"
    if not given or not (_BOX.search(answer) or any(map(str.isalnum, given))):
        return "unparsable"
    if exact and whole:
        return "wrong"
    if whole and _WORDS.fullmatch(given) and _WORDS.fullmatch(expected):  # As products of letters, anagrams are equal.
        return "correct" if given.lower().split() == expected.lower().split() else "wrong"
    # A reference in words, such as a name, holds nothing to search for.
    expected_whole = expected_whole or not any(map(str.isdigit, expected))
    return _ask_worker(json.dumps([given, whole, expected, expected_whole, exact, timeout]))


def _final(text: str) -> tuple[str, bool]:
    """The part of `text` that holds its final answer, and whether it is that answer whole or must be searched.

    A formula is not left to math-verify's search, which would find the number 2 in 2\\sqrt{3}.
    """
    text, boxed = text.strip(), bool(_BOX.search(text))
    if boxed or not _PROSE.search(_COMMAND.sub("", text)):
        formula = (last_box(text) or "") if boxed else text
        number = _SCIENTIFIC.fullmatch(formula)
        return rf"{number[1]}\times10^{{{int(number[2])}}}" if number else formula, True
    runs = [run.strip(" ,") for run in _BREAK.split(text) if re.search(r"[\d\\]", run)]
    if runs and re.search(r"[A-Za-z]", runs[-1]) and not _DELIMITER.search(text):
        return runs[-1], True
    return text, False


def last_box(text: str) -> str | None:
    r"""The content of the last `\boxed{…}`, or None if there is none or it never closes."""
    start = max((box.end() for box in _BOX.finditer(text)), default=None)
    if start is None:
        return None
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start : brace.start()].strip()
    return None


@lru_cache(maxsize=1024)  # The members of a group often agree, on a runaway expression too.
def _ask_worker(request: str) -> str:
    worker = _take_worker()
    assert worker.stdin and worker.stdout
    verdict = ""
    try:
        print(request, file=worker.stdin, flush=True)
        verdict = worker.stdout.readline().strip()
    finally:
        if verdict:
            _idle.append(worker)
        else:
            _stop(worker)
    return verdict or "timeout"


def _take_worker() -> _Worker:
    with contextlib.suppress(IndexError):
        while (worker := _idle.pop()).poll() is not None:
            _stop(worker)
        return worker
    # Run by its path, the worker imports neither this package, with torch, nor the user's script.
    # In a process group of its own, it leaves Ctrl-C to its parent.
    command = [sys.executable, "-P", str(Path(__file__).with_name("answer_worker.py"))]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, process_group=0)
    assert worker.stdout
    if not worker.stdout.readline():
        _stop(worker)
        raise RuntimeError("the answer verifier could not start: check that `import math_verify` works")
    return worker


def _stop(worker: _Worker) -> None:
    with contextlib.suppress(BrokenPipeError), worker:
        worker.kill()


@atexit.register
def _stop_idle_workers() -> None:
    while _idle:
        _stop(_idle.pop())


os.register_at_fork(after_in_child=_idle.clear)  # Two processes must not share a worker's pipes.
