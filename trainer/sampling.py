"""Batched sampling: equal contexts are prefilled once, the cache grows in place, and finished rows leave the batch.

Every draft draws from a generator of its own, so its tokens depend on its seed and not on its batch or process.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from opera_kernels import token_logprobs_and_entropy
from opera_kernels.scoring import with_faster_layers

from .decoder import Decoder
from .replay import ReplayDecoder, can_replay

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
    kind = ReplayDecoder if can_replay(model) else Decoder
    decoder = kind(model, [(*draft.context, *draft.ids) for draft in drafts])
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


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """In train mode, checkpointing would turn the cache off."""
    training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(training)
