"""`opera-kernels score`: check every row, run the job, and sum it up."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from opera_cli.settings import Settings
from opera_cli.spool import spooled
from opera_cli.terminal import UserError, figure, say, tally
from opera_cli.workers import process_count
from opera_cli.writers import check_format, check_output


def score_file(settings: Settings, out: Path | None, *, restart: bool) -> None:
    if out is not None:
        check_format(out)
        check_output(out, settings.file)
    if str(settings.file) == "-" and process_count() > 1:
        raise UserError("several processes cannot share standard input; give them a file")
    with spooled(settings.rows()) as spool:
        # These import torch, which a bad row should not have to wait for.
        from opera_cli.job import Job
        from opera_cli.scorer import Scorer

        job = Job(spool, Scorer(settings, spool), out)
        job.run(restart)
        if job.workers.leads:
            say(f"Scored {spool.rows:,} row(s) in {spool.groups:,} group(s)" + (f" into {out}" if out else ""), "bold")
            _summarise((result for _, result in spool.results()), job.totals)
            job.scorer.warn_if_flat(job.totals["flat groups"], job.totals["ranked groups"])


def _summarise(results: Iterable[dict[str, Any]], totals: Counter[str]) -> None:
    statuses: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    sums: dict[str, float] = defaultdict(float)
    for result in results:
        statuses[result["status"]] += 1
        for name, value in result.items():
            if isinstance(value, int | float):
                sums[name] += value
                counts[name] += 1
    say(f"Statuses: {tally(statuses)}")
    if sums:
        say("Means:    " + ", ".join(f"{name} {figure(total / counts[name])}" for name, total in sums.items()))
    computed, separate = totals["tokens computed"], totals["tokens separate"]
    ratio = f" ({separate / computed:.1f}x)" if computed else ""
    say(f"Tokens:   {computed:,} computed, against {separate:,} in separate passes{ratio}")
