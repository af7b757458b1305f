"""Feeds a batch to any causal model, a token at a time, through a cache that grows in place."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicLayer

ROOM = 128  # Positions that the cache grows by, so that it is copied once in so many steps.


class Decoder:
    """A left-padded batch in the model's own cache. `logits_BV` predicts each row's next token."""

    logits_BV: Tensor
    positions_B1: Tensor

    def __init__(self, model: Any, contexts: list[tuple[int, ...]]) -> None:
        self.model = model
        self.tensor = lambda values, dtype=torch.int64: torch.tensor(values, dtype=dtype, device=model.device)
        distinct = {context: row for row, context in enumerate(dict.fromkeys(contexts))}
        width = max(map(len, distinct))
        self.padded = any(len(context) < width for context in distinct)
        self.mask_BT = self.tensor([[0] * (width - len(context)) + [1] * len(context) for context in distinct])
        ids_BT = self.tensor([(0,) * (width - len(context)) + context for context in distinct])
        output = self._forward(ids_BT, (self.mask_BT.cumsum(1) - 1).clamp(min=0))
        # The output names the cache as the model's forward does, and that differs between models and versions.
        self.cache_name, self.cache = next(item for item in output.items() if isinstance(item[1], Cache))
        self.cache.layers = [_Growing(old) if type(old) is DynamicLayer else old for old in self.cache.layers]
        self.select([distinct[context] for context in contexts])

    def select(self, rows: list[int]) -> None:
        """Keep these rows, in this order; a row may be named more than once."""
        index_B = self.tensor(rows)
        self.cache.reorder_cache(index_B)
        self.mask_BT, self.positions_B1 = self.mask_BT[index_B], self.positions_B1[index_B]
        self.logits_BV = self.logits_BV[index_B]

    def step(self, tokens: list[int], live: list[bool]) -> None:
        """Feed each row a token. Rows that are not live stand still, so that they never pass the model's length."""
        ids_B1, advance_B1 = self.tensor([tokens, live])[:, :, None]
        self.mask_BT = nn.functional.pad(self.mask_BT, (0, 1), value=1)
        self._forward(ids_B1, self.positions_B1 + advance_B1, **{self.cache_name: self.cache})

    def _forward(self, ids_BT: Tensor, positions_BT: Tensor, **cache: Cache) -> Any:
        mask_BT = self.mask_BT if self.padded else None
        output = self.model(
            input_ids=ids_BT,
            attention_mask=mask_BT,
            position_ids=positions_BT,
            use_cache=True,
            logits_to_keep=1,
            **cache,
        )
        self.logits_BV, self.positions_B1 = output.logits[:, -1], positions_BT[:, -1:]
        return output


class _Growing(DynamicLayer):
    """A full-attention cache layer that writes into spare room, where the stock one concatenates at every step."""

    def __init__(self, layer: DynamicLayer) -> None:
        self.__dict__.update(vars(layer))
        self.buffers = [layer.keys, layer.values]

    def update(self, key_BHTD: Tensor, value_BHTD: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + key_BHTD.shape[2]
        self.reserve(end)
        self.buffers[0][:, :, start:end] = key_BHTD
        self.buffers[1][:, :, start:end] = value_BHTD
        return self._expose(end)

    def reserve(self, length: int) -> None:
        if length > (held := self.buffers[0].shape[2]):
            room = -(-length // ROOM) * ROOM - held
            self.buffers = [nn.functional.pad(buffer, (0, 0, 0, room)) for buffer in self.buffers]
            self._expose(self.get_seq_length())  # or the old views would keep the old buffers alive

    def reorder_cache(self, index_B: Tensor) -> None:
        if length := self.get_seq_length():
            self.buffers = [buffer[index_B] for buffer in self.buffers]
            self._expose(length)

    def _expose(self, length: int) -> tuple[Tensor, Tensor]:
        self.keys, self.values = (buffer[:, :, :length] for buffer in self.buffers)
        return self.keys, self.values
