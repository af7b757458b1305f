"""The rewards' formulas on top of the peers' log-probabilities. Each takes (model, tokenizer, rows)."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bench.peers import heads, scoring
from bench.peers.layout import Row, lay_out
from bench.peers.scoring import Model

# From the target's token log-probabilities, one row for each member of a group.
LIKELIHOODS: dict[str, Callable[[Tensor], Tensor]] = {
    "logprob": lambda logp_BT: logp_BT.sum(1),
    "avg_logprob": lambda logp_BT: logp_BT.mean(1),
    "probability": lambda logp_BT: logp_BT.double().sum(1).exp(),
    "avg_prob": lambda logp_BT: logp_BT.exp().mean(1),
    "geo_prob": lambda logp_BT: logp_BT.mean(1).exp(),
    "jepo": lambda logp_BT: (logp_BT.sum(1).logsumexp(0) - math.log(len(logp_BT))).expand(len(logp_BT)),
}


def opera(
    model: Model, tokenizer: Any, rows: Sequence[Row], *, scorer: scoring.Scorer, needed_only: bool = False
) -> tuple[list[float], list[float]]:
    """Each row's reward and `hybrid_logprob`."""
    traces = [lay_out(tokenizer, row) for row in rows]
    trees = [trace.tree(needed_only=needed_only) for trace in traces]
    sums = [logp_CT.double().sum(1).tolist() for logp_CT in scorer(model, trees)]
    hybrids = [logp[-1] for logp in sums]
    groups = defaultdict(list)
    for row, hybrid in zip(rows, hybrids, strict=True):
        groups[row.prompt, row.reference].append(hybrid)
    rewards = []
    for row, trace, tree, logp in zip(rows, traces, trees, sums, strict=True):
        at = dict(zip(tree.cuts, logp, strict=True))
        productive = sum(at[trace.cuts[step + 1]] > at[trace.cuts[step]] for step in trace.keyword_steps)
        group = groups[row.prompt, row.reference]
        igrp = sum(hybrid < logp[-1] for hybrid in group) / (len(group) - 1) if len(group) > 1 else 1
        rewards.append(0.7 * math.tanh(productive / 2) + 0.3 * igrp)
    return rewards, hybrids


def padded_likelihood(model: Model, tokenizer: Any, rows: Sequence[Row], reward: str) -> Tensor:
    """A likelihood reward for one group, from padded batches."""
    traces = [lay_out(tokenizer, row) for row in rows]
    bridge = tokenizer.encode("</think>\n\n", add_special_tokens=False)
    contexts = [trace.ids[: trace.cuts[-1]] + bridge for trace in traces]
    targets = [[*trace.reference, tokenizer.eos_token_id] for trace in traces]
    logp_N = torch.cat([logp for (logp,) in scoring.padded(model, contexts, targets, False, head=heads.best)])
    return LIKELIHOODS[reward](logp_N.view(len(rows), -1))


def math_verify(model: None, tokenizer: Any, rows: Sequence[Row]) -> list[float]:
    """The `verifier` reward, by calling math-verify in a loop."""
    from math_verify import parse, verify

    answers = [parse(row.completion.partition("</think>")[2]) for row in rows]
    correct = [verify(parse(f"${row.reference}$"), answer) for row, answer in zip(rows, answers, strict=True)]
    return [100.0 if right else 10.0 if answer else 0.0 for right, answer in zip(correct, answers, strict=True)]
