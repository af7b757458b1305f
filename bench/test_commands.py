"""The commands as a user runs them: a new process each time, imports and loading included."""

import contextlib
import json
import os
import runpy
import shlex
import subprocess
import sys
import time
from pathlib import Path
from tempfile import mkdtemp

import pytest
import torch

from bench.cases import Case, Peer, compare, ours
from bench.measure import peak_resident_bytes
from bench.models import saved, small_tokenizer
from bench.traces import SIZES, synthetic, write
from opera_cli.writers import write_rows

TRAIN = "--model {model} --data {rows} --out {out}/run --max-new-tokens 24 --prefill --reasoning-budget 8"
# The arguments of `python -m`, a file that the command must write, and something that this file must hold.
COMMANDS = {
    "help": ("opera_cli --help", "stdout", b"explain"),
    "info": ("opera_cli info", "stdout", b"linear_logprobs"),
    "info_check": ("opera_cli info --check", "stdout", b"linear_logprobs"),
    "explain": ("opera_cli explain {rows} --model {model} --out {out}/page.html", "page.html", b"<svg"),
    "audit": ("opera_cli audit {rows} --model {model} --out {out}/audit.json", "audit.json", b"min_gain"),
    "train_help": ("opera_trainer --help", "stdout", b"synth"),
    "train_rl": (f"opera_trainer rl {TRAIN} --steps 1 --prompts-per-step 1", "run/metrics.jsonl", b"reward_std"),
    "train_sft": (f"opera_trainer sft {TRAIN} --steps 1 --prompts-per-step 1", "run/metrics.jsonl", b"loss"),
    "train_synth": (f"opera_trainer synth {TRAIN}", "run/traces.jsonl", b"</think>"),
    "train_eval": (f"opera_trainer eval {TRAIN} --eval-samples 2", "run/eval.jsonl", b"perplexity"),
    "train_plot": ("opera_trainer plot {out}/old --out {out}/plot.png", "plot.png", b"PNG"),
}
OLD_RUN = [{"step": step, "loss": 1 / step, "reward": step, "reasoning_tokens": 200 - step} for step in range(1, 101)]


@pytest.fixture
def launch(case, device, benchmark, pytestconfig, monkeypatch, tmp_path, tmp_path_factory):
    """`launch(arguments)` runs `python -m` with the case's model and rows, and returns the folder of its outputs."""
    paths = {}
    if "model" in case.sizes:
        rows = synthetic(small_tokenizer(), SIZES[case.trace], groups=case.groups, members=2)
        paths["model"] = saved(case.model, device, tmp_path_factory.getbasetemp())
        paths["rows"] = write(rows, tmp_path / "rows.jsonl")

    def launch(arguments):
        out = Path(mkdtemp(dir=tmp_path))
        (out / "old").mkdir()
        write_rows(out / "old/metrics.jsonl", lambda: OLD_RUN)
        words = [word.format(out=out, **paths) for word in shlex.split(arguments)]
        with (out / "stdout").open("w") as stdout:
            if pytestconfig.option.smoke and "--help" not in words:
                run_here(words, stdout, monkeypatch)
            else:
                benchmark.extra_info["peak_bytes"] = run_apart(words, stdout, device)
        return out

    return launch


def run_here(words, stdout, monkeypatch):
    """A smoke run has no time for each process's imports."""
    monkeypatch.setattr(sys, "argv", words)
    try:
        with contextlib.redirect_stdout(stdout):
            runpy.run_module(words[0], run_name="__main__")
    except SystemExit as stopped:
        assert not stopped.code


def run_apart(words, stdout, device):
    """Returns the peak resident memory. It is polled, since a child's `ru_maxrss` starts at its parent's."""
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    process, peak = subprocess.Popen([sys.executable, "-m", *words], stdout=stdout, env=os.environ | hidden), 0
    while process.poll() is None:
        peak = max(peak, peak_resident_bytes(process.pid))
        time.sleep(0.005)
    assert process.returncode == 0
    return peak


def cases(model, trace):
    return [
        Case(
            command=name, once=True, **({"model": model, "trace": trace, "groups": 2} if "{model}" in arguments else {})
        )
        for name, (arguments, *_) in COMMANDS.items()
    ]


@compare([ours(lambda launch, arguments: launch(arguments))], smoke=cases("toy", "toy"), default=cases("toy", "toy"))
def test_command(measure, case, launch):
    """On a toy model, so that this is what a command costs before any real work."""
    arguments, name, evidence = COMMANDS[case.command]

    def run(command):
        assert evidence in (command(launch, arguments) / name).read_bytes()
        return {}

    measure(run)


@compare(
    [
        Peer("authors", lambda launch: launch("bench.peers.script {rows} {model}")),
        ours(lambda launch: launch("opera_cli score {rows} --model {model}")),
    ],
    smoke=[Case(model="toy", trace="toy", groups=2)],
    default=[Case(model="smol_sixth", trace="short", groups=2, once=True)],
    full=[Case(model="toy", trace="toy", groups=groups, once=True) for groups in (50, 500)],
)
def test_score_command(measure, case, launch):
    def run(command):
        rows = [json.loads(line) for line in (command(launch) / "stdout").read_text().splitlines()]
        return {"logprobs": torch.tensor([row["hybrid_logprob"] for row in rows]) / SIZES[case.trace].reference}

    measure(run)
