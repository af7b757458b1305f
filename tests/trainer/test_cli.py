import json
import subprocess
import sys
import warnings
from dataclasses import asdict

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from opera_cli.rows import read_rows as read_checked
from opera_kernels import rewards
from tests.trainer.support import ROWS, read_rows, write_rows
from trainer import cli, policy, settings
from trainer.config import COMMANDS, EvalConfig, RlConfig
from trainer.monitor import troubles


@pytest.fixture
def train(monkeypatch, capsys):
    """Runs `opera-train` in this process, and returns its exit code, standard output and standard error."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["opera-train", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop, warnings.catch_warnings():
            warnings.simplefilter("always", UserWarning)
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return call


@pytest.fixture
def common(model_dir, tmp_path):
    data = write_rows(tmp_path / "data.jsonl", ROWS)
    return "--model", model_dir, "--data", data, "--out", tmp_path / "run", "--max-new-tokens", 20


def test_help_loads_neither_torch_nor_the_extra():
    command = [sys.executable, "-X", "importtime", "-m", "trainer", "rl", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--prompts-per-step" in result.stdout and "typer" in loaded
    assert loaded & {"torch", *cli.EXTRA} <= {"pydantic"}  # typer takes pydantic if it is there.


def test_a_missing_extra_names_the_command_that_installs_it(train, common, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    code, _, error = train("rl", *common)
    assert code == 1 and "needs peft" in error and "pip install '.[train]'" in error


def test_an_opera_run_on_mixed_rows_writes_its_logs_and_can_be_plotted(train, common, model, tokenizer, tmp_path):
    flags = "--steps", 2, "--prompts-per-step", 5, "--group-size", 3, "--prefill", "--reasoning-budget", 8
    assert train("rl", *common, *flags, "--eval-data", common[3], "--eval-samples", 2)[0] == 0
    run = tmp_path / "run"
    first, second = read_rows(run / "metrics.jsonl")
    assert {"loss", "reward/reflection", "entropy", "flat_groups", "time/sample", "time/update"} < second.keys()
    assert first["kl"] == pytest.approx(0, abs=1e-6)
    samples = read_rows(run / "samples.jsonl")
    assert len(list(read_checked(run / "samples.jsonl"))) == len(samples) == first["status/ok"] == 15
    assert first["reward"] == pytest.approx(sum(row["reward"] for row in samples) / 15)
    assert sum(row["igrp"] is None for row in samples) == 3  # The maths row goes to the verifier.
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("train/reward")] == pytest.approx(
        [first["reward"], second["reward"]]
    )
    assert [event.step for event in board.Scalars("eval/perplexity")] == [0, 2]
    assert settings.resolve(RlConfig, str(run / "config.yaml"), {}).objective == "grpo"
    assert settings.resolve(RlConfig, str(run / "config.yaml"), {"reward": "logprob"}).objective == "rloo"
    assert train("rl", "--out", run, "--resume", "--steps", 3)[0] == 0
    assert [line["step"] for line in read_rows(run / "metrics.jsonl")] == [1, 2, 3]
    assert train("plot", run)[0] == 0 and (run / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "flags, text, message",
    [
        (["--group-size", 0], None, "group_size: should be greater than or equal to 1, got 0"),
        (["--learning-rate", "nan"], None, "learning_rate: should be a finite number"),
        (["--algorithm", "ppo"], None, "algorithm: should be 'grpo' or 'rloo', got 'ppo'"),
        (["--reward", "luck"], None, "unknown reward 'luck': choose from opera, logprob"),
        (["--reward-options", '{"tau": -1}'], None, "tau"),
        (["--reward-options", "[1]"], None, "reward_options: should be a valid dictionary"),
        (["--reward", "logprob", "--reward-options", '{"min_length": 100}'], None, "length_penalty"),
        (["--reward", "jepo", "--group-size", 1], None, "group_size of at least 2"),
        (["--group-size", 1], None, "grpo with opera learns by comparing"),
        (["--reward", "verifier", "--group-size", 1], None, "rloo with verifier learns by comparing"),
        (["--temperature", 1e-40], None, "temperature: should be greater than or equal to 0.001"),
        (["--reward", "jepo", "--algorithm", "grpo"], None, "expects the rloo algorithm"),
        (["--chat-template-kwargs", '{"tokenize": true}'], None, "'tokenize'"),
        (["--reasoning-budget", 20], None, "reasoning_budget below max_new_tokens"),
        (["--map", "reference=answer"], None, "data.jsonl, row 1: missing field 'answer'"),
        (["--eval-data", "absent.jsonl"], None, "absent.jsonl"),
        (["--config", "absent"], None, "a file or a recipe among demo, "),
        ([], "group_sise: 4", "no setting 'group_sise' (did you mean 'group_size'?)"),
        ([], "steps: true", "steps: expected a number or text, got True"),
        ([], "rl: {steps: [1}", "config.yaml: while parsing"),
        ([], "- steps", "expected `name: value` lines"),
    ],
)
def test_bad_settings_are_refused_by_name_before_the_model_loads(
    train, common, tmp_path, monkeypatch, flags, text, message
):
    monkeypatch.setattr(policy, "load_model", None)
    if text:
        (tmp_path / "config.yaml").write_text(text)
        flags = ["--config", tmp_path / "config.yaml"]
    code, _, error = train("rl", *common, *flags)
    assert code == 1 and message in error and error.count("\n") == 1
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("command", ["rl", "sft", "eval"])
def test_a_bad_row_is_refused_before_the_model_loads(train, common, tmp_path, monkeypatch, command):
    monkeypatch.setattr(policy, "load_model", None)
    write_rows(tmp_path / "data.jsonl", [*ROWS, {"prompt": "Hi", "reference": ""}])
    code, _, error = train(command, *common)
    assert code == 1 and "data.jsonl, row 6" in error and "reference" in error


@pytest.mark.parametrize("command, log", [("rl", "metrics"), ("sft", "metrics"), ("eval", "eval")])
def test_a_prompt_too_long_for_the_model_is_skipped_and_counted(train, common, tmp_path, command, log):
    write_rows(tmp_path / "data.jsonl", [{"prompt": "? " * 1024, "reference": "no"}, ROWS[0]])
    code, _, error = train(command, *common, *(["--steps", 1] if command != "eval" else []))
    assert code == 0 and "skipping 1 of 2 rows as too long" in error
    assert read_rows(tmp_path / "run" / f"{log}.jsonl")[0]["skipped_prompts"] == 1


def test_a_dead_reward_draws_one_warning(train, common, tmp_path):
    write_rows(tmp_path / "data.jsonl", [{"prompt": "Write.", "reference": "A long story. " * 9}])
    code, _, error = train(
        "rl", *common, "--reward", "probability", "--steps", 7, "--prompts-per-step", 1, "--group-size", 2
    )
    assert code == 0 and error.count("gives no advantage in nearly every group") == 1


@pytest.mark.parametrize("kind", ["reasoning", "answer"])
def test_collapse_is_noticed(kind):
    healthy = {"groups": 8, "flat_groups": 0.0, "reasoning_tokens": 200, "answer_tokens": 80}
    assert not list(troubles([healthy] * 10, "opera"))
    history = [healthy] * 5 + [healthy | {f"{kind}_tokens": 5}] * 5
    assert [found for found, _ in troubles(history, "opera")] == [kind]


def test_plot_prints_the_reward_gained_per_token_lost_over_forty_steps(train, tmp_path):
    for name in ("a $\\bad$", "b"):
        (tmp_path / name).mkdir()
        lines = [{"step": s, "reward": -90 + 0.5 * min(s, 40), "reasoning_tokens": 300 - 4 * s} for s in range(1, 61)]
        write_rows(tmp_path / name / "metrics.jsonl", lines)
    code, output, _ = train("plot", tmp_path / "a $\\bad$", tmp_path / "b", "--out", tmp_path / "both.svg")
    assert code == 0 and output.count("r = 0.125 ") == 2 and (tmp_path / "both.svg").exists()
    assert "expected a run" in train("plot", tmp_path)[2]


@pytest.mark.parametrize("recipe", sorted(settings.RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_recipe_is_valid_and_survives_being_saved(recipe, tmp_path):
    commands = [command for command in COMMANDS if f"\n{command}:" in recipe.read_text()]
    assert "rl" in commands
    for command in commands:
        config = settings.resolve(COMMANDS[command], recipe.stem, {"data": "rows.jsonl", "out": "run"})
        rewards.get(config.reward, **config.reward_options)
        (tmp_path / "saved.yaml").write_text(settings.dump(config))
        assert settings.resolve(COMMANDS[command], str(tmp_path / "saved.yaml"), {}) == config


def test_flags_override_a_section_which_overrides_the_top(train, tmp_path, monkeypatch):
    text = "model: m\ndata: d\nout: o\nseed: 1\nsteps: 1\nreward_options: {tau: 3}\n"
    text += "rl: {steps: 2, kl: 1e-2, prefill: true}"
    (tmp_path / "config.yaml").write_text(text)
    monkeypatch.setattr(cli, "execute", lambda config, resume: print(json.dumps(asdict(config))))
    flags = "--seed", 0, "--no-prefill", "--reward-options", '{"min_gain": 0.5}'
    found = json.loads(train("rl", "--config", tmp_path / "config.yaml", *flags)[1])
    expected = {"seed": 0, "steps": 2, "kl": 0.01, "prefill": False, "reward_options": {"tau": 3, "min_gain": 0.5}}
    assert expected.items() <= found.items()


def test_a_file_serves_each_command_and_reads_exponents_as_numbers(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("model: m\ndata: d\nsteps: 3\nreward_options: {min_length: 9, length_penalty: 3e-05}")
    config = settings.resolve(EvalConfig, str(path), {"out": "1e-5"})
    assert config.reward_options["length_penalty"] == 0.00003
    path.write_text(settings.dump(config))
    assert settings.resolve(EvalConfig, str(path), {}) == config


@pytest.mark.parametrize("recipe, options", [("opera-qwen3-8b", {}), ("likelihood-math", {"format": "answer"})])
def test_another_reward_keeps_only_the_options_that_it_has(recipe, options):
    config = settings.resolve(RlConfig, recipe, {"data": "rows.jsonl", "out": "run", "reward": "jepo"})
    assert (config.reward_options, config.objective) == (options, "rloo")


def test_rl_skips_a_reference_that_cannot_fit_and_samples_up_to_the_last_position(train, model_dir, tmp_path):
    rows = [{"prompt": "Why?", "reference": "? " * 1024}, {"prompt": "? " * 480, "reference": "no"}]
    data, run = write_rows(tmp_path / "data.jsonl", rows), tmp_path / "run"
    flags = "--steps", 1, "--prompts-per-step", 1, "--group-size", 4, "--reward", "jepo"
    code, _, error = train("rl", "--model", model_dir, "--data", data, "--out", run, *flags)
    assert code == 0 and "skipping 1 of 2 rows" in error and "most samples and their references are too long" in error
    assert 32 < read_rows(run / "metrics.jsonl")[0]["completion_tokens"] < 64
    assert "advantage" in read_rows(run / "samples.jsonl")[0]


def test_a_flag_that_replaces_the_default_reward_keeps_the_options_that_both_have(tmp_path):
    (tmp_path / "config.yaml").write_text("model: m\ndata: d\nout: o\nreward_options: {tau: 3, exact: true}")
    config = settings.resolve(RlConfig, str(tmp_path / "config.yaml"), {"reward": "verifier"})
    assert config.reward_options == {"exact": True}
