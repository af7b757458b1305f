"""Drives a Hugging Face model's own forward pass, with our attention and head in place of its own."""

import functools
import inspect
import threading
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from opera_kernels.ops.linear_logprobs import linear_logprobs, linear_logprobs_and_entropy
from opera_kernels.ops.token_logprobs import token_logprobs, token_logprobs_and_entropy
from opera_kernels.scoring import models
from opera_kernels.scoring.attention import PassAttention
from opera_kernels.scoring.branches import Ids, to_device
from opera_kernels.scoring.distributed import find_ddp, is_fsdp_unit
from opera_kernels.scoring.layers import faster_layers, is_patched, last_mlp_on
from opera_kernels.scoring.switch import Change, changed, scoring_changes

_IMPLEMENTATION = "opera_tree"
_WORTH_GATHERING = 0.9  # The share of a pass's rows, above which there is too little to skip.
# Two threads that switched one model at once would each restore the other's changes.
_LOCKS: weakref.WeakKeyDictionary[nn.Module, threading.RLock] = weakref.WeakKeyDictionary()


class Adapter:
    """A model and the options of one call. Passes give float32 [1, rows], or [2, rows] with the entropy."""

    def __init__(self, model: nn.Module, *, temperature: float = 1.0, entropy: bool = False) -> None:
        # Without gradients DDP has nothing to average, and its forward would wait for the other ranks.
        if (ddp := find_ddp(model)) is not None and not torch.is_grad_enabled():
            model = ddp.module
        # Calls go to the outermost wrapper, where DDP and FSDP do their work.
        self.model, self.inner = model, models.unwrap(model)
        self.temperature, self.entropy = temperature, entropy
        self.config = self.inner.config.get_text_config()
        self.vocabulary: int = self.config.vocab_size
        self.device = models.input_device(self.inner)
        self.modules = list(model.modules())
        self.head = self.inner.get_output_embeddings()

    @property
    def fuses_head(self) -> bool:
        """Whether the head is a bare product. An adapter, a hook or an offloaded weight makes it more than that."""
        hooked = is_patched(self.head) or (self.head._forward_hooks and not is_fsdp_unit(self.head))
        return type(self.head).forward is nn.Linear.forward and not hooked

    def parameters(self) -> list[Tensor]:
        """From the modules already listed: each walk through a model costs a millisecond."""
        return [weight for module in self.modules for weight in module._parameters.values() if weight is not None]

    def tree_obstacle(self, longest: int) -> str | None:
        return models.tree_obstacle(self.inner, self.modules, longest)

    def can_pad(self, width: int) -> bool:
        """Whether padding a sequence on the right, up to `width`, leaves its results as they are."""
        return models.is_causal(self.config) and models.has_fixed_rope(self.config, width)

    def packed(self, tokens: Ids, attention: PassAttention, rows: Ids, targets: Ids) -> Tensor:
        """One pass over a slice of a tree. Row `rows[i]` of the slice predicts `targets[i]`."""
        _register()
        ids_1T, targets_N = to_device(tokens, self.device)[None], to_device(targets, self.device)
        fused: list[Tensor] = []

        def head(hidden_1ND: Tensor) -> Tensor:
            # Only in here does FSDP hold the whole weight. A tensor subclass brings a product of its own.
            if type(self.head.weight) not in (Tensor, nn.Parameter):
                return nn.Linear.forward(self.head, hidden_1ND)
            fused.append(self._from_hidden(hidden_1ND[0], targets_N))
            return fused[0].T[None].clone()

        def has_attended() -> bool:  # The order of modules does not tell, since a model may run one twice.
            return attention.calls == self.config.num_hidden_layers

        layers = faster_layers(self.modules, self.device.type)
        if not torch.is_grad_enabled() and len(read := np.unique(rows)) < _WORTH_GATHERING * len(tokens):
            layers += last_mlp_on(to_device(read, self.device), self.modules, has_attended)
        logits_1NV = self._forward(
            [(self.config, "_attn_implementation_internal", _IMPLEMENTATION), *layers],
            [(self.head, "forward", head)] if self.fuses_head else [],
            input_ids=ids_1T,
            # With no mask, transformers would read the positions back from the device to look for packing.
            attention_mask=torch.ones_like(ids_1T, dtype=torch.bool),
            position_ids=attention.positions_S[None, -len(tokens) :].long(),
            # A model that accelerate has spread out may end on another device, and any device takes a host index.
            logits_to_keep=rows if hasattr(self.inner, "_hf_hook") else to_device(rows, self.device),
            pass_attention=attention,
        )
        if not has_attended():
            raise RuntimeError(
                f"expected each of {self.config.num_hidden_layers} layers to use transformers' attention interface "
                f"once, got {attention.calls} calls: has the model's attention been replaced?"
            )
        if not fused:
            return self._from_logits(logits_1NV[0], targets_N)
        # The model has scaled what the head returned, so the values come through `fused`. The empty sum keeps the
        # model's output in the graph, where FSDP hooks its backward pass.
        return fused[0] + logits_1NV[..., :0].sum().to(self.device)

    def padded(self, ids_BT: Ids, mask_BT: Ids, scored_BT: np.ndarray) -> Tensor:
        """One ordinary pass over a right-padded batch, for the tokens marked in `scored_BT`."""
        sequences, columns = scored_BT.nonzero()
        needed = ids_BT.shape[1] - int(columns.min()) + 1
        keeps = "logits_to_keep" in inspect.signature(type(self.inner).forward).parameters
        logits_BTV = self._forward(
            [],
            [],
            input_ids=to_device(ids_BT, self.device),
            attention_mask=to_device(mask_BT, self.device),
            **({"logits_to_keep": needed} if keeps else {}),
        )
        # Counted from the end, since logits may be dropped at the start, or added there by prompt tuning.
        rows = to_device(np.stack([sequences, columns - 1 - ids_BT.shape[1]]), logits_BTV.device)
        return self._from_logits(logits_BTV[rows[0], rows[1]], to_device(ids_BT[scored_BT], self.device))

    def _forward(self, in_layers: list[Change], outside: list[Change], **inputs: Any) -> Tensor:
        lock = _LOCKS.setdefault(self.inner, threading.RLock())
        with lock, changed(scoring_changes(self.modules, in_layers) + outside):
            return self.model(**inputs, use_cache=False, return_dict=True).logits

    def _from_hidden(self, hidden_ND: Tensor, targets_N: Tensor) -> Tensor:
        op: Any = linear_logprobs_and_entropy if self.entropy else linear_logprobs
        options = {"bias": self.head.bias, "temperature": self.temperature, **models.head_options(self.config)}
        return self._stacked(op(hidden_ND, self.head.weight, targets_N.to(hidden_ND.device), **options))

    def _from_logits(self, logits_NV: Tensor, targets_N: Tensor) -> Tensor:
        op: Any = token_logprobs_and_entropy if self.entropy else token_logprobs
        logits_NV = logits_NV.float() if logits_NV.dtype == torch.float64 else logits_NV
        return self._stacked(op(logits_NV, targets_N.to(logits_NV.device), temperature=self.temperature))

    def _stacked(self, values: Any) -> Tensor:
        return (torch.stack(values) if self.entropy else values[None]).to(self.device)


class _Mask(NamedTuple):
    """Stands where a layer's attention mask would. Some models name their window nowhere else."""

    window: int | None


def _attend(
    module: Any,
    query_1HTD: Tensor,
    key_1HTD: Tensor,
    value_1HTD: Tensor,
    attention_mask: _Mask,
    *,
    pass_attention: PassAttention,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    # Under autocast, the rotary embedding leaves queries and keys wider than the values.
    inputs = (x[0].transpose(0, 1).to(value_1HTD.dtype) for x in (query_1HTD, key_1HTD, value_1HTD))
    options: dict[str, Any] = {"window": attention_mask.window, "scale": scaling, "softcap": softcap, "sinks": s_aux}
    return pass_attention(*inputs, **options)[None], None


@functools.cache
def _register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_IMPLEMENTATION, _attend)
    AttentionMaskInterface.register(_IMPLEMENTATION, lambda local_size=None, **_: _Mask(local_size))
