"""Log-softmax and gather in one read of the logits."""

from typing import Any

import torch
from torch import Tensor

from opera_kernels.eager.rows import Scores
from opera_kernels.ops import rows
from opera_kernels.ops.backends import implementation


def token_logprobs(logits: Tensor, targets: Tensor, *, temperature: float = 1.0, ignore_index: int = -100) -> Tensor:
    """Float32 log-probabilities [...] of `targets` [...] under softmax(`logits` [..., V] / temperature).

    Targets are not shifted. Positions whose target is `ignore_index` give 0 and no gradient. Any other target outside
    [0, V) raises on the CPU, and gives NaN on a GPU.
    """
    return _call(logits, targets, temperature, ignore_index, False)[0]


def token_logprobs_and_entropy(
    logits: Tensor, targets: Tensor, *, temperature: float = 1.0, ignore_index: int = -100
) -> tuple[Tensor, Tensor]:
    """`token_logprobs`, and each position's entropy [...] in nats. Both are differentiable."""
    return _call(logits, targets, temperature, ignore_index, True)


def _call(
    logits: Tensor, targets: Tensor, temperature: float, ignore_index: int, entropy: bool
) -> tuple[Tensor, Tensor]:
    rows.check_tensors(logits=logits, targets=targets)
    rows.check_options(ignore_index, temperature=temperature)
    return _forward(logits, targets, 1 / temperature, ignore_index, entropy)[:2]


@torch.library.custom_op("opera_kernels::token_logprobs", mutates_args=())
def _forward(
    logits: Tensor, targets: Tensor, scale: float, ignore_index: int, entropy: bool
) -> tuple[Tensor, Tensor, Tensor]:
    rows.check_rows("logits", logits, targets)
    rows.check_factors(scale=scale)
    rows.check_range(targets, logits.shape[-1], ignore_index)
    if targets.numel() == 0:
        return tuple(Scores.empty(targets))  # type: ignore[return-value]
    backend = implementation("token_logprobs", logits.device)
    return rows.unflatten(backend.forward(_grid(logits), rows.flatten(targets), scale, ignore_index, entropy), targets)


@_forward.register_fake
def _forward_fake(
    logits: Tensor, targets: Tensor, scale: float, ignore_index: int, entropy: bool
) -> tuple[Tensor, ...]:
    rows.check_rows("logits", logits, targets)
    return tuple(Scores.empty(targets))


@torch.library.custom_op("opera_kernels::token_logprobs_backward", mutates_args=())
def _backward(
    dlogp: Tensor,
    dentropy: Tensor | None,
    entropy: Tensor | None,
    normaliser: Tensor,
    logits: Tensor,
    targets: Tensor,
    scale: float,
    ignore_index: int,
) -> Tensor:
    rows.check_rows("logits", logits, targets)
    rows.check_factors(scale=scale)
    dlogits = logits.new_empty(logits.shape)
    if targets.numel():
        target_N, vocab = rows.flatten(targets), logits.shape[-1]
        upstream = rows.upstream(dlogp, dentropy, entropy, normaliser, target_N, vocab, ignore_index)
        backend = implementation("token_logprobs", logits.device)
        backend.backward(upstream, _grid(logits), target_N, scale, ignore_index, dlogits.view(-1, vocab))
    return dlogits


@_backward.register_fake
def _backward_fake(
    dlogp: Tensor, dentropy: Tensor | None, entropy: Tensor | None, normaliser: Tensor, logits: Tensor, *_: Any
) -> Tensor:
    return logits.new_empty(logits.shape)


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    logits, targets, ctx.scale, ctx.ignore_index, with_entropy = inputs
    _, entropy, normaliser = output
    ctx.mark_non_differentiable(*([normaliser] if with_entropy else [entropy, normaliser]))
    # Two floats a row rebuild the softmax, so no second [..., V] tensor stays alive.
    ctx.save_for_backward(entropy if with_entropy else None, normaliser, logits, targets)


def _grad(ctx: Any, dlogp: Tensor, dentropy: Tensor, _dnormaliser: Tensor) -> tuple[Tensor | None, ...]:
    return _backward(dlogp, dentropy, *ctx.saved_tensors, ctx.scale, ctx.ignore_index), None, None, None, None


_forward.register_autograd(_grad, setup_context=_save)


def _grid(logits: Tensor) -> Tensor:
    """The logits as [B, T, V] with contiguous rows. Two row strides let `logits[:, :-1]` go without a copy."""
    if logits.stride(-1) != 1:
        logits = logits.contiguous()
    if logits.ndim < 3 or logits.is_contiguous():
        return logits.view(1, -1, logits.shape[-1])
    return logits.flatten(0, -3)
