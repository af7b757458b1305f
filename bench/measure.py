"""Times a call, records its peak memory, and checks its output."""

import ctypes
import gc
import math
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor

Outputs = Mapping[str, Tensor]

# Outputs in nats per token are held to an absolute error, and all others to a relative one.
_PER_TOKEN = ("logprobs", "entropy")
_SECONDS_A_PEER = 0.5


class Measurement(NamedTuple):
    seconds: float
    rounds: int
    peak_bytes: int


def check(actual: Outputs, expected: Outputs, dtype: torch.dtype) -> None:
    assert actual.keys() == expected.keys(), f"expected outputs {list(expected)}, got {list(actual)}"
    for name, want in expected.items():
        got, want = actual[name].detach(), want.detach()
        assert got.shape == want.shape, f"expected {name} of shape {want.shape}, got {got.shape}"
        difference = got.float() - want.float()
        if name not in _PER_TOKEN:
            error, allowed = difference.norm(), (1e-3 if dtype == torch.float32 else 0.05) * float(want.float().norm())
        elif dtype == torch.float32:
            error, allowed = difference.abs().max(), 1e-4
        else:  # Both sides round every layer to 8 bits, so single tokens stray.
            error, allowed = difference.square().mean().sqrt(), 0.1
        assert error <= allowed, f"{name} is off by {error:.3g}, where {allowed:.3g} is allowed"


def measure(
    benchmark: BenchmarkFixture,
    call: Callable[[], Outputs],
    verify: Callable[[Outputs], None],
    *,
    device: str,
    once: bool,
    warm_up: bool,
) -> Measurement:
    """The median time of `call`, and the most memory that it added. With `once`, the one timed run is verified."""
    latest: list[Outputs] = []

    def run() -> None:
        latest.clear()  # An earlier round's gradients must not count toward this round's peak.
        latest.append(call())
        if device == "cuda":
            torch.cuda.synchronize()

    if warm_up:
        run()
    rounds = 1
    if not once:
        start = time.perf_counter()
        run()
        rounds = min(max(math.ceil(_SECONDS_A_PEER / (time.perf_counter() - start)), 5), 200)
        verify(latest[0])
    latest.clear()
    held = _reset_peak(device)
    benchmark.pedantic(run, rounds=rounds)
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else peak_resident_bytes("self")
    if once:
        verify(latest[0])
    return Measurement(benchmark.stats["median"], rounds, max(peak - held, 0))


def peak_resident_bytes(process: int | str) -> int:
    """The high-water mark that Linux keeps for a process; 0 once it has exited."""
    found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process}/status").read_text())
    return int(found[1]) * 1024 if found else 0


def _reset_peak(device: str) -> int:
    """Lower the high-water mark to the memory in use, and return that."""
    gc.collect(1)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()
    # Freed pages that the allocator keeps would be reused unseen.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return peak_resident_bytes("self")
