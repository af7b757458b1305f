"""Reads result files into comparisons: the records of all who ran one case in one run."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

Run = dict[str, Any]
Record = dict[str, Any]


class Comparison:
    def __init__(self, records: Sequence[Record]) -> None:
        first = records[0]
        self.function, self.device, self.case = first["function"], first["device"], first["case"]
        self.targets = first["targets"]
        self.missing = [record for record in records if "missing" in record]
        self.results = {record["peer"]: record for record in records if "missing" not in record}
        self.ours = self.results.get("ours", {})
        self.peers = [record for record in self.results.values() if record["kind"] == "peer"]

    def ratio(self, other: Record) -> float:
        """Above 1 where we are faster."""
        return other["seconds"] / self.ours["seconds"]

    def fastest(self, names: Iterable[str]) -> Record | None:
        ran = [self.results[name] for name in names if name in self.results]
        return min(ran, key=lambda record: record["seconds"], default=None)


def load(paths: Sequence[Path]) -> tuple[list[Run], list[Comparison]]:
    """A later file's case replaces an earlier one's whole, unless it was skipped: no ratio ever mixes two runs."""
    runs = []
    comparisons: dict[tuple[str, ...], Comparison] = {}
    for path in paths:
        try:
            run = json.loads(path.read_bytes())
            records = run["records"]
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"expected {path} to come from `pytest bench/ --benchmark-json`, got {error!r}") from error
        cases = defaultdict(list)
        for record in records:
            cases[record["function"], record["device"], record["case"]].append(record)
        for key, comparison in zip(cases, map(Comparison, cases.values()), strict=True):
            if comparison.results or key not in comparisons:
                comparisons[key] = comparison
        runs.append(run)
    return runs, list(comparisons.values())
