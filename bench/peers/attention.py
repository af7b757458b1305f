"""Attention over a trunk and its branches, from PyTorch's own kernels.

The trunk's tokens come first, then a branch of `length` tokens for each cut. Each function does the work that all
layers share, and returns one that takes query, key and value as [1, heads, tokens, head size].
"""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

_flex_attention = torch.compile(flex_attention, dynamic=False)
_create_block_mask = torch.compile(create_block_mask, dynamic=False)


def causal(queries: int, keys: int, device: torch.device) -> Attend:
    """The queries are the last of the keys. On a GPU this is FlashAttention."""
    attend = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)
    if queries == keys:
        return functools.partial(attend, is_causal=True)
    if device.type == "cuda":
        return functools.partial(attend, attn_mask=causal_lower_right(queries, keys))
    return functools.partial(attend, attn_mask=torch.full((queries, keys), -torch.inf).triu_(keys - queries + 1))


def sdpa_loop(trunk: int, cuts: Sequence[int], length: int, device: torch.device) -> Attend:
    """A call for the trunk and one for each branch, on a copy of its ancestors' keys and values."""
    calls = [causal(length, cut + length, device) for cut in cuts]
    on_trunk = causal(trunk, trunk, device)

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        q, k, v = (x.split([trunk] + [length] * len(cuts), dim=2) for x in (query, key, value))
        outputs = [on_trunk(q[0], k[0], v[0])]
        for i, (cut, call) in enumerate(zip(cuts, calls, strict=True), 1):
            outputs.append(call(q[i], *(torch.cat([x[0][:, :, :cut], x[i]], dim=2) for x in (k, v))))
        return torch.cat(outputs, dim=2)

    return attend


def flex(trunk: int, cuts: Sequence[int], length: int, device: torch.device) -> Attend:
    """`flex_attention` under a block mask."""
    sizes = torch.tensor([trunk] + [length] * len(cuts))
    start_T = (sizes.cumsum(0) - sizes).repeat_interleave(sizes).to(device)
    cut_T = torch.tensor([0, *cuts]).repeat_interleave(sizes).to(device)

    def visible(batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j < cut_T[i]) | ((start_T[i] <= j) & (j <= i))

    mask = _create_block_mask(visible, None, None, len(cut_T), len(cut_T), device=device)
    return functools.partial(_flex_attention, block_mask=mask, enable_gqa=True)


def flash_varlen(trunk: int, cuts: Sequence[int], length: int, device: torch.device) -> Attend:
    """One call of variable-length FlashAttention, on a copy of each branch's ancestors' keys and values."""
    own = torch.arange(trunk + length * len(cuts)).split([trunk] + [length] * len(cuts))
    seen = [torch.cat([own[0][:cut], tokens]) for cut, tokens in zip([0, *cuts], own, strict=True)]
    index = torch.cat(seen).to(device)
    q_starts, k_starts = (torch.tensor([0, *accumulate(map(len, x))], device=device).int() for x in (own, seen))
    layout = (q_starts, k_starts, max(map(len, own)), max(map(len, seen)))

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
        # The op behind `varlen_attn`, whose way of asking for grouped queries differs between versions of torch.
        output, *_ = torch.ops.aten._flash_attention_forward(
            q, k[index], v[index], *layout, dropout_p=0.0, is_causal=True, return_debug_mask=False
        )
        return output.transpose(0, 1)[None]

    return attend
