"""`opera-kernels audit`: the figures of `rewards.audit`, as tables and as JSON."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from opera_cli.settings import Settings
from opera_cli.spool import spooled
from opera_cli.terminal import figure, meter, print_table, results, tally
from opera_cli.writers import atomic_path, check_output

if TYPE_CHECKING:
    from opera_kernels.rewards import Audit, Share


def audit_file(settings: Settings, out: Path | None, max_groups: int | None) -> None:
    if out is not None:
        check_output(out, settings.file)
    with spooled(settings.rows()) as spool:
        # These import torch, which a bad row should not have to wait for.
        from opera_cli.scorer import Scorer
        from opera_kernels import rewards

        scorer = Scorer(settings, spool)
        [everything] = spool.batches(math.inf, max_groups)  # The audit moves reasoning from one group to another.
        with meter("Auditing", 1) as show:
            audit = scorer.apply(rewards.audit, spool.load(everything), show)
    _print(audit, "advantage" if scorer.reward.has_advantage else "reward")
    if out is not None:
        report = {"model": settings.model, "options": asdict(scorer.reward), **asdict(audit)}
        standard = json.loads(json.dumps(report), parse_constant=lambda _: None)  # JSON has no NaN or infinity.
        with atomic_path(out) as draft:
            draft.write_text(json.dumps(standard, indent=2) + "\n", encoding="ascii")


def _print(audit: "Audit", signal: str) -> None:
    results.print(f"The {audit.reward} reward on {audit.samples:,} row(s): {tally(audit.statuses)}\n")
    print_table(
        "What a trace earns with a part replaced",
        ("Replacement", f"Its {signal}", "Real trace", "Beats the real trace"),
        [(probe.description, probe.reward, probe.real_reward, _share(probe.wins)) for probe in audit.probes],
    )
    print_table(
        "The parts of the reward that change",
        ("Replacement", "Part", "Its value", "Real trace"),
        [
            (probe.name, part, value, real)
            for probe in audit.probes
            for part, value in probe.parts.items()
            if value != (real := probe.real_parts.get(part))
        ],
    )
    print_table(
        "Noise and bias",
        ("Measure", "Result"),
        [
            ("Step signs that flip between bf16 and float32", _share(audit.signs)),
            ("Ranks that flip between bf16 and float32", _share(audit.ranks)),
            ("Groups with no reward variance", _share(audit.flat_groups)),
            ("Correlation of reward with length, pooled", audit.pooled_correlation),
            ("Correlation of reward with length, per prompt", audit.per_prompt_correlation),
        ],
    )
    if audit.min_gain is None:
        results.print("No min_gain to suggest: it applies to OPERA's keyword steps, and none was scored.")
    else:
        results.print(f"To clear the measured noise: --option min_gain={figure(audit.min_gain)}")


def _share(share: "Share") -> str | None:
    return f"{share.share:.0%} ({share.count:,} of {share.total:,})" if share.total else None
