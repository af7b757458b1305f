"""Batched sampling: equal contexts are prefilled once, the cache grows in place, and finished rows leave the batch.

Every draft draws from a generator of its own, so its tokens depend on its seed and not on its batch or process.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicLayer

from opera_kernels import token_logprobs_and_entropy
from opera_kernels.scoring import with_faster_layers

ROOM = 128  # Positions that the cache grows by, so that it is copied once in so many steps.
IDLE_SHARE = 1 / 8  # Dropping rows copies the cache too, so it waits until this share of them has finished.


class Draft:
    """A continuation of `context` being written. It ends on a stop id or at `limit` tokens; subclasses add rules."""

    def __init__(self, context: Sequence[int], limit: int, stop_ids: frozenset[int], seed: Sequence[int]) -> None:
        self.context, self.limit, self.stop_ids = context, limit, stop_ids
        self.random = np.random.default_rng(seed)
        self.ids: list[int] = []
        self.sampled: list[bool] = []  # False for inserted tokens, which are not actions.
        self.logprob = 0.0  # This and the entropy are summed over the sampled tokens.
        self.entropy = 0.0
        self.forced: deque[int] = deque()  # These take the place of the next draws.
        self.stopped = False

    @property
    def done(self) -> bool:
        return self.stopped or len(self.ids) >= self.limit

    def insert(self, token: int) -> None:
        self.ids.append(token)
        self.sampled.append(False)

    def accept(self, token: int, logprob: float, entropy: float) -> None:
        if self.forced:
            self.insert(self.forced.popleft())
            return
        self.ids.append(token)
        self.sampled.append(True)
        self.logprob += logprob
        self.entropy += entropy
        self.stopped = token in self.stop_ids


@torch.inference_mode()
def sample(
    model: nn.Module,
    drafts: Sequence[Draft],
    *,
    batch: int,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    scored_at: float = 1.0,
) -> None:
    """Write `drafts` to their ends, `batch` at a time. Temperature 0 is greedy.

    Their log-probabilities and entropies are those of the whole distribution at the temperature `scored_at`.
    """
    choose = partial(draw, temperature=temperature, top_k=top_k, top_p=top_p)
    drafts = [draft for draft in drafts if not draft.done]
    with with_faster_layers(model), _evaluating(model):
        for start in range(0, len(drafts), batch):
            _write(model, drafts[start : start + batch], choose, scored_at)


def draw(logits_BV: Tensor, uniform_B: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """The token at which each row's cumulative probability passes `uniform_B`."""
    if temperature == 0:
        return logits_BV.argmax(-1)
    order_BK = None
    if top_k or top_p < 1:
        logits_BV, order_BK = logits_BV.topk(min(top_k or logits_BV.shape[1], logits_BV.shape[1]))
    # In float32 the running sum would swallow the rare tokens of a large vocabulary.
    mass_BK = (logits_BV.float() / temperature).softmax(-1).cumsum(-1, dtype=torch.float64)
    last = mass_BK.shape[1] - 1
    total_B1 = mass_BK[:, last:]
    if top_p < 1:
        total_B1 = mass_BK.gather(1, torch.searchsorted(mass_BK, total_B1 * top_p).clamp(max=last))
    index_B1 = torch.searchsorted(mass_BK, uniform_B[:, None] * total_B1, right=True).clamp(max=last)
    return (index_B1 if order_BK is None else order_BK.gather(1, index_B1))[:, 0]


def _write(model: nn.Module, drafts: list[Draft], choose: Callable[[Tensor, Tensor], Tensor], scored_at: float) -> None:
    decoder = _Decoder(model, [(*draft.context, *draft.ids) for draft in drafts])
    while True:
        uniform_B = decoder.tensor([draft.random.random() for draft in drafts], torch.float64)
        token_B = choose(decoder.logits_BV, uniform_B)
        scores = token_logprobs_and_entropy(decoder.logits_BV, token_B, temperature=scored_at)
        drawn = torch.stack([token_B.float(), *scores], dim=1).tolist()  # The step's one wait for the device.
        for draft, (token, logprob, entropy) in zip(drafts, drawn, strict=True):
            if draft.done:
                continue
            if not np.isfinite(logprob):
                raise FloatingPointError("the model gave logits that are not finite")
            draft.accept(int(token), logprob, entropy)
        live = [row for row, draft in enumerate(drafts) if not draft.done]
        if not live:
            return
        if len(live) <= (1 - IDLE_SHARE) * len(drafts):
            drafts = [drafts[row] for row in live]
            decoder.select(live)
        decoder.step([draft.ids[-1] for draft in drafts], [not draft.done for draft in drafts])


class _Decoder:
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
        if end > self.buffers[0].shape[2]:
            self.buffers = [nn.functional.pad(buffer, (0, 0, 0, ROOM)) for buffer in self.buffers]
        self.buffers[0][:, :, start:end] = key_BHTD
        self.buffers[1][:, :, start:end] = value_BHTD
        return self._expose(end)

    def reorder_cache(self, index_B: Tensor) -> None:
        if length := self.get_seq_length():
            self.buffers = [buffer[index_B] for buffer in self.buffers]
            self._expose(length)

    def _expose(self, length: int) -> tuple[Tensor, Tensor]:
        self.keys, self.values = (buffer[:, :, :length] for buffer in self.buffers)
        return self.keys, self.values


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """In train mode, checkpointing would turn the cache off."""
    training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(training)
