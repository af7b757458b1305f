"""Turns `compare` marks into benchmarks, and adds a record of each to pytest-benchmark's JSON."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import os
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture

from bench import measure as measuring
from bench.cases import Case, Peer
from bench.measure import Outputs
from bench.models import DTYPES
from opera_kernels.ops import backends

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL's trainers otherwise report their use.

_PACKAGES = ("opera-kernels", "torch", "triton", "transformers", "trl", "liger-kernel", "cut-cross-entropy", "verl")
_records: list[dict[str, Any]] = []
# The first peer's outputs for the case in hand. It may take minutes, so it runs once for all the others.
_expected: dict[str, Outputs] = {}


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("opera-kernels benchmarks").addoption
    add("--smoke", action="store_true", help="run everything once at toy sizes; the times mean nothing")
    add("--full", action="store_true", help="add the smallest and largest sizes, or with --traces a long trace")
    add("--traces", type=Path, action="append", default=[], metavar="FILE", help="run on a sample of real traces only")
    add("--traces-model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the model that scores --traces")
    add("--sample-tokens", type=int, default=30_000, help="most tokens in a sample, as the authors' method counts")
    add("--seed", type=int, default=0, help="draws some of the sizes, and the sample of --traces")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "compare(peers, tiers): see bench.cases.compare")


def _cases(config: pytest.Config, tiers: dict[str, list[Case]]) -> Iterator[tuple[str, Case]]:
    """(device, case) for the tiers that the options choose."""
    option = config.option
    present = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    if option.traces:
        for case in [*tiers.get("traces", ()), *(tiers.get("long_traces", ()) if option.full else ())]:
            for path in option.traces:
                yield present[-1], Case(*case.targets, once=True, without=case.without, traces=path.stem)
        return
    devices = {"smoke": present} if option.smoke else {"default": ["cpu"], "gpu": ["cuda"]}
    if option.full:
        devices["full"] = present
    for tier, on in devices.items():
        yield from ((device, case) for device in on for case in tiers.get(tier, ()))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    mark = metafunc.definition.get_closest_marker("compare")
    assert mark is not None, "every benchmark needs a compare mark"
    runs = []
    for device, listed in _cases(metafunc.config, mark.kwargs["tiers"]):
        case = listed.drawn(random.Random(f"{metafunc.config.option.seed} {listed}"))
        peers = [peer for peer in mark.kwargs["peers"] if peer.name not in case.without]
        runs += [pytest.param(device, case, peer, peers[0], id=f"{device}-{case}-{peer.name}") for peer in peers]
    metafunc.parametrize(("device", "case", "peer", "baseline"), runs)


def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    for item in [item for item in items if item.get_closest_marker("compare")]:
        params: dict[str, Any] = item.callspec.params
        if not isinstance(params["case"], Case):
            items.remove(item)  # It has no case in the chosen tiers, which is not a skip.
        elif reason := _obstacle(params["peer"], params["device"]) or _obstacle(params["baseline"], params["device"]):
            item.add_marker(pytest.mark.skip(reason))


@functools.cache
def _obstacle(peer: Peer, device: str) -> str | None:
    if (device == "cuda" and not torch.cuda.is_available()) or (device == "cpu" and peer.gpu_only):
        return "needs a GPU"
    try:
        importlib.import_module(peer.needs or "torch")
    except ImportError as error:
        return f"cannot import {error.name or peer.needs}"
    return peer.backend and backends.obstacle(peer.backend, "token_logprobs", device)


@pytest.fixture(scope="session", autouse=True)
def _compiler(request: pytest.FixtureRequest) -> Iterator[None]:
    """Compile anew for every shape, as a peer's user would; in a smoke run, compile nothing."""
    with (
        torch._dynamo.config.patch(recompile_limit=256),
        torch.compiler.set_stance("force_eager" if request.config.option.smoke else "default"),
    ):
        yield


@pytest.fixture
def measure(
    request: pytest.FixtureRequest, benchmark: BenchmarkFixture, device: str, case: Case, peer: Peer, baseline: Peer
) -> Callable[..., None]:
    """`measure(run)` times `run(peer.function)`, whose outputs must match `run(baseline.function)`'s.

    With `times_itself`, `run` is called once, and leaves its seconds in `benchmark.extra_info`.
    """
    key = benchmark.group = f"{request.node.originalname}[{device}-{case}]"
    smoke = request.config.option.smoke

    def measure(
        run: Callable[[Any], Outputs], check: Callable[..., None] = measuring.check, *, times_itself: bool = False
    ) -> None:
        def verify(outputs: Outputs) -> None:
            if key not in _expected:
                _expected.clear()
                _expected[key] = outputs if peer is baseline else run(baseline.function)
            if peer.kind != "limit":
                check(outputs, _expected[key], DTYPES[device])

        def call() -> Outputs:
            with backends.use_backend(peer.backend) if peer.backend else contextlib.nullcontext():
                return run(peer.function)

        once = smoke or times_itself or (case.once if device == "cpu" else peer.slow)
        warm_up = not (smoke or times_itself) and (peer.compiles or device == "cuda")
        result = measuring.measure(benchmark, call, verify, device=device, once=once, warm_up=warm_up)
        # What a benchmark measured itself stands: a subprocess's memory, or one step's time.
        benchmark.extra_info.update(result._asdict() | benchmark.extra_info)

    return measure


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Function) -> Any:
    report = yield
    if report.when == "call" or (report.when == "setup" and not report.passed):
        params: dict[str, Any] = item.callspec.params
        record = {
            "function": item.originalname.removeprefix("test_"),
            "device": params["device"],
            "case": str(params["case"]),
            "targets": [dataclasses.asdict(target) for target in params["case"].targets],
            "peer": params["peer"].name,
            "kind": params["peer"].kind,
        }
        if report.passed:
            record |= item.funcargs["benchmark"].extra_info  # type: ignore[attr-defined]
        else:
            record["missing"] = report.longrepr[2].removeprefix("Skipped: ") if report.skipped else "failed"
        _records.append(record)
    return report


def pytest_benchmark_update_json(config: pytest.Config, output_json: dict[str, Any]) -> None:
    installed = {found.name.replace("_", "-"): found.version for found in importlib.metadata.distributions()}
    output_json["records"] = _records
    output_json["setting"] = {
        "threads": torch.get_num_threads(),
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "versions": {name: installed[name] for name in _PACKAGES if name in installed},
        "seed": config.option.seed,
        "smoke": config.option.smoke,
    }
