"""`ref_logprob` and its relatives: the log-probability of references, from a model or from logits."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any, Literal, overload

import numpy as np
import torch
from torch import Tensor, nn

from opera_kernels.ops.token_logprobs import token_logprobs, token_logprobs_and_entropy
from opera_kernels.scoring.branches import Branch, Reduction, check_reduction, reduce_segments
from opera_kernels.scoring.inputs import Batch, Item, Reader
from opera_kernels.scoring.score import score_branches

Result = Tensor | list[Tensor]

_signature = functools.cache(inspect.signature)


@overload
def ref_logprob(
    model: nn.Module,
    contexts: Batch,
    references: Batch | Item,
    *,
    tokenizer: Any = None,
    reduction: Literal["sum", "mean"] = "sum",
    temperature: float = 1.0,
    max_tokens: int | None = None,
) -> Tensor: ...
@overload
def ref_logprob(
    model: nn.Module,
    contexts: Batch,
    references: Batch | Item,
    *,
    tokenizer: Any = None,
    reduction: Literal["none"],
    temperature: float = 1.0,
    max_tokens: int | None = None,
) -> list[Tensor]: ...
@overload
def ref_logprob(
    logits: Tensor,
    references: Tensor,
    *,
    shift: bool,
    reduction: Reduction = "sum",
    temperature: float = 1.0,
    ignore_index: int = -100,
) -> Tensor: ...
def ref_logprob(*args: Any, **options: Any) -> Result:
    """log P(reference | context), in float32. It follows the grad mode.

    `ref_logprob(model, contexts, references, *, tokenizer=None, reduction="sum", temperature=1.0, max_tokens=None)`
    computes each shared prefix once, and keeps no logits. Items are id lists, 1-D tensors or strings; a tokenizer's
    padded output works too, and a single reference serves every context. `"sum"` and `"mean"` give [B], and `"none"`
    a list of per-token tensors. `max_tokens` bounds a pass without gradients.

    `ref_logprob(logits, references, *, shift, reduction="sum", temperature=1.0, ignore_index=-100)` takes
    [B, T, V] and [B, T]. Pass `shift=True` for Hugging Face's logits and labels, and `shift=False` where position t
    already predicts reference t. `"none"` gives [B, T], aligned with `references`.
    """
    return _form(args, options)(False, *args, **options)[0]


def ref_logprob_and_entropy(*args: Any, **options: Any) -> tuple[Any, Any]:
    """`ref_logprob`, and the entropy of the distribution that each token is drawn from, reduced in the same way."""
    logprobs, entropy = _form(args, options)(True, *args, **options)
    return logprobs, entropy


def step_logprobs(
    model: nn.Module,
    context: Item,
    steps: Sequence[Item],
    reference: Item,
    *,
    tokenizer: Any = None,
    reduction: Reduction = "sum",
    temperature: float = 1.0,
    max_tokens: int | None = None,
) -> Result:
    """log P(reference | context + the first j steps) for j = 0 … len(steps).

    Steps given as strings are joined as they are, tokenised once and then cut, so a token that spans two steps
    counts toward the later one.
    """
    check_reduction(reduction)
    reader = Reader(model, tokenizer)
    start, target = reader.context(context, "the context"), reader.reference(reference, "the reference")
    reasoning, cuts = reader.steps(steps)
    trunk = np.concatenate([start, reasoning])
    branches = [Branch(trunk, len(start) + cut, target) for cut in cuts.tolist()]
    return score_branches(model, branches, temperature=temperature, max_tokens=max_tokens).reduce(reduction)


def _form(args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    first = args[0] if args else options.get("logits")
    form, name = (_from_logits, "logits") if isinstance(first, Tensor) else (_from_model, "a model")
    try:
        _signature(form).bind(False, *args, **options)
    except TypeError as error:
        raise TypeError(f"ref_logprob on {name}: {error}") from None
    return form


def _from_model(
    entropy: bool,
    model: nn.Module,
    contexts: Batch,
    references: Batch | Item,
    *,
    tokenizer: Any = None,
    reduction: Reduction = "sum",
    temperature: float = 1.0,
    max_tokens: int | None = None,
) -> list[Result]:
    check_reduction(reduction)
    reader = Reader(model, tokenizer)
    trunks = reader.contexts(contexts)
    targets = reader.references(references, len(trunks))
    branches = [Branch(trunk, len(trunk), target) for trunk, target in zip(trunks, targets, strict=True)]
    scores = score_branches(model, branches, temperature=temperature, max_tokens=max_tokens, entropy=entropy)
    values = [scores.logprobs] if scores.entropy is None else [scores.logprobs, scores.entropy]
    return [reduce_segments(values_N, scores.lengths, reduction) for values_N in values]


def _from_logits(
    entropy: bool,
    logits: Tensor,
    references: Tensor,
    *,
    shift: bool | None = None,
    reduction: Reduction = "sum",
    temperature: float = 1.0,
    ignore_index: int = -100,
) -> list[Tensor]:
    check_reduction(reduction)
    if not isinstance(shift, bool):
        raise TypeError(
            "expected shift=True (Hugging Face's logits and labels) or shift=False (position t already predicts "
            f"reference t), got {shift!r}"
        )
    if not isinstance(references, Tensor):
        raise TypeError(f"expected the references of logits to be a tensor [B, T], got {type(references).__name__}")
    if logits.ndim != 3 or references.shape != logits.shape[:2]:
        raise ValueError(f"expected [B, T, V] and [B, T], got {list(logits.shape)} and {list(references.shape)}")
    targets_BT = references
    if shift:
        # The targets move, not the logits: a slice of those would cost a second [B, T, V] in the backward pass.
        targets_BT = torch.cat([references[:, 1:], torch.full_like(references[:, :1], ignore_index)], dim=1)
    options: dict[str, Any] = {"temperature": temperature, "ignore_index": ignore_index}
    inputs = logits, targets_BT
    values = token_logprobs_and_entropy(*inputs, **options) if entropy else [token_logprobs(*inputs, **options)]
    if reduction == "none":
        return [values_BT.roll(1, dims=1) if shift else values_BT for values_BT in values]
    count = (targets_BT != ignore_index).sum(dim=1).clamp(min=1) if reduction == "mean" else 1
    return [values_BT.sum(dim=1) / count for values_BT in values]
