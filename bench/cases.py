"""How a benchmark is declared: who runs, at which sizes, and the ratios that we aim for."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pytest


@dataclass(frozen=True)
class Peer:
    """One way to do the work. A limit does only its unavoidable part, so it has no output to check."""

    name: str
    function: Callable[..., Any]
    kind: Literal["ours", "variant", "peer", "limit"] = "peer"
    needs: str | None = None  # A module to import before timing; without it, the peer is skipped.
    gpu_only: bool = False
    compiles: bool = False
    slow: bool = False  # It takes seconds even on a GPU, where it is timed once.
    backend: str | None = None  # Forces one of our backends.


def ours(function: Callable[..., Any]) -> Peer:
    return Peer("ours", function, "ours")


@dataclass(frozen=True)
class Target:
    """Ratios to reach: the time of the fastest of `against`, over ours."""

    against: tuple[str, ...]
    must: float | None
    goal: float | None = None


class Case:
    """Named sizes, which a benchmark reads as attributes.

    `once` marks work that takes seconds on a CPU: it runs once there, and that run is both timed and checked.
    `without` names peers that sit this case out.
    """

    def __init__(self, *targets: Target, once: bool = False, without: Sequence[str] = (), **sizes: Any) -> None:
        self.targets, self.once, self.without, self.sizes = targets, once, without, sizes

    def __getattr__(self, name: str) -> Any:
        if name not in self.sizes:
            raise AttributeError(name)
        return self.sizes[name]

    def __str__(self) -> str:
        return ",".join(f"{name}={size}" for name, size in self.sizes.items())

    def drawn(self, rng: random.Random) -> "Case":
        """This case with each `range` replaced by one of its values, so that no tuning fits only the listed sizes."""
        sizes = {name: rng.choice(size) if isinstance(size, range) else size for name, size in self.sizes.items()}
        return Case(*self.targets, once=self.once, without=self.without, **sizes)


def compare(peers: Sequence[Peer], **tiers: Sequence[Case]) -> pytest.MarkDecorator:
    """Run a benchmark for each peer on each case of the tiers that the options choose. All must agree with the first.

    The tiers are `default` (on the CPU) with `gpu`, `full` and `smoke` (on both), and `traces` with `long_traces`.
    """
    return pytest.mark.compare(peers=peers, tiers=tiers)
