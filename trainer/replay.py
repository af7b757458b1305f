"""Decoding steps as a CUDA graph. Launched from Python, a step's kernels would leave a GPU idle most of the time.

A graph fixes shapes and addresses. So a step reads its tokens from the same tensors each time, and attends to the whole
of the cache's buffers under a mask. When those grow or lose rows, one step runs as usual and the next is recorded.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from opera_kernels.scoring import max_positions, takes_tree

from .decoder import Decoder

DEVICES = ("cuda",)
# Their steps never wait for the device, and their attention is a plain softmax.
MODEL_TYPES = frozenset({"granite", "llama", "mistral", "olmo2", "qwen2", "qwen3", "smollm3"})
_IMPLEMENTATION = "opera_replay"
# One stream for each device, since cuBLAS keeps a workspace for every stream that it meets.
_stream = functools.cache(torch.cuda.Stream)


def can_replay(model: Any) -> bool:
    config = model.config
    if model.device.type not in DEVICES or config.model_type not in MODEL_TYPES:
        return False
    # A window, or rotary frequencies that follow the length, would make one step differ from the next.
    return not getattr(config, "sliding_window", None) and takes_tree(model, max_positions(model) or 1)


def record(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """A function that launches again what `step` launches."""
    graph = torch.cuda.CUDAGraph()
    # Only this thread is held to a capture's rules, since NCCL's watchdog goes on meanwhile.
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=_stream(device), capture_error_mode="thread_local"):
        step()
    return graph.replay


class ReplayDecoder(Decoder):
    """Prefills as any `Decoder` does, and then writes to the cache's buffers from an attention function of its own."""

    replay: Callable[[], None] | None
    is_warm: bool  # Whether a step has run at these shapes, which a recording needs.

    def __init__(self, model: Any, contexts: list[tuple[int, ...]]) -> None:
        super().__init__(model, contexts)
        self.length = max(map(len, contexts))

    def select(self, rows: list[int]) -> None:
        super().select(rows)
        self._reshape()

    def step(self, tokens: list[int], live: list[bool]) -> None:
        if self.length == self.mask_BT.shape[1]:
            for layer in self.cache.layers:
                layer.reserve(self.length + 1)
            self._reshape()
        self.inputs_3B.copy_(torch.tensor([tokens, live, [self.length] * len(live)]))
        self.length += 1
        if self.is_warm and not self.replay:
            self.replay = record(self._step, self.model.device)
        (self.replay or self._step)()
        self.is_warm = True

    def _reshape(self) -> None:
        room = self.cache.layers[0].buffers[0].shape[2] - self.mask_BT.shape[1]
        self.mask_BT = nn.functional.pad(self.mask_BT, (0, room))
        self.inputs_3B = self.mask_BT.new_empty(3, len(self.mask_BT))
        self.replay, self.is_warm = None, False

    def _step(self) -> None:
        ids_B1, advance_B1, slot_B1 = self.inputs_3B[:, :, None]
        self.mask_BT.scatter_(1, slot_B1, 1)
        self.positions_B1 += advance_B1
        config = self.model.config
        before, config._attn_implementation = config._attn_implementation, _IMPLEMENTATION
        try:
            # cuDNN would build a plan for every new shape.
            with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
                self.logits_BV = self.model(
                    input_ids=ids_B1,
                    attention_mask=self.mask_BT.to(self.model.dtype).log()[:, None, None],
                    position_ids=self.positions_B1,
                    use_cache=False,
                    replayed=(self.cache.layers, slot_B1[0]),
                ).logits[:, -1]
        finally:
            config._attn_implementation = before


def _attend(
    module: Any,
    query_BH1D: Tensor,
    key_BK1D: Tensor,
    value_BK1D: Tensor,
    mask_B11T: Tensor,
    *,
    replayed: tuple[list[Any], Tensor],
    scaling: float,
    **_: Any,
) -> tuple[Tensor, None]:
    layers, slot_1 = replayed
    keys_BKTD, values_BKTD = layers[module.layer_idx].buffers
    keys_BKTD.index_copy_(2, slot_1, key_BK1D)
    values_BKTD.index_copy_(2, slot_1, value_BK1D)
    # The query heads of one key head pose as its sequence of queries, so that keys are read once and never repeated.
    query_BKGD = query_BH1D[:, :, 0].unflatten(1, (keys_BKTD.shape[1], -1))
    out_BKGD = nn.functional.scaled_dot_product_attention(query_BKGD, keys_BKTD, values_BKTD, mask_B11T, scale=scaling)
    return out_BKGD.flatten(1, 2)[:, None], None


AttentionInterface.register(_IMPLEMENTATION, _attend)
