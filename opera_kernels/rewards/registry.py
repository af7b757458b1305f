"""Rewards by name."""

import pkgutil
from dataclasses import fields, replace
from typing import Any

from opera_kernels.rewards.base import Reward
from opera_kernels.rewards.jepo import Jepo
from opera_kernels.rewards.likelihoods import AvgLogprob, AvgProb, GeoProb, Logprob, Probability
from opera_kernels.rewards.opera import Opera
from opera_kernels.rewards.verifier import Verifier

_BUILT_IN: list[type[Reward]] = [Opera, Logprob, AvgLogprob, Probability, AvgProb, GeoProb, Jepo, Verifier]
REWARDS = {kind.name: kind for kind in _BUILT_IN}


def get(reward: str | Reward, /, **options: Any) -> Reward:
    """The reward with this name, or the class at "module:Class", or this very object, with `options` set."""
    kind = type(reward) if isinstance(reward, Reward) else _find(reward)
    valid = [entry.name for entry in fields(kind)]
    if unknown := [name for name in options if name not in valid]:
        raise ValueError(f"unknown option {unknown[0]!r} for the {kind.name} reward: choose from {', '.join(valid)}")
    if isinstance(reward, Reward):
        return replace(reward, **options) if options else reward
    return kind(**options)


def _find(name: Any) -> type[Reward]:
    if not isinstance(name, str) or (name not in REWARDS and ":" not in name):
        raise ValueError(f"unknown reward {name!r}: choose from {', '.join(REWARDS)}, or give module:Class")
    try:
        kind = REWARDS.get(name) or pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot load the reward {name!r}: {error}") from error
    if not (isinstance(kind, type) and issubclass(kind, Reward)):
        raise ValueError(f"expected a subclass of Reward at {name!r}, got {kind!r}")
    return kind
