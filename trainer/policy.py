"""The model in its three roles: trained, sampled from, and as it started."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import parse_flag_from_env
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from opera_cli.models import default_dtype, load_model

from .checkpoint import atomic_folder, gather, whole
from .config import Config, TrainConfig


def compute_dtype(config: Config) -> torch.dtype:
    return getattr(torch, config.dtype or default_dtype(PartialState().device))


def load(config: Config, dtype: torch.dtype | None = None, device: torch.device | None = None) -> Any:
    # With this set, as accelerate's FSDP defaults do, transformers leaves the weights empty in all processes but one.
    os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)
    device, dtype = device or PartialState().device, dtype or compute_dtype(config)
    return load_model(config.model, device=device, dtype=dtype, trust_remote_code=config.trust_remote_code)


class Policy:
    """`model` takes gradients, into float32 weights. `actor` has the same weights, whole and in the compute dtype.

    Sampling, rewards and evaluation run on the actor, so they cast no weight per token and wait for no other process.
    Where `model` already fits that description, the two are one object.
    """

    def __init__(self, config: TrainConfig, *, keep_start: bool = False) -> None:
        self.config, self.dtype = config, compute_dtype(config)
        fsdp = config.fsdp or parse_flag_from_env("ACCELERATE_USE_FSDP")
        self.sharded = fsdp and PartialState().num_processes > 1
        master_dtype = self.dtype if config.lora_rank else torch.float32  # PEFT keeps adapters in float32.
        self.inner = self._build(master_dtype).train()
        if config.gradient_checkpointing:
            enable = getattr(self.inner, "activation_checkpointing_enable", self.inner.gradient_checkpointing_enable)
            enable({"use_reentrant": False})
        self.model = self._distribute(self.inner)  # Sharding comes first, to make room for the copies.
        self.parameters = {name: p for name, p in self.inner.named_parameters() if p.requires_grad}
        self.actor = self._build(self.dtype) if self.sharded or master_dtype != self.dtype else self.inner
        self._start = load(config) if keep_start and not config.lora_rank else None

    def refresh_actor(self) -> None:
        if self.actor is not self.inner:
            for name, parameter in self.parameters.items():
                self.actor.get_parameter(name).detach().copy_(whole(parameter))

    @contextmanager
    def start(self) -> Iterator[nn.Module]:
        """The model as it was before training, for KL."""
        with self.actor.disable_adapter() if self.config.lora_rank else nullcontext():
            yield self.actor if self._start is None else self._start

    def autocast(self) -> AbstractContextManager:
        return torch.autocast(PartialState().device.type, self.dtype, enabled=self.dtype != torch.float32)

    def accumulating(self) -> AbstractContextManager:
        """Put off DDP's averaging. FSDP averages after every pass, which keeps its gradients sharded."""
        return self.model.no_sync() if isinstance(self.model, DistributedDataParallel) else nullcontext()

    def export(self, folder: Path, tokenizer: Any) -> None:
        """Save a plain float32 model, with any adapter merged in and also kept apart in `adapter`."""
        weights = gather(self.parameters) if self.sharded or self.config.lora_rank else {}
        if not PartialState().is_main_process:
            return
        model = self._build(torch.float32, torch.device("cpu")) if weights else self.inner
        for name, weight in weights.items():
            model.get_parameter(name).detach().copy_(weight)
        with atomic_folder(folder) as partial:
            if self.config.lora_rank:
                model.save_pretrained(partial / "adapter", save_embedding_layers=False)
                model = model.merge_and_unload()
            model.save_pretrained(partial)
            tokenizer.save_pretrained(partial)

    def _build(self, dtype: torch.dtype, device: torch.device | None = None) -> Any:
        model, rank = load(self.config, dtype, device), self.config.lora_rank
        if not rank:
            return model
        torch.manual_seed(self.config.seed)
        alpha = self.config.lora_alpha or 2 * rank
        lora = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=alpha, target_modules="all-linear")
        return get_peft_model(model, lora)

    def _distribute(self, model: Any) -> nn.Module:
        world = PartialState()
        if not self.sharded:
            return DistributedDataParallel(model, broadcast_buffers=False) if world.num_processes > 1 else model
        mesh = init_device_mesh(world.device.type, (world.num_processes,))
        precision = MixedPrecisionPolicy(self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        layers = [module for module in model.modules() if type(module).__name__ in model._no_split_modules]
        for module in [*reversed(layers), model]:
            fully_shard(module, mesh=mesh, mp_policy=precision)
        return model
