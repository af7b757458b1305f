"""A scoring job: whole groups batch by batch, saved as they finish, then all rows written in input order."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from opera_cli.journal import Journal
from opera_cli.scorer import Scorer
from opera_cli.spool import Batch, Spool
from opera_cli.terminal import UserError, meter, say
from opera_cli.workers import Workers
from opera_cli.writers import write_rows
from opera_kernels import __version__, rewards


class Job:
    """Batches depend on the input alone, so neither an interruption nor the number of processes changes a result."""

    def __init__(self, spool: Spool, scorer: Scorer, out: Path | None) -> None:
        self.spool, self.scorer, self.out = spool, scorer, out
        self.journal = Journal(out, {"input": spool.digest, **scorer.identity(), "version": __version__})
        self.workers = Workers()
        self.totals: Counter[str] = Counter()  # over the batches that this process knows to be saved

    def run(self, restart: bool) -> None:
        self._resume(restart)
        try:
            self._work()
            if self.workers.leads:
                self._finish()
        except KeyboardInterrupt:
            say(f"Interrupted; {self._saved}.")
            raise
        except (UserError, OSError) as error:
            if self.totals["rows"]:
                error.add_note(self._saved)
            raise

    @property
    def _saved(self) -> str:
        return f"{self.totals['rows']:,} of {self.spool.rows:,} rows are saved, and the same command goes on from there"

    def _resume(self, restart: bool) -> None:
        if restart and self.workers.leads:
            self.journal.remove()
        self.workers.meet("loaded")
        self._read_journal()
        self.workers.meet("resumed")
        if self.workers.leads and self.totals["rows"]:
            say(f"Resuming: {self.totals['rows']:,} of {self.spool.rows:,} rows are already scored.")

    def _work(self) -> None:
        """Score this process's share of the batches that have no results yet."""
        spool, workers, earlier = self.spool, self.workers, self.totals["characters"]
        with meter("Scoring", spool.size, start=earlier, shown=workers.leads) as show:

            def advance(characters: int = 0) -> None:
                show(earlier + workers.add("characters", characters))

            for batch in workers.share(spool.batches(self.scorer.batch_size)):
                if not spool.has_result(batch.first):
                    record = self._score(batch, advance)
                    self.journal.save(record)
                    self._keep(record)
            workers.meet("finished", wait=workers.leads, meanwhile=advance)

    def _score(self, batch: Batch, advance: Callable[[int], None]) -> dict[str, Any]:
        rows, shown = self.spool.load(batch), 0

        def show(part: float) -> None:
            nonlocal shown
            step = max(int(part * batch.size) - shown, 0)
            advance(step)
            shown += step

        scores = self.scorer.apply(_score_quietly, rows, show)
        show(1)
        flat = scores.flat_groups()
        return {
            "results": [
                (row.number, self.scorer.reward.record(score)) for row, score in zip(rows, scores, strict=True)
            ],
            "totals": {
                "rows": batch.rows,
                "characters": batch.size,
                "tokens computed": scores.tokens_computed,
                "tokens separate": scores.tokens_separate,
                "ranked groups": len(flat),
                "flat groups": sum(flat),
            },
        }

    def _keep(self, record: dict[str, Any]) -> None:
        first_row, _ = record["results"][0]
        if not self.spool.has_result(first_row):
            self.spool.put_results(record["results"])
            self.totals.update(record["totals"])

    def _read_journal(self) -> None:
        for record in self.journal.read():
            self._keep(record)

    def _finish(self) -> None:
        self._read_journal()
        if missing := self.spool.rows - self.totals["rows"]:
            raise UserError(f"{self.journal.folder} lacks {missing:,} rows; every machine must see this same folder")
        reward = self.scorer.reward
        renamed = _make_room(self.spool.columns, {*reward.record(rewards.Score(None)), *reward.columns})

        def rows() -> Iterator[dict[str, Any]]:
            for data, result in self.spool.results():
                yield {renamed.get(name, name): value for name, value in data.items()} | result

        write_rows(self.out, rows, scratch=self.journal.folder)
        self.journal.remove()
        for name, new_name in renamed.items():
            say(f"The input's column {name!r} is kept as {new_name!r}.")


def _score_quietly(*args: Any, max_tokens: int | None, progress: Any, **options: Any) -> rewards.Scores:
    """`rewards.score` without its warning of a dead reward, which is a matter for the whole job."""
    return rewards.Plan(*args, **options).run(max_tokens, progress)


def _make_room(columns: set[str], results: set[str]) -> dict[str, str]:
    """New names for the input's columns that are named like results."""
    renamed = {}
    for name in sorted(columns & results):
        renamed[name] = name
        while renamed[name] in columns | results:
            renamed[name] = f"input_{renamed[name]}"
    return renamed
