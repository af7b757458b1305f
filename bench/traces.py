"""Reasoning traces to score: synthetic ones of given sizes, or a sample of a real file."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench.peers.layout import KEYWORD, Row, Trace, lay_out
from opera_cli.rows import read_rows
from opera_cli.writers import write_rows

_DRAWS = 10_000


class Sizes(NamedTuple):
    """Tokens in each part of a trace, its steps, and how many of those hold a keyword."""

    prompt: int
    reasoning: int
    steps: int
    keyword_steps: int
    answer: int
    reference: int


SIZES = {
    "toy": Sizes(8, 40, 5, 2, 6, 7),
    # The means of two files of real traces, under SmolLM2's tokenizer.
    "writing": Sizes(161, 440, 8, 2, 1053, 1120),
    "puzzles": Sizes(76, 1409, 16, 12, 420, 580),
    "paper": Sizes(200, 8000, 100, 31, 600, 600),
    "short": Sizes(160, 100, 4, 2, 20, 30),
    "question": Sizes(80, 0, 1, 0, 1, 3),  # For training: the prompt and reference of a word problem.
    "2_steps": Sizes(100, 200, 2, 1, 100, 200),
    "200_steps": Sizes(100, 1200, 200, 62, 50, 50),
    "reference_3": Sizes(100, 600, 12, 4, 50, 3),
    "reference_2000": Sizes(100, 300, 4, 1, 100, 2000),
    "usual": Sizes(60, 400, 8, 3, 60, 150),
    "10x_length": Sizes(60, 4000, 8, 3, 60, 150),
    "10x_steps": Sizes(60, 400, 80, 30, 60, 150),
}


def synthetic(tokenizer: Any, sizes: Sizes, *, groups: int = 1, members: int = 1) -> list[Row]:
    """Rows of random one-token words. Within a group, reasoning is a half to one and a half times the given length."""
    rng = np.random.default_rng(0)
    pieces = (tokenizer.decode([token]) for token in range(len(tokenizer)))
    words = [word for word in pieces if word[0] == " " and word[1:].isalpha() and len(tokenizer.tokenize(word)) == 1]
    words = [word for word in words if not KEYWORD.search(word) and word != " let"]

    def text(tokens: int) -> str:
        return "".join(rng.choice(words, tokens))

    def completion() -> str:
        tokens = sizes.reasoning * (rng.uniform(0.5, 1.5) if members > 1 else 1)
        # Each step has at least a word, and a blank line after it.
        spare = max(int(tokens) - sizes.steps * (1 + len(tokenizer.tokenize("\n\n"))), 0)
        lengths = rng.multinomial(spare, rng.dirichlet(np.full(sizes.steps, 2.0)))
        openings = rng.permutation([" but" if step < sizes.keyword_steps else text(1) for step in range(sizes.steps)])
        steps = "".join(f"{opening}{text(int(length))}\n\n" for opening, length in zip(openings, lengths, strict=True))
        return f"<think>\n{steps}</think>\n\n{text(sizes.answer)}"

    shared = [(text(sizes.prompt), text(sizes.reference)) for _ in range(groups)]
    return [Row(prompt, completion(), reference) for prompt, reference in shared for _ in range(members)]


def token_ratio(traces: Sequence[Trace]) -> float:
    """Tokens that the authors' method computes, over those of a tree for each trace with only the needed cuts."""
    every = sum(trace.tree(needed_only=False).separate_tokens for trace in traces)
    return every / sum(trace.tree(needed_only=True).tokens for trace in traces)


def write(rows: Sequence[Row], path: Path) -> Path:
    write_rows(path, lambda: (row._asdict() for row in rows))
    return path


def read(path: Path) -> list[Row]:
    """A file's open-ended rows that have reasoning and an answer, as text."""
    rows = [row for row in read_rows(path) if row.task_type != "math"]
    texts = [Row(str(row.prompt), str(row.completion), str(row.reference)) for row in rows]
    return [row for row in texts if row.completion.partition("</think>")[2].strip()]


def sample(tokenizer: Any, rows: Sequence[Row], *, tokens: int, positions: int, seed: int) -> tuple[list[Row], float]:
    """Two or three rows that cost the authors' method at most `tokens`, and the token ratio of all the rows.

    Of many seeded draws, this is the one whose own ratio is nearest to that. Its prompts differ, so it gains nothing
    from sharing between rows.
    """
    traces = {row: lay_out(tokenizer, row) for row in rows}
    whole = token_ratio(list(traces.values()))
    costs = {row: t.tree(needed_only=False).separate_tokens for row, t in traces.items() if t.positions <= positions}
    rng, fitting = random.Random(seed), list(costs)
    draws = (rng.choices(fitting, k=rng.choice((2, 3))) for _ in range(_DRAWS if fitting else 0))
    distinct = (draw for draw in draws if len({row.prompt for row in draw}) == len(draw))
    allowed = [draw for draw in distinct if sum(costs[row] for row in draw) <= tokens]
    if not allowed:
        raise ValueError(f"expected two rows with different prompts within {tokens} tokens, and found none")
    return min(allowed, key=lambda draw: abs(token_ratio([traces[row] for row in draw]) - whole)), whole
