"""The attention of one pass: its own keys and values, joined to those that earlier passes stored."""

import torch
from torch import Tensor

from opera_kernels.ops.tree_attention import tree_attention

# Each layer's keys and values [positions, heads, D] along one path of the tree. Tensors are replaced, never
# written to, so a copy of the dictionary is an independent store.
Store = dict[int, tuple[Tensor, Tensor]]


class PassAttention:
    """Called by each attention layer. It leaves the `kept` rows of that layer's keys and values in the store."""

    # Not a dataclass: FSDP rebuilds those among a forward's arguments, and would copy the store.
    def __init__(self, store: Store, *, ends_S: Tensor, positions_S: Tensor, kept: Tensor | None) -> None:
        self.store, self.ends_S, self.positions_S, self.kept = store, ends_S, positions_S, kept
        self.calls = 0

    def __call__(
        self,
        query_THD: Tensor,
        key_THD: Tensor,
        value_THD: Tensor,
        *,
        window: int | None,
        scale: float | None,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        # Layers are told apart by their order, since a model may run one module twice.
        layer, self.calls = self.calls, self.calls + 1
        device = query_THD.device  # A model may be spread over several.
        key_SHD, value_SHD = key_THD, value_THD
        if ancestors := len(self.ends_S) - len(query_THD):
            stored_keys, stored_values = self.store[layer]
            key_SHD = torch.cat([stored_keys[:ancestors], key_THD])
            value_SHD = torch.cat([stored_values[:ancestors], value_THD])
        if self.kept is not None and ancestors and len(self.kept) == len(key_SHD):
            self.store[layer] = key_SHD, value_SHD  # Already copies of our own.
        elif self.kept is not None:
            kept = self.kept.to(device)
            self.store[layer] = key_SHD.index_select(0, kept), value_SHD.index_select(0, kept)
        return tree_attention(
            query_THD,
            key_SHD,
            value_SHD,
            self.ends_S.to(device),
            positions=self.positions_S.to(device),
            window=window,
            scale=scale,
            softcap=softcap,
            sinks=sinks,
        )
