"""Reference log-probabilities from a stock Hugging Face model.

A scorer takes trees and returns, for each, a tensor [cuts, reference tokens].
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface

from bench.peers import attention, heads
from bench.peers.layout import Tree
from opera_kernels.scoring import with_faster_layers

Model = Any  # A Hugging Face causal language model.
Scorer = Callable[[Model, Sequence[Tree]], list[Tensor]]

# Tokens in a padded micro-batch: enough to keep the device busy, and few enough for its memory.
_BATCH_TOKENS = {"cpu": 2560, "cuda": 20_000}


def separate_passes(model: Model, trees: Sequence[Tree]) -> list[Tensor]:
    """The OPERA authors' method: a whole pass for each cut, with logits for every position."""

    def score(context: list[int], reference: list[int]) -> Tensor:
        ids_T = torch.tensor(context + reference, device=model.device)
        logits_TV = model(ids_T[None], use_cache=False).logits[0]
        return heads.eager_from_logits(logits_TV[len(context) - 1 : -1], ids_T[len(context) :])[0]

    return [torch.stack([score(tree.trunk[:cut], tree.reference) for cut in tree.cuts]) for tree in trees]


def kv_loop(model: Model, trees: Sequence[Tree]) -> list[Tensor]:
    """Fills a KV cache with the trunk, then scores from the deepest cut up, each branch overwriting the cache's end.

    The cache is allocated once and never copied, a trunk keeps what it shares with the one before it, and a context
    and reference that come twice are scored once.
    """
    config = model.config
    longest = max(tree.cuts[-1] + len(tree.reference) for tree in trees)
    shape = (config.num_hidden_layers, 2, 1, config.num_key_value_heads, longest, config.head_dim)
    cache = torch.empty(shape, dtype=model.dtype, device=model.device)
    cached: list[int] = []
    known: dict[tuple[tuple[int, ...], ...], Tensor] = {}

    def score(context: list[int], reference: list[int]) -> Tensor:
        ids = context + reference[:-1]
        shared = min(len(cached), len(context) - 1)
        start = next((i for i in range(shared) if cached[i] != ids[i]), shared)
        causal = attention.causal(len(ids) - start, len(ids), model.device)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys, values = cache[layer, :, :, :, : len(ids)]
            keys[:, :, start:], values[:, :, start:] = key, value
            return causal(query, keys, values)

        hidden_TD = _hidden(model, ids[start:], torch.arange(start, len(ids)), attend)
        cached[:] = ids
        return _head(model, hidden_TD[-len(reference) :], reference)

    def recall(context: list[int], reference: list[int]) -> Tensor:
        if (key := (tuple(context), tuple(reference))) not in known:
            known[key] = score(context, reference)
        return known[key]

    return [torch.stack([recall(t.trunk[:cut], t.reference) for cut in reversed(t.cuts)][::-1]) for t in trees]


def flex_tree(model: Model, trees: Sequence[Tree]) -> list[Tensor]:
    """Each tree in one packed pass, through `flex_attention`."""

    def score(trunk: list[int], cuts: list[int], reference: list[int]) -> Tensor:
        # A branch repeats its context's last token, so that it holds every row that the head needs.
        forks = [cut - 1 for cut in cuts]
        ids = trunk[: forks[-1]] + [token for fork in forks for token in (trunk[fork], *reference[:-1])]
        positions = torch.cat([torch.arange(forks[-1]), *(fork + torch.arange(len(reference)) for fork in forks)])
        flex = attention.flex(forks[-1], forks, len(reference), model.device)
        hidden_TD = _hidden(model, ids, positions, lambda layer, *qkv: flex(*qkv))
        return _head(model, hidden_TD[forks[-1] :], reference * len(cuts)).view(len(cuts), -1)

    return [score(*tree) for tree in trees]


def padded(
    model: Model, contexts: Sequence[list[int]], references: Sequence[list[int]], entropy: bool, *, head: Callable
) -> Iterator[heads.Result]:
    """Micro-batches padded on the right, which needs no mask, with the head on the references' rows alone."""
    pairs = list(zip(contexts, references, strict=True))
    longest = max(len(context) + len(reference) for context, reference in pairs)
    size = max(_BATCH_TOKENS[model.device.type] // longest, 1)
    for first in range(0, len(pairs), size):
        batch = pairs[first : first + size]
        ids_BT = pad_sequence([torch.tensor(c + r[:-1]) for c, r in batch], batch_first=True).to(model.device)
        rows = [b * ids_BT.shape[1] + len(c) - 1 + t for b, (c, r) in enumerate(batch) for t in range(len(r))]
        rows_N, targets_N = torch.tensor([rows, [token for _, r in batch for token in r]], device=model.device)
        hidden_ND = model.model(ids_BT, use_cache=False).last_hidden_state.flatten(0, 1)[rows_N]
        yield head(hidden_ND, model.lm_head.weight, targets_N, entropy)


def flops(model: Model, trees: Sequence[Tree]) -> int:
    """The arithmetic of computing each token of the trees once: linear layers, attention and the head."""
    config = model.config
    weights = sum(weight.numel() for weight in model.model.layers.parameters() if weight.ndim == 2)
    per_pair = 2 * config.num_hidden_layers * config.num_attention_heads * config.head_dim
    total = 0
    for tree in trees:
        length = len(tree.reference)
        pairs = tree.cuts[-1] ** 2 // 2 + sum(length * (cut + length // 2) for cut in tree.cuts)
        total += weights * tree.tokens + per_pair * pairs + model.lm_head.weight.numel() * length * len(tree.cuts)
    return 2 * total


def tuned(peer: Callable[..., Any]) -> Callable[..., Any]:
    """A peer with the layers that we swap in, so that it gains as much from them as we do."""

    def run(model: Model, *inputs: Any) -> Iterator[Any]:
        with with_faster_layers(model):
            yield from peer(model, *inputs)

    return run


def bare_products(model: Model, trees: Sequence[Tree]) -> list[Tensor]:
    """As many FLOPs as the trees need, in large products with one of the model's matrices."""
    weight_FD = model.model.layers[0].mlp.up_proj.weight
    rows = flops(model, trees) // (2 * weight_FD.numel())
    hidden_ND = torch.randn(min(rows, 8192), weight_FD.shape[1], dtype=model.dtype, device=model.device)
    out_NF = hidden_ND.new_empty(len(hidden_ND), len(weight_FD))
    for done in range(0, rows, len(hidden_ND)):
        torch.mm(hidden_ND[: rows - done], weight_FD.T, out=out_NF[: rows - done])
    return [torch.zeros(len(tree.cuts), len(tree.reference)) for tree in trees]


def _head(model: Model, hidden_ND: Tensor, targets: list[int]) -> Tensor:
    return heads.best(hidden_ND, model.lm_head.weight, torch.tensor(targets, device=model.device))[0]


def _hidden(model: Model, ids: list[int], positions_T: Tensor, attend: Callable[..., Tensor]) -> Tensor:
    """The model's last hidden states, with `attend(layer, query, key, value)` as its attention."""
    ids_T, positions_T = torch.tensor(ids, device=model.device), positions_T.to(model.device)
    before, model.config._attn_implementation = model.config._attn_implementation, "bench"
    try:
        return model.model(ids_T[None], position_ids=positions_T[None], use_cache=False, attend=attend)[0][0]
    finally:
        model.config._attn_implementation = before


def _attention(module: torch.nn.Module, *qkv_mask: Tensor, attend: Callable[..., Tensor], **_: object) -> tuple:
    return attend(module.layer_idx, *qkv_mask[:3]).transpose(1, 2), None


AttentionInterface.register("bench", _attention)
