"""One optimizer update from a sum of loss terms, in micro-batches under a token budget, over all processes."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor

from opera_kernels import ref_logprob
from opera_kernels.scoring import EMPTY, Ids

from .checkpoint import whole
from .config import TrainConfig
from .policy import Policy


class Term(NamedTuple):
    """A part of the loss that depends on the log-probabilities [T] of `target` after `context` alone.

    `loss` returns named 0-d tensors, each summed over the terms: "loss" is differentiated, and the rest are logged.
    """

    context: Ids
    target: Ids
    loss: Callable[[Tensor], dict[str, Tensor]]
    temperature: float = 1.0


# Processes run equally many passes. One that has fewer of its own runs this, which adds a gradient of zero.
IDLE = Term(np.zeros(1, np.int64), np.zeros(1, np.int64), lambda logp_T: {"loss": 0 * logp_T.sum()})


def micro_batches(terms: Sequence[Term], budget: int) -> list[list[Term]]:
    """Runs of terms with one temperature and at most `budget` tokens, a shared prefix counted once.

    A term is never split, so one that exceeds the budget goes alone.
    """
    batches: list[list[Term]] = []
    used, previous = 0, EMPTY
    for term in sorted(terms, key=lambda term: term.temperature):
        ids = np.concatenate([term.context, term.target])
        overlap = min(len(ids), len(previous))
        used += len(ids) - int(np.cumprod(ids[:overlap] == previous[:overlap]).sum())
        if not batches or used > budget or batches[-1][0].temperature != term.temperature:
            batches.append([])
            used = len(ids)
        batches[-1].append(term)
        previous = ids
    return batches


def backward(policy: Policy, terms: Sequence[Term]) -> dict[str, float]:
    """Leave the gradient of the sum of every process's terms in the parameters, and return the summed values."""
    batches = micro_batches(terms, policy.config.micro_batch_tokens)
    passes = max(1, *gather_object([len(batches)]))
    batches += [[IDLE]] * (passes - len(batches))
    totals: dict[str, Tensor] = {}
    for index, batch in enumerate(batches, 1):
        with policy.accumulating() if index < passes else nullcontext():
            contexts, targets = [term.context for term in batch], [term.target for term in batch]
            with policy.autocast():
                logps = ref_logprob(policy.model, contexts, targets, reduction="none", temperature=batch[0].temperature)
            values = [term.loss(logp_T) for term, logp_T in zip(batch, logps, strict=True)]
            # DDP and FSDP average gradients over the processes, and the terms ask for their sum.
            (sum(value["loss"] for value in values) * PartialState().num_processes).backward()
        for value in values:
            totals |= {name: totals.get(name, 0) + part.detach().double() for name, part in value.items()}
    summed: Counter = Counter()
    for local in gather_object([{name: total.item() for name, total in totals.items()}]):
        summed.update(local)
    return dict(summed)


def update(policy: Policy, optimizer: torch.optim.Optimizer, terms: Sequence[Term]) -> dict[str, float]:
    """Take the gradient, clip it and step. Nothing changes unless the loss and the gradient are finite."""
    metrics = backward(policy, terms)
    norm = whole(torch.nn.utils.clip_grad_norm_(policy.parameters.values(), policy.config.max_grad_norm)).item()
    if not (math.isfinite(metrics["loss"]) and math.isfinite(norm)):
        raise FloatingPointError(f"the loss is {metrics['loss']} and its gradient's norm is {norm}")
    optimizer.step()
    optimizer.zero_grad()
    policy.refresh_actor()
    return metrics | {"grad_norm": norm}


def learning_rate(config: TrainConfig, step: int) -> float:
    """The rate of `step`, counted from 1: a linear warm-up, then constant or half a cosine. No step gets 0."""
    if step <= config.warmup_steps:
        return config.learning_rate * step / config.warmup_steps
    if config.schedule == "constant":
        return config.learning_rate
    progress = (step - 1 - config.warmup_steps) / (config.steps - config.warmup_steps)
    return config.learning_rate * (1 + math.cos(math.pi * progress)) / 2
