"""An LM head, log-softmax and gather as one op, whose logits never exist whole."""

from typing import Any

import torch
from torch import Tensor

from opera_kernels.eager.rows import Scores
from opera_kernels.eager.slabs import Gradients, Head
from opera_kernels.ops import rows
from opera_kernels.ops.backends import implementation


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> Tensor:
    """Float32 log-probabilities [...] of `targets` [...], from `hidden` [..., H] and an LM head's `weight` [V, H].

    The logits are z = (hidden @ weight.T + bias) * logit_scale, then softcap * tanh(z / softcap), then / temperature.
    Targets are not shifted. Positions whose target is `ignore_index` give 0 and no gradient. Any other target outside
    [0, V) raises on the CPU, and gives NaN on a GPU. Autocast treats the inputs as it treats those of a linear layer.
    """
    return _call(hidden, weight, bias, targets, temperature, logit_scale, softcap, ignore_index, False)[0]


def linear_logprobs_and_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> tuple[Tensor, Tensor]:
    """`linear_logprobs`, and each position's entropy [...] in nats. Both are differentiable."""
    return _call(hidden, weight, bias, targets, temperature, logit_scale, softcap, ignore_index, True)


def _call(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    logit_scale: float,
    softcap: float | None,
    ignore_index: int,
    entropy: bool,
) -> tuple[Tensor, Tensor]:
    rows.check_tensors(hidden=hidden, weight=weight, targets=targets)
    rows.check_options(
        ignore_index, temperature=temperature, logit_scale=logit_scale, softcap=1 if softcap is None else softcap
    )
    if bias is not None:
        rows.check_tensors(bias=bias)
        bias = rows.autocast(bias)
    # softcap * tanh(x * logit_scale / softcap) / temperature = cap * tanh(x * scale / cap)
    scale, cap = logit_scale / temperature, None if softcap is None else softcap / temperature
    hidden, weight = rows.autocast(hidden), rows.autocast(weight)
    return _forward(hidden, weight, bias, targets, scale, cap, ignore_index, entropy)[:2]


def _check(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> None:
    rows.check_rows("hidden", hidden, targets)
    if weight.ndim != 2 or weight.shape[0] == 0 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(f"expected weight of shape [V, {hidden.shape[-1]}] with V > 0, got {list(weight.shape)}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"expected bias of shape [{weight.shape[0]}], got {list(bias.shape)}")
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.dtype != hidden.dtype:
            raise TypeError(f"expected {name} in {hidden.dtype}, like hidden, got {tensor.dtype}")
        if tensor is not None and tensor.device != hidden.device:
            raise ValueError(f"expected {name} on {hidden.device}, like hidden, got {tensor.device}")


@torch.library.custom_op("opera_kernels::linear_logprobs", mutates_args=())
def _forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    scale: float,
    cap: float | None,
    ignore_index: int,
    entropy: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    _check(hidden, weight, bias, targets)
    rows.check_factors(scale=scale, cap=cap)
    rows.check_range(targets, len(weight), ignore_index)
    hidden_NH, target_N = hidden.reshape(-1, hidden.shape[-1]), rows.flatten(targets)
    kept = _kept_rows(target_N, ignore_index)
    if len(target_K := target_N[kept]):
        backend = implementation("linear_logprobs", hidden.device)
        scores = backend.forward(hidden_NH[kept], Head(weight, bias, scale, cap), target_K, ignore_index, entropy)
    else:
        scores = Scores.empty(target_K)
    return rows.unflatten(Scores(*(_restore(field, kept, len(target_N)) for field in scores)), targets)


@_forward.register_fake
def _forward_fake(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, *_: Any) -> tuple[Tensor, ...]:
    _check(hidden, weight, bias, targets)
    return tuple(Scores.empty(targets))


@torch.library.custom_op("opera_kernels::linear_logprobs_backward", mutates_args=())
def _backward(
    dlogp: Tensor,
    dentropy: Tensor | None,
    entropy: Tensor | None,
    normaliser: Tensor,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    scale: float,
    cap: float | None,
    ignore_index: int,
    wanted: list[bool],
) -> list[Tensor]:
    """The gradients of those of hidden, weight and bias that are `wanted`."""
    rows.check_factors(scale=scale, cap=cap)
    _check(hidden, weight, bias, targets)
    hidden_NH, target_N = hidden.reshape(-1, hidden.shape[-1]), rows.flatten(targets)
    kept = _kept_rows(target_N, ignore_index)
    hidden_KH, target_K = hidden_NH[kept], target_N[kept]
    if not len(target_K):
        return [result.zero_() for result in _allocate(hidden, weight, bias, wanted) if result is not None]
    if not rows.can_look(target_N):  # Padding may hold NaN, which a zero gradient would not keep out of the weight's.
        hidden_KH = hidden_KH.masked_fill((target_K == ignore_index)[:, None], 0)
    upstream = rows.upstream(dlogp, dentropy, entropy, normaliser, target_N, len(weight), ignore_index).take(kept)
    gradients = Gradients(*_allocate(hidden_KH, weight, bias, wanted))
    backend = implementation("linear_logprobs", hidden.device)
    backend.backward(upstream, hidden_KH, Head(weight, bias, scale, cap), target_K, ignore_index, gradients)
    if gradients.hidden_NH is not None:
        gradients = gradients._replace(hidden_NH=_restore(gradients.hidden_NH, kept, len(target_N)).view(hidden.shape))
    return [gradient for gradient in gradients if gradient is not None]


@_backward.register_fake
def _backward_fake(*arguments: Any) -> list[Tensor]:
    _, _, _, _, hidden, weight, bias, *_, wanted = arguments
    return [result for result in _allocate(hidden, weight, bias, wanted) if result is not None]


def _kept_rows(target_N: Tensor, ignore_index: int) -> slice | Tensor:
    """The rows to compute. Ignored ones are left out where they can be counted."""
    if rows.can_look(target_N) and (target_N == ignore_index).any():
        return (target_N != ignore_index).nonzero()[:, 0]
    return slice(None)


def _restore(kept_K: Tensor, kept: slice | Tensor, count: int) -> Tensor:
    """Put zeros in the rows that were left out."""
    return (
        kept_K if isinstance(kept, slice) else kept_K.new_zeros(count, *kept_K.shape[1:]).index_copy_(0, kept, kept_K)
    )


def _allocate(hidden: Tensor, weight: Tensor, bias: Tensor | None, wanted: list[bool]) -> list[Tensor | None]:
    pairs = zip((hidden, weight, bias), wanted, strict=True)
    return [tensor.new_empty(tensor.shape) if want and tensor is not None else None for tensor, want in pairs]


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    hidden, weight, bias, targets, *ctx.options, with_entropy = inputs
    _, entropy, normaliser = output
    ctx.mark_non_differentiable(*([normaliser] if with_entropy else [entropy, normaliser]))
    ctx.save_for_backward(entropy if with_entropy else None, normaliser, hidden, weight, bias, targets)


def _grad(ctx: Any, dlogp: Tensor, dentropy: Tensor, _dnormaliser: Tensor) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad
    results = iter(_backward(dlogp, dentropy, *ctx.saved_tensors, *ctx.options, list(wanted[:3])))
    return tuple(next(results) if want else None for want in wanted)


_forward.register_autograd(_grad, setup_context=_save)
