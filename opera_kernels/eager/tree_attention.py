"""Tree attention in PyTorch: one tile of queries at a time, against the keys that some query of the tile sees.

Axes: K key heads, G query heads of a key head, R a tile's queries, M = G * R, C its keys, D the head size.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from opera_kernels.ops.tree_attention import Options

# Queries times heads in a tile. Its scores take as much memory as that many floats for each key.
TILE_ROWS = 1024
# The log-sum-exp of a query that sees nothing. It is finite, so that exp(-inf - FLOOR) is 0.
FLOOR = -1e30


def forward(query: Tensor, key: Tensor, value: Tensor, options: "Options", out: Tensor, lse: Tensor) -> None:
    key_heads = key.shape[1]
    with torch.autocast(query.device.type, enabled=False):
        for rows, keys_C, hidden_RC in _tiles(query, options):
            key_KCD, value_KCD = (x[keys_C].float().transpose(0, 1) for x in (key, value))
            score_KMC = _hide(_scores(_grouped(query[rows], key_heads), key_KCD, options), hidden_RC)
            lse_RH = _ungrouped(score_KMC.logsumexp(2, keepdim=True), len(hidden_RC))[..., 0]
            if options.sinks_H is not None:
                lse_RH = torch.logaddexp(lse_RH, options.sinks_H)
            lse[rows] = lse_RH.clamp(min=FLOOR)
            weight_KMC = score_KMC.sub_(_grouped(lse[rows, :, None], key_heads)).exp_()
            out[rows] = _ungrouped(weight_KMC @ value_KCD, len(hidden_RC))


def backward(
    query: Tensor, key: Tensor, value: Tensor, options: "Options", out: Tensor, lse: Tensor, dout: Tensor, *into: Tensor
) -> None:
    dquery, dkey, dvalue, delta = into
    key_heads = key.shape[1]
    dkey_SKD, dvalue_SKD = (torch.zeros_like(x, dtype=torch.float32) for x in (dkey, dvalue))
    with torch.autocast(query.device.type, enabled=False):
        for rows, keys_C, hidden_RC in _tiles(query, options):
            delta[rows] = (dout[rows].float() * out[rows]).sum(2)
            key_KCD, value_KCD = (x[keys_C].float().transpose(0, 1) for x in (key, value))
            query_KMD, dout_KMD, lse_KM1, delta_KM1 = (
                _grouped(x[rows], key_heads) for x in (query, dout, lse[..., None], delta[..., None])
            )
            score_KMC = _scores(query_KMD, key_KCD, options)
            slope = 1 - (score_KMC / options.softcap).square() if options.softcap else 1
            weight_KMC = _hide(score_KMC, hidden_RC).sub_(lse_KM1).exp_()
            dscore_KMC = (dout_KMD @ value_KCD.mT).sub_(delta_KM1).mul_(weight_KMC).mul_(slope * options.scale)
            dquery[rows] = _ungrouped(dscore_KMC @ key_KCD, len(hidden_RC))
            dkey_SKD.index_add_(0, keys_C, (dscore_KMC.mT @ query_KMD).transpose(0, 1))
            dvalue_SKD.index_add_(0, keys_C, (weight_KMC.mT @ dout_KMD).transpose(0, 1))
    dkey.copy_(dkey_SKD)
    dvalue.copy_(dvalue_SKD)


def _tiles(query: Tensor, options: "Options") -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each tile's rows of `query`, its keys [C], and which of them each row must not see [R, C]."""
    ends_S, positions_S = options.ends_S, options.positions_S
    stored, step = len(ends_S) - len(query), max(1, TILE_ROWS // query.shape[1])
    for first in range(stored, len(ends_S), step):
        stop = min(first + step, len(ends_S))
        seen = ends_S[:stop] > first
        if positions_S is not None:
            horizon_R = (positions_S[first:stop].long() - options.window + 1).clamp(min=-(2**31))
            seen &= positions_S[:stop] >= horizon_R.min()
        keys_C = seen.nonzero()[:, 0]
        token_R1 = torch.arange(first, stop, device=query.device)[:, None]
        hidden_RC = (keys_C > token_R1) | (token_R1 >= ends_S[keys_C])
        if positions_S is not None:
            hidden_RC |= positions_S[keys_C] < horizon_R[:, None]
        yield slice(first - stored, stop - stored), keys_C, hidden_RC


def _scores(query_KMD: Tensor, key_KCD: Tensor, options: "Options") -> Tensor:
    score_KMC = (query_KMD * options.scale) @ key_KCD.mT
    return score_KMC.div_(options.softcap).tanh_().mul_(options.softcap) if options.softcap else score_KMC


def _hide(score_KMC: Tensor, hidden_RC: Tensor) -> Tensor:
    score_KMC.unflatten(1, (-1, len(hidden_RC))).masked_fill_(hidden_RC, -torch.inf)
    return score_KMC


def _grouped(x_RHD: Tensor, key_heads: int) -> Tensor:
    return x_RHD.float().transpose(0, 1).reshape(key_heads, -1, x_RHD.shape[2])


def _ungrouped(x_KMD: Tensor, rows: int) -> Tensor:
    return x_KMD.reshape(-1, rows, x_KMD.shape[2]).transpose(0, 1)
