"""Benchmarks get the inputs that their names promise, and refuse wrong outputs."""

import itertools

import pytest
import torch

from bench.measure import check
from bench.peers.layout import lay_out
from bench.traces import SIZES, Sizes, sample, synthetic, token_ratio


@pytest.mark.parametrize("name", ["writing", "puzzles", "paper", "200_steps", "10x_steps"])
def test_a_synthetic_trace_has_its_sizes(tokenizer, name):
    sizes = SIZES[name]
    trace = lay_out(tokenizer, *synthetic(tokenizer, sizes))
    assert (len(trace.cuts) - 1, len(trace.keyword_steps)) == (sizes.steps, sizes.keyword_steps)
    assert len(trace.reference) == sizes.reference
    assert trace.cuts[-1] - trace.cuts[0] == pytest.approx(sizes.reasoning, abs=1)


def test_the_sample_is_the_nearest_that_fits(tokenizer):
    rows = [synthetic(tokenizer, Sizes(5 + n, 30 * n, 2 * n, n % 3, 5, 20))[0] for n in range(1, 8)]
    traces = {row: lay_out(tokenizer, row) for row in rows}
    drawn, whole = sample(tokenizer, rows, tokens=3000, positions=1000, seed=0)
    fitting = [
        draw
        for size in (2, 3)
        for draw in itertools.combinations(traces.values(), size)
        if sum(cut + 20 for trace in draw for cut in (*trace.cuts, len(trace.ids))) <= 3000
    ]
    assert 1 < len(fitting) < 21 + 35
    assert whole == token_ratio(list(traces.values()))
    assert abs(token_ratio([traces[row] for row in drawn]) - whole) == min(abs(token_ratio(t) - whole) for t in fitting)
    with pytest.raises(ValueError, match="within 10 tokens"):
        sample(tokenizer, rows, tokens=10, positions=1000, seed=0)


@pytest.mark.parametrize(("name", "error"), [("logprobs", 2e-4), ("logprobs", torch.nan), ("grad", 0.01)])
def test_one_wrong_number_fails_the_check(name, error):
    expected = {name: torch.ones(4)}
    check({name: torch.ones(4) + 1e-6}, expected, torch.float32)
    with pytest.raises(AssertionError, match=f"{name} is off by"):
        check({name: torch.ones(4) + torch.tensor([0, 0, error, 0])}, expected, torch.float32)
