"""`token_logprobs` in plain PyTorch, a few rows at a time, so that no temporary is as large as the logits."""

from collections.abc import Iterator

import torch
from torch import Tensor

from opera_kernels.eager.rows import Scores, Upstream

# Logits in one block. A CPU's temporaries should stay in its cache; an accelerator needs enough work for each launch.
_CPU_BLOCK = 2**18
_ACCELERATOR_BLOCK = 2**24
# Stands in for -inf, where that would give -inf - -inf or 0 * -inf.
_LOWEST = torch.finfo(torch.float32).min


def forward(logits_BTV: Tensor, target_N: Tensor, scale: float, ignore_index: int, entropy: bool) -> Scores:
    scores = Scores.empty(target_N)
    for rows, logits_RV in _blocks(logits_BTV):
        top_R = logits_RV.amax(1).float().clamp(min=_LOWEST)
        shifted_RV = (logits_RV - top_R[:, None]).mul_(scale)
        exp_RV = shifted_RV.exp()
        total_R = exp_RV.sum(1)
        logsum_R = total_R.log()
        column_R1, found_R = _locate(target_N[rows], logits_RV.shape[1])
        scores.logp_N[rows] = torch.where(found_R, shifted_RV.gather(1, column_R1)[:, 0] - logsum_R, torch.nan)
        scores.entropy_N[rows] = (
            logsum_R - exp_RV.mul_(shifted_RV.clamp_(min=_LOWEST)).sum(1) / total_R if entropy else 0
        )
        scores.normaliser_N2[rows] = torch.stack([top_R, logsum_R], 1)
    ignored_N = target_N == ignore_index
    scores.logp_N.masked_fill_(ignored_N, 0)
    scores.entropy_N.masked_fill_(ignored_N, 0)
    scores.normaliser_N2.masked_fill_(ignored_N[:, None], 0)
    return scores


def backward(
    upstream: Upstream, logits_BTV: Tensor, target_N: Tensor, scale: float, ignore_index: int, dlogits_NV: Tensor
) -> None:
    """Fill `dlogits_NV`, which may be the logits' own memory."""
    for rows, logits_RV in _blocks(logits_BTV):
        dlogp_R, dentropy_R, entropy_R, normaliser_R2 = upstream.take(rows)
        logp_RV = (logits_RV - normaliser_R2[:, :1]).mul_(scale).sub_(normaliser_R2[:, 1:])
        factor = dlogp_R[:, None]
        if dentropy_R is not None and entropy_R is not None:
            # exp() is zero long before -1e4, and the product with dentropy stays finite.
            factor = factor + dentropy_R[:, None] * (logp_RV.clamp(min=-1e4) + entropy_R[:, None])
        grad_RV = logp_RV.exp_().mul_(factor * -scale)
        column_R1, found_R = _locate(target_N[rows], logits_RV.shape[1])
        grad_RV.scatter_add_(1, column_R1, torch.where(found_R, dlogp_R * scale, 0)[:, None])
        dlogits_NV[rows] = grad_RV.masked_fill_((target_N[rows] == ignore_index)[:, None], 0)


def _blocks(logits_BTV: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Blocks of logits, each with its place among the N = B * T rows."""
    height = max(1, (_CPU_BLOCK if logits_BTV.is_cpu else _ACCELERATOR_BLOCK) // logits_BTV.shape[2])
    start = 0
    for logits_TV in logits_BTV:
        for logits_RV in logits_TV.split(height):
            yield slice(start, start + len(logits_RV)), logits_RV
            start += len(logits_RV)


def _locate(target_R: Tensor, vocab: int) -> tuple[Tensor, Tensor]:
    """A column that is safe to index with, and whether it is the target."""
    column_R = target_R.clamp(0, vocab - 1)
    return column_R[:, None], column_R == target_R
