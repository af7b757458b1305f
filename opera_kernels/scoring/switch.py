"""Puts a model into the state that scoring needs, for the length of one forward pass, and then back."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

_ABSENT = object()
# Where transformers' layers and torch's checkpoint_wrapper keep their `checkpoint(function, *args)`.
_CHECKPOINT_ATTRIBUTES = ("_gradient_checkpointing_func", "checkpoint_fn")

# An object, one of its instance attributes, and the value that scoring gives it.
Change = tuple[Any, str, Any]


@contextlib.contextmanager
def changed(changes: list[Change]) -> Iterator[None]:
    before = [(owner, name, owner.__dict__.get(name, _ABSENT)) for owner, name, _ in changes]
    try:
        for owner, name, value in changes:
            owner.__dict__[name] = value
        yield
    finally:
        for owner, name, value in before:
            if value is _ABSENT:
                owner.__dict__.pop(name, None)
            else:
                owner.__dict__[name] = value


def scoring_changes(modules: list[nn.Module], changes: list[Change]) -> list[Change]:
    """`changes` and no dropout, both also in force when a checkpoint replays a layer in the backward pass."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    changes = [*changes, *((module, "training", False) for module in modules)]
    if not torch.is_grad_enabled():
        return changes

    def replaying(checkpoint: Callable[..., Any], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            with changed(changes):
                return function(*args, **kwargs)

        return checkpoint(run, *args, **kwargs)

    checkpoints = [
        (module, name, functools.partial(replaying, vars(module)[name]))
        for module in modules
        for name in _CHECKPOINT_ATTRIBUTES
        if name in vars(module)
    ]
    # A layer checkpoints itself only in train mode. Its own code runs inside `run`, where that mode is off again.
    checkpointing = [
        (module, "training", module.training)
        for module in modules
        if isinstance(module, GradientCheckpointingLayer) and module.gradient_checkpointing
    ]
    return [*changes, *checkpoints, *checkpointing]
