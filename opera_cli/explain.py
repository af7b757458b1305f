"""`opera-kernels explain`: one HTML page with each group's traces in rank order, each plotted step by step."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from opera_cli.page import Group, Trace, render
from opera_cli.settings import Settings
from opera_cli.spool import Batch, Spool, spooled
from opera_cli.terminal import meter, say, tally
from opera_cli.writers import atomic_path, check_output

if TYPE_CHECKING:
    from opera_cli.scorer import Scorer


def explain_file(settings: Settings, out: Path, max_groups: int | None) -> None:
    check_output(out, settings.file)
    with spooled(settings.rows()) as spool:
        # These import torch, which a bad row should not have to wait for.
        from opera_cli.scorer import Scorer
        from opera_kernels import rewards

        scorer = Scorer(settings, spool, needs_model=True)
        [everything] = spool.batches(math.inf, max_groups)
        statuses: Counter[str] = Counter()
        with meter("Explaining", everything.size) as show, atomic_path(out) as draft:
            page = render(
                _groups(spool, scorer, spool.batches(scorer.batch_size, max_groups), statuses, show),
                leaders=spool.leaders(max_groups),
                keywords=rewards.keywords_of(scorer.reward),
                source="standard input" if str(settings.file) == "-" else settings.file.name,
                model=settings.model,
                reward=scorer.reward.name,
                options=asdict(scorer.reward),
                shown_groups=min(max_groups or spool.groups, spool.groups),
                all_groups=spool.groups,
            )
            with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(page)
    say(f"Wrote {out}: {everything.rows:,} trace(s); {tally(statuses)}")


def _groups(
    spool: Spool, scorer: "Scorer", batches: Iterator[Batch], statuses: Counter[str], show: Callable[[float], None]
) -> Iterator[Group]:
    """Scored as the page asks for them, so that memory holds one batch."""
    from opera_kernels import rewards

    def show_part(part: float) -> None:
        show(done + part * batch.size)

    done = 0
    for batch in batches:
        rows = spool.load(batch)
        scores, profiles = scorer.apply(rewards.profile, rows, show_part)
        done += batch.size
        statuses.update(scores.statuses)
        for members in scores.groups:
            yield Group([Trace(rows[index], scores[index], profiles[index]) for index in members])
