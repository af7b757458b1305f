"""Checks and per-row bookkeeping that the ops share."""

from numbers import Integral, Real

import torch
from torch import Tensor

from opera_kernels.eager.rows import Scores, Upstream

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def check_tensors(**tensors: object) -> None:
    for name, value in tensors.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"expected {name} to be a tensor, got {type(value).__name__}")


def check_options(ignore_index: object, **factors: object) -> None:
    if not isinstance(ignore_index, Integral):
        raise TypeError(f"expected ignore_index to be an integer, got {type(ignore_index).__name__}")
    for name, value in factors.items():
        if not isinstance(value, Real):
            raise TypeError(f"expected {name} to be a number, got {type(value).__name__}")
        # The kernels hold products of three such numbers in float32.
        if not 1e-12 <= value <= 1e12:  # type: ignore[operator]
            raise ValueError(f"expected {name} to be positive, from 1e-12 to 1e12, got {value}")


def check_factors(**factors: float | None) -> None:
    """For the ops themselves, which get the quotients of options that `check_options` has passed."""
    for name, value in factors.items():
        if value is not None and not 1e-25 < value < 1e25:
            raise ValueError(f"expected {name} to be positive, from 1e-24 to 1e24, got {value}")


def autocast(tensor: Tensor) -> Tensor:
    """The tensor as autocast would hand it to a linear layer."""
    device = tensor.device.type
    if tensor.dtype in FLOATS and not tensor.is_meta and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def check_rows(name: str, rows: Tensor, targets: Tensor) -> None:
    """Check that `rows` [..., width] has one of `targets` [...] for each row."""
    if rows.dtype not in FLOATS:
        raise TypeError(f"expected {name} in float32, bfloat16 or float16, got {rows.dtype}")
    if targets.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"expected targets in int64 or int32, got {targets.dtype}")
    if rows.ndim == 0 or rows.shape[-1] == 0:
        raise ValueError(f"expected {name} with a last axis that is not empty, got shape {list(rows.shape)}")
    if targets.shape != rows.shape[:-1]:
        raise ValueError(
            f"expected targets of shape {list(rows.shape[:-1])} for {name} of shape {list(rows.shape)}, "
            f"got {list(targets.shape)}"
        )
    if targets.device != rows.device:
        raise ValueError(f"expected targets on {rows.device}, like {name}, got {targets.device}")


def can_look(targets: Tensor) -> bool:
    """Whether the host may read `targets`. On any device but the CPU, that would stall it."""
    return targets.is_cpu


def check_range(targets: Tensor, vocab: int, ignore_index: int) -> None:
    """Refuse a target outside the vocabulary, where that costs no synchronisation."""
    if can_look(targets) and (stray := _stray(targets, vocab, ignore_index)).any():
        index = stray.nonzero()[0].tolist()
        raise ValueError(
            f"expected targets in [0, {vocab}) or equal to ignore_index ({ignore_index}), "
            f"got {targets[tuple(index)].item()} at index {index}"
        )


def flatten(targets: Tensor) -> Tensor:
    return targets.reshape(-1).long().contiguous()


def unflatten(scores: Scores, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Reshapes in place: autograd would forbid the caller to change a view that an op returns."""
    shape = targets.shape
    return scores.logp_N.resize_(shape), scores.entropy_N.resize_(shape), scores.normaliser_N2.resize_(*shape, 2)


def upstream(
    dlogp: Tensor,
    dentropy: Tensor | None,
    entropy: Tensor | None,
    normaliser: Tensor,
    target_N: Tensor,
    vocab: int,
    ignore_index: int,
) -> Upstream:
    """Lay out autograd's gradients, which may have any strides, as the backends read them."""

    def dense(tensor: Tensor, *width: int) -> Tensor:
        return tensor.reshape(len(target_N), *width).to(target_N.device, torch.float32).contiguous()

    # A stray target that no check could refuse has a NaN log-probability. Its gradient must not look sound either.
    dlogp_N = dense(dlogp).masked_fill(_stray(target_N, vocab, ignore_index), torch.nan)
    if dentropy is None or entropy is None:
        return Upstream(dlogp_N, None, None, dense(normaliser, 2))
    return Upstream(dlogp_N, dense(dentropy), dense(entropy), dense(normaliser, 2))


def _stray(targets: Tensor, vocab: int, ignore_index: int) -> Tensor:
    targets = targets.long()
    return (targets.clamp(0, vocab - 1) != targets) & (targets != ignore_index)
