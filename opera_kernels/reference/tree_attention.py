"""The definition of tree attention, with its whole mask and score matrix."""

import torch
from torch import Tensor


def visible(ends: Tensor, positions: Tensor | None = None, window: int | None = None) -> Tensor:
    """Whether token i sees key j, as [S, S]."""
    index_S = torch.arange(len(ends), device=ends.device)
    sees_SS = (index_S <= index_S[:, None]) & (index_S[:, None] < ends)
    if window is None:
        return sees_SS
    position_S = sees_SS.sum(1) - 1 if positions is None else positions.long()
    return sees_SS & (position_S[:, None] - position_S < window)


def tree_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ends: Tensor,
    *,
    positions: Tensor | None = None,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`opera_kernels.tree_attention` in the inputs' own dtype, which may be float64."""
    (queries, heads, size), tokens = query.shape, len(key)
    sees_TS = visible(ends, positions, window)[tokens - queries :]

    key_SHD, value_SHD = (x.repeat_interleave(heads // key.shape[1], dim=1) for x in (key, value))
    score_HTS = torch.einsum("thd,shd->hts", query, key_SHD) * (size**-0.5 if scale is None else scale)
    if softcap is not None:
        score_HTS = softcap * torch.tanh(score_HTS / softcap)
    score_HTS = score_HTS.masked_fill(~sees_TS, -torch.inf)
    if sinks is not None:
        score_HTS = torch.cat([score_HTS, sinks.to(query.dtype)[:, None, None].expand(-1, queries, 1)], dim=2)
    # A query that sees no key gives zeros.
    weight_HTS = score_HTS.softmax(2)[..., :tokens].masked_fill(~sees_TS, 0)
    return torch.einsum("hts,shd->thd", weight_HTS, value_SHD)
