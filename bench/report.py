"""`python -m bench.report RESULTS.json...` rewrites the measured part of docs/performance.md, and its chart."""

import argparse
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from bench import chart
from bench.results import Comparison, Record, Run, load
from opera_cli.writers import atomic_path

START, END = "<!-- results:start -->", "<!-- results:end -->"
CHART = "images/performance.png"
_DEVICES = {"cpu": "CPU", "cuda": "GPU"}


def render(runs: Sequence[Run], comparisons: Sequence[Comparison]) -> str:
    measured = [comparison for comparison in comparisons if comparison.ours]
    sections = {
        "Runs": _table(["Date", "Hardware", "Versions", "Seed"], map(_run, runs)),
        "Targets": _table(["Benchmark", "Case", "Against", "Ratio", "Must", "Goal", "Verdict"], _targets(comparisons)),
        "Where we lose": _table(["Benchmark", "Case", "Faster peers", "Ratio to the fastest"], _losses(measured)),
        "Where the OPERA reward's speed comes from": _table(
            ["Case", "Token ratio", "Sharing", "Skipped cuts", "Kernels and packing", "Together"], _ablation(measured)
        ),
        "At ten times the size": _table(["Case", "Work (FLOPs)", "Time", "Peak memory"], _scaling(measured)),
        "Memory of `linear_logprobs`": _table(["Case", "Share of float32 logits", "Under a tenth"], _memory(measured)),
        "Every result": "\n\n".join(_everything(measured)),
        "Not measured": _table(["Why", "Benchmarks", "Peers"], _missing(comparisons)),
    }
    picture = f"![Each benchmark's speed over its fastest peer's]({CHART})"
    return "\n\n".join([picture, *(f"### {title}\n\n{body}" for title, body in sections.items())])


def _run(run: Run) -> list[str]:
    setting = run["setting"]
    hardware = f"{run['machine_info']['cpu']['brand_raw']}, {setting['threads']} threads, {setting['vectors']}"
    versions = ", ".join(f"{name} {version}" for name, version in setting["versions"].items())
    date = run["datetime"][:10] + (" (a smoke run: its times mean nothing)" if setting["smoke"] else "")
    return [date, f"{hardware}; {setting['gpu'] or 'no GPU'}", versions, str(setting["seed"])]


def _targets(comparisons: Iterable[Comparison]) -> Iterator[list[str]]:
    for comparison in sorted(comparisons, key=lambda comparison: comparison.device):
        for target in comparison.targets:
            against, must, goal = target["against"], target["must"], target["goal"]
            peer = comparison.fastest(against)
            ratio = comparison.ratio(peer) if peer and comparison.ours else None
            absent = [name for name in against if name not in comparison.results]
            names = ", ".join(against) if ratio is None or peer is None else peer["peer"]
            names += f" (not run: {', '.join(absent)})" if absent and ratio is not None else ""
            row = [f"`{comparison.function}`", _case(comparison), names, _times(ratio), _times(must), _times(goal)]
            yield [*row, verdict(ratio, must, goal)]


def verdict(ratio: float | None, must: float | None, goal: float | None) -> str:
    if ratio is None:
        return "unmeasured"
    if must is not None and ratio < must:
        return "**must missed**"
    if goal is None:
        return "must met"
    return "goal met" if ratio >= goal else "goal missed" if must is None else "must met, goal missed"


def _losses(comparisons: Iterable[Comparison]) -> Iterator[list[str]]:
    for comparison in comparisons:
        if faster := [peer for peer in comparison.peers if comparison.ratio(peer) < 1]:
            names, worst = ", ".join(peer["peer"] for peer in faster), min(map(comparison.ratio, faster))
            yield [f"`{comparison.function}`", _case(comparison), names, f"**{_times(worst)}**"]


def _ablation(comparisons: Iterable[Comparison]) -> Iterator[list[str]]:
    stages = ("authors", "kv_loop", "kv_loop_needed", "ours")
    for comparison in comparisons:
        if set(stages) <= comparison.results.keys():
            authors, shared, skipped, ours = (comparison.results[stage]["seconds"] for stage in stages)
            tokens = _times(comparison.ours["token_ratio"])
            if "file_token_ratio" in comparison.ours:
                tokens += f" (whole file: {_times(comparison.ours['file_token_ratio'])})"
            gains = (authors / shared, shared / skipped, skipped / ours, authors / ours)
            yield [_case(comparison), tokens, *map(_times, gains)]


def _scaling(comparisons: Iterable[Comparison]) -> Iterator[list[str]]:
    bases: dict[str, Record] = {}
    for comparison in comparisons:
        if comparison.function == "opera_scaling":
            base = bases.setdefault(comparison.device, comparison.ours)
            growth = (comparison.ours[name] / (base[name] or 1) for name in ("flops", "seconds", "peak_bytes"))
            yield [_case(comparison), *map(_times, growth)]


def _memory(comparisons: Iterable[Comparison]) -> Iterator[list[str]]:
    for comparison in comparisons:
        if comparison.targets and "logits_bytes" in comparison.ours:
            share = comparison.ours["peak_bytes"] / comparison.ours["logits_bytes"]
            yield [_case(comparison), f"{share:.1%}", "yes" if share < 0.1 else "**no**"]


def _everything(comparisons: Iterable[Comparison]) -> Iterator[str]:
    """A table for each benchmark: our time, and each other's as a multiple of it, with peak memory."""
    by_function = defaultdict(list)
    for comparison in comparisons:
        by_function[comparison.function].append(comparison)
    for function, cases in by_function.items():
        names = list(dict.fromkeys(name for case in cases for name in ("ours", *case.results)))
        rows = ([_case(case), *(_cell(case, name) for name in names)] for case in cases)
        yield f"#### `{function}`\n\n{_table(['Case', *names], rows)}"


def _cell(comparison: Comparison, name: str) -> str:
    if not (record := comparison.results.get(name)):
        return "–"
    seconds, ratio = record["seconds"], comparison.ratio(record)
    if name == "ours":
        speed = f"{seconds:,.2f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"
    else:
        speed = f"**{_times(ratio)}**" if ratio < 1 and record["kind"] == "peer" else _times(ratio)
    return speed if record["kind"] == "limit" else f"{speed}, {record['peak_bytes'] / 1e6:,.0f} MB"


def _missing(comparisons: Iterable[Comparison]) -> Iterator[list[str]]:
    by_reason = defaultdict(list)
    for comparison in comparisons:
        for record in comparison.missing:
            by_reason[f"{_DEVICES[comparison.device]} cases: {record['missing']}"].append(record)
    for reason, records in by_reason.items():
        functions, peers = (dict.fromkeys(record[key] for record in records) for key in ("function", "peer"))
        yield [reason, ", ".join(f"`{function}`" for function in functions), ", ".join(peers)]


def _case(comparison: Comparison) -> str:
    sizes = comparison.case.replace("=", " ").split(",")
    model = [f"model {comparison.ours['model']}"] if "model" in comparison.ours else []
    return ", ".join([_DEVICES[comparison.device], *model, *sizes])


def _times(ratio: float | None) -> str:
    return "–" if ratio is None else f"{ratio:.2f}×" if ratio < 10 else f"{ratio:.1f}×"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    body = [[cell.replace("|", r"\|").replace("<", "&lt;") for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body)) if body else "None."


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="files from pytest's --benchmark-json")
    parser.add_argument("--page", type=Path, default=Path(__file__).parents[1] / "docs/performance.md")
    options = parser.parse_args(arguments)
    try:
        runs, comparisons = load(options.results)
        before, _, rest = options.page.read_text(encoding="utf-8").partition(START)
        if END not in rest:
            raise ValueError(f"expected {options.page} to hold {START} and then {END}")
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    text = f"{before}{START}\n\n{render(runs, comparisons)}\n\n{rest[rest.index(END) :]}"
    chart.draw(comparisons, options.page.parent / CHART)
    with atomic_path(options.page) as draft:
        draft.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
