import json
import math
from dataclasses import asdict

import pytest
import transformers

from opera_kernels import rewards
from opera_kernels.ops import diagnostics
from tests.cli.support import ROW, traces, write_jsonl


@pytest.fixture(autouse=True)
def wide_terminal(monkeypatch):
    monkeypatch.setattr("opera_cli.terminal.results.width", 200)


def line_with(text, words):
    [line] = [line for line in text.splitlines() if words in line]
    return line


def test_audit_prints_and_writes_the_librarys_figures(cli, model, tokenizer, tmp_path):
    rows = [row for words in (1, 4, 9) for row in traces(groups=4, size=1, words=words)]
    outcome = cli("audit", write_jsonl(tmp_path / "in.jsonl", rows), "--out", "audit.json", "--max-groups", 3)
    taken = [row for row in rows if row["prompt"] != "Question 3"]
    audit = rewards.audit(model, tokenizer, *([row[name] for row in taken] for name in ROW))
    written = json.loads((tmp_path / "audit.json").read_text())
    assert {name: written[name] for name in asdict(audit)} == asdict(audit)
    assert (written["samples"], written["options"]["tau"]) == (9, 2)
    for probe in audit.probes:
        figures = [f"{probe.reward:.4g}", f"{probe.real_reward:.4g}", f"{probe.wins.share:.0%}"]
        assert line_with(outcome.out, probe.description).split(probe.description)[1].split()[:3] == figures
    assert f"({audit.signs.count} of 18)" in line_with(outcome.out, "Step signs")
    assert line_with(outcome.out, "per prompt").split()[-1] == f"{audit.per_prompt_correlation:.4g}"
    assert float(outcome.out.split("min_gain=")[-1]) == audit.min_gain


def test_audit_of_one_row_shows_what_it_cannot_measure(cli, tmp_path):
    outcome = cli("audit", write_jsonl(tmp_path / "in.jsonl", [ROW]), "--reward", "logprob")
    assert outcome.code == 0 and "No min_gain" in outcome.out
    assert (
        line_with(outcome.out, "pooled").split()[-1] == line_with(outcome.out, "no reward variance").split()[-1] == "-"
    )


def test_info_names_each_backend_and_why(cli):
    outcome = cli("info", model=None)
    lines = [" ".join(line.split()) for line in outcome.out.splitlines()]
    assert outcome.code == 0 and f"transformers {transformers.__version__}," in lines[0]
    for choice in diagnostics.describe():
        assert f"{choice.op} {choice.device} {choice.backend} {choice.reason}" in lines


@pytest.mark.parametrize("error, failure, code", [(1e-7, None, 0), (0.5, None, 1), (math.nan, "[/x] no kernel", 1)])
def test_info_check_fails_when_a_backend_does(cli, monkeypatch, error, failure, code):
    check = diagnostics.Check("token_logprobs", "cpu", "eager", "float32", error, 1e-5, failure)
    monkeypatch.setattr(diagnostics, "check", lambda: [check._replace(error=0.0, failure=None), check])
    outcome = cli("info", "--check", model=None)
    assert (outcome.code, outcome.out.count("FAILED")) == (code, code)
    assert f"{2 - code} of 2 checks passed" in outcome.out and (failure or "") in outcome.out
