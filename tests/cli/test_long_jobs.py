import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
import tracemalloc

import pytest
import torch

from opera_cli.journal import Journal
from opera_cli.rows import read_rows
from opera_cli.scorer import Scorer
from opera_cli.spool import spooled
from opera_kernels import rewards
from tests.cli.support import parse_jsonl, start, traces, write_jsonl
from tests.tiny import tiny_model

ROWS = traces(groups=120, size=3, words=40)  # a dozen batches


def saved_rows(folder):
    """The row numbers in the whole lines of a job's journals."""
    lines = [line for path in folder.glob("*.opera-resume/*.journal") for line in path.read_text().split("\n")[1:-1]]
    return sorted(number for line in lines for number, _ in json.loads(line)["results"])


def wait_for_a_batch(child, folder, before=()):
    while child.is_alive() and len(saved_rows(folder)) <= len(before):
        time.sleep(0.002)


@pytest.fixture(scope="module")
def launch(model_dir, tmp_path_factory):
    """Starts the same job, with its output in the given folder."""
    data = write_jsonl(tmp_path_factory.mktemp("data") / "in.jsonl", ROWS)

    def launch(folder, **options):
        return start(*launch.args, "--out", folder / "out.jsonl", log=folder / "log", **options)

    launch.args = ["score", str(data), "--model", str(model_dir), "--device", "cpu"]
    return launch


@pytest.fixture(scope="module")
def unbroken(launch, tmp_path_factory):
    text = finish(launch, tmp_path_factory.mktemp("unbroken"))
    assert [row["id"] for row in parse_jsonl(text)] == list(range(len(ROWS)))
    return text


def finish(launch, folder):
    child = launch(folder)
    child.join()
    assert child.exitcode == 0, (folder / "log").read_text()
    assert sorted(path.name for path in folder.iterdir()) == ["log", "out.jsonl"]
    return (folder / "out.jsonl").read_text()


def test_kills_at_random_moments_lose_no_finished_group_and_duplicate_no_row(launch, unbroken, tmp_path):
    (tmp_path / "out.jsonl").write_text("old")
    before, chance = [], random.Random(0)
    for attempt in range(6):
        child = launch(tmp_path, die_at_rename=True)
        if attempt % 3 != 1 and len(before) < len(ROWS):
            wait_for_a_batch(child, tmp_path, before)
        time.sleep(chance.uniform(0, 0.06))
        if attempt < 5:  # The last one gets as far as its draft of the output.
            child.kill()
        child.join()
        now = saved_rows(tmp_path)
        assert child.exitcode == -signal.SIGKILL
        assert set(before) <= set(now) and len(set(now)) == len(now)
        assert (tmp_path / "out.jsonl").read_text() == "old"
        before = now
    assert finish(launch, tmp_path) == unbroken
    assert "Resuming: 360 of 360 rows" in (tmp_path / "log").read_text()


def test_ctrl_c(launch, unbroken, tmp_path):
    child = launch(tmp_path)
    wait_for_a_batch(child, tmp_path)
    os.kill(child.pid, signal.SIGINT)
    child.join()
    [line] = (tmp_path / "log").read_text().splitlines()
    assert child.exitcode == 130 and "the same command goes on" in line
    assert finish(launch, tmp_path) == unbroken


def test_a_full_disk_in_the_journal_and_then_in_the_output(launch, unbroken, tmp_path):
    for limit, place in [(15_000, "out.jsonl.opera-resume: "), (100_000, "out.jsonl: ")]:
        child = launch(tmp_path, file_limit=limit)
        child.join()
        line = (tmp_path / "log").read_text().splitlines()[-1]
        assert child.exitcode == 1 and not (tmp_path / "out.jsonl").exists()
        assert f"{place}File too large; {len(saved_rows(tmp_path))} of 360 rows are saved" in line
    assert finish(launch, tmp_path) == unbroken


def test_two_processes_write_the_same_single_file(launch, unbroken, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # With its journals kept, the job shows which process scored what.
    script = tmp_path / "keep.py"
    script.write_text("from opera_cli import journal, main\njournal.Journal.remove = lambda _: None\nmain.main()")
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, *launcher, script, *launch.args, "--out", tmp_path / "out.jsonl"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert (done.returncode, done.stdout, done.stderr.count("Scored 360")) == (0, "", 1), done.stderr
    assert (tmp_path / "out.jsonl").read_text() == unbroken
    assert len(list(tmp_path.glob("*/*.journal"))) == 2
    assert saved_rows(tmp_path) == list(range(1, len(ROWS) + 1))


@pytest.fixture
def interrupted(cli, tmp_path, monkeypatch):
    """Runs a command on in.jsonl until two of its four batches are saved."""
    write_jsonl(tmp_path / "in.jsonl", traces(groups=4, size=2))
    monkeypatch.setattr(Scorer, "batch_size", 1)

    def run(*flags, **options):
        saves = iter([Journal.save] * 2 + [lambda *_: signal.default_int_handler(signal.SIGINT, None)])
        with monkeypatch.context() as patch:
            patch.setattr(Journal, "save", lambda *args: next(saves)(*args))
            assert cli("score", "in.jsonl", *flags, **options).code == 130

    return run


def test_a_job_to_standard_output_goes_on_too(cli, interrupted, monkeypatch):
    interrupted()
    whole = cli("score", "in.jsonl", "--out", "whole.jsonl")
    calls, run = [], rewards.Plan.run
    monkeypatch.setattr(rewards.Plan, "run", lambda *args: calls.append(1) or run(*args))
    resumed = cli("score", "in.jsonl")
    assert (len(calls), resumed.rows) == (2, [row.data for row in read_rows("whole.jsonl")])
    assert resumed.err.splitlines()[-3:] == whole.err.splitlines()[-3:]


def test_results_of_another_job_are_not_mixed_in(cli, interrupted, tmp_path, model_dir):
    folder, out = shutil.copytree(model_dir, tmp_path / "model"), ["--out", "out.jsonl"]
    interrupted(*out, model=folder)
    other = traces(groups=4, size=2)
    other[-1]["completion"] += "!"
    assert "another input;" in cli("score", write_jsonl(tmp_path / "other.jsonl", other), *out).error
    for flag in ("--reward=logprob", "--option=tau=3", "--system-prompt=Hi", '--chat-template-kwargs={"a": 1}'):
        assert "another reward or option;" in cli("score", "in.jsonl", *out, flag).error
    assert "another model or dtype;" in cli("score", "in.jsonl", *out, "--dtype=bfloat16").error
    retrained = tiny_model()
    retrained.model.layers[1].mlp.up_proj.weight.data[3, 5] += 1e-6
    retrained.save_pretrained(folder)
    assert "another model or dtype;" in cli("score", "in.jsonl", *out, model=folder).error
    assert saved_rows(tmp_path) == [1, 2, 5, 6] and not (tmp_path / "out.jsonl").exists()

    restarted = cli("score", "in.jsonl", *out, "--reward=logprob", "--restart")
    assert restarted.code == 0 and "Resuming" not in restarted.err
    assert parse_jsonl((tmp_path / "out.jsonl").read_text()) == cli("score", "in.jsonl", "--reward=logprob").rows


@pytest.fixture
def memory_for(monkeypatch):
    """Makes a forward pass of more than so many tokens run out of memory."""
    embed = torch.nn.Embedding.forward

    def limit(tokens):
        def forward(module, ids):
            if ids.numel() > tokens:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return embed(module, ids)

        monkeypatch.setattr(torch.nn.Embedding, "forward", forward)

    return limit


def test_out_of_memory_halves_the_budget(cli, tmp_path, memory_for):
    data = write_jsonl(tmp_path / "in.jsonl", traces(groups=4, size=3))
    expected = cli("score", data).rows
    memory_for(130)
    outcome = cli("score", data, "--max-tokens", 512)
    assert outcome.rows == [pytest.approx(row, abs=1e-3) for row in expected]
    assert outcome.err.count("Out of memory") == 2 and "--max-tokens 128" in outcome.err
    memory_for(0)
    outcome = cli("score", data)
    assert outcome.code == 1 and "row 1: out of memory even with 64 tokens" in outcome.err


@pytest.mark.parametrize("name", ["in.jsonl", "in.json"])
def test_memory_holds_a_batch_and_not_the_file(tmp_path, name):
    path, rows = tmp_path / name, traces(groups=250, size=4, words=1000)
    path.write_text(json.dumps(rows)) if name == "in.json" else write_jsonl(path, rows)
    tracemalloc.start()
    with spooled(read_rows(path)) as spool:
        sizes = [len(spool.load(batch)) for batch in spool.batches(16_000)]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sizes == [4] * 250
    assert peak < path.stat().st_size / 10
