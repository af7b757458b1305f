import io
import json
import math
import re
import shutil
import subprocess
import sys
from dataclasses import fields

import pytest
import torch
from safetensors.torch import load_file, save_file

from opera_cli import spool, terminal
from opera_cli.rows import read_rows
from opera_cli.scorer import Scorer, parse_reward
from opera_cli.settings import OPTION_HELP, REWARD_HELP
from opera_kernels import rewards
from tests.cli.support import EXAMPLES, ROW, parse_jsonl, traces, write_jsonl
from tests.tiny import plain_logprobs


def from_python(model, tokenizer, rows, **options):
    columns = [[row.get(name) for row in rows] for name in ("prompt", "completion", "reference", "group", "task_type")]
    return rewards.score(model, tokenizer, *columns[:3], groups=columns[3], task_types=columns[4], **options)


def assert_results(written, rows, scores):
    assert [{name: out[name] for name in row} for out, row in zip(written, rows, strict=True)] == rows
    for out, row, score in zip(written, rows, scores, strict=True):
        expected = {"reward": score.reward, "status": score.status, **score.parts}
        expected |= {} if score.advantage is None else {"advantage": score.advantage}
        assert {name: out[name] for name in out.keys() - row.keys()} == pytest.approx(expected, abs=1e-3)


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "in.jsonl", [ROW])


def test_the_examples_from_end_to_end(cli, model, tokenizer, tmp_path):
    rows, outcome = parse_jsonl(EXAMPLES.read_text(encoding="utf-8")), cli("score", EXAMPLES)
    scores = from_python(model, tokenizer, rows)
    assert_results(outcome.rows, rows, scores)
    assert [row["reward"] for row in outcome.rows if row["group"] == "pencils"] == [1, 0, 1]
    assert "ok 10, unclosed 1" in outcome.err
    assert f"reward {sum(score.reward for score in scores) / 11:.4g}, reflection" in outcome.err
    assert f"{scores.tokens_computed:,} computed, against {scores.tokens_separate:,}" in outcome.err
    assert not list((tmp_path / "cache" / "opera-kernels").iterdir())


def test_a_result_equals_a_plain_forward_pass(cli, model, tokenizer, data):
    prompt = f"<s><|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n{ROW['prompt']}<|im_end|>\n"
    texts = prompt + "<|im_start|>assistant\n", ROW["completion"], ROW["reference"]
    prompt_ids, completion_ids, reference_ids = (tokenizer.encode(text, add_special_tokens=False) for text in texts)
    expected = plain_logprobs(model, prompt_ids + completion_ids, reference_ids).sum().item()
    [row] = cli("score", data, "--system-prompt", "Be brief.").rows
    assert row["hybrid_logprob"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.filterwarnings("ignore:.*no advantage")
@pytest.mark.parametrize("reward", rewards.REWARDS)
def test_every_reward_on_scattered_groups_in_several_batches(cli, model, tokenizer, data, monkeypatch, reward):
    rows = traces(groups=5, size=3)
    monkeypatch.setattr(Scorer, "batch_size", 700)
    written = cli("score", write_jsonl(data, rows), "--reward", reward).rows
    assert_results(written, rows, from_python(model, tokenizer, rows, reward=reward))


def test_small_groups_share_a_call(cli, data, monkeypatch):
    calls, run = [], rewards.Plan.run
    monkeypatch.setattr(rewards.Plan, "run", lambda plan, *args: calls.append(len(plan.groups)) or run(plan, *args))
    assert len(cli("score", write_jsonl(data, traces(groups=20, size=2))).rows) == 40
    assert calls == [20]


def test_options_reach_the_reward(cli, data):
    options = ["tau=3", "min-gain=-1e9", "keywords=add, wait", "reflection_weight=.5", "igrp_weight=0"]
    [row] = cli("score", data, *(f"--option={option}" for option in options)).rows
    assert row["reward"] == pytest.approx(0.5 * math.tanh(2 / 3))


def test_option_values_need_no_quoting():
    options = ["bridge=12", 'open_tag="\\u00ab"', "close_tag=[/THINK]", 'keywords=["a, b"]', "exact=True"]
    expected = rewards.Opera(bridge="12", open_tag="«", close_tag="[/THINK]", keywords=("a, b",), exact=True)
    assert parse_reward("opera", options) == expected


def test_help_names_every_reward_and_option():
    assert set(rewards.REWARDS) <= set(re.findall(r"\w+", REWARD_HELP))
    assert {field.name for kind in rewards.REWARDS.values() for field in fields(kind)} <= set(
        re.findall(r"\w+", OPTION_HELP)
    )


def test_trl_rows_and_reasoning_content_equal_plain_rows(cli, data):
    prompt = [{"role": "user", "content": ROW["prompt"]}]
    whole = [{"role": "assistant", "content": ROW["completion"]}]
    apart = [{"role": "assistant", "reasoning_content": "Add.\n\nWait, but.", "content": "12"}]
    rows = [ROW, ROW | {"prompt": prompt, "completion": whole}, ROW | {"completion": apart}]
    results = {(row["hybrid_logprob"], row["steps"], row["igrp"]) for row in cli("score", write_jsonl(data, rows)).rows}
    assert [result[1:] for result in results] == [(2, 0)]


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "new/out.parquet"])
def test_results_can_be_scored_again_without_losing_a_column(cli, data, tmp_path, name):
    write_jsonl(data, [ROW | {"reference": "-x", "reward": "mine", "input_reward": "also mine"}])
    assert cli("score", data, "--out", name)[:2] == (0, "")
    [first], [again] = read_rows(tmp_path / name), cli("score", name).rows
    assert (first.data["input_input_reward"], first.data["input_reward"]) == ("mine", "also mine")
    assert again["hybrid_logprob"] == float(again["input_hybrid_logprob"]) == float(first.data["hybrid_logprob"])
    assert not list(tmp_path.rglob("*.opera-resume"))


def test_a_number_is_scored_and_written_as_it_was_typed(cli, data):
    data.write_text(json.dumps(ROW | {"reference": "1.50"}) + json.dumps(ROW).replace('"12"', "1.50"))
    outcome = cli("score", data)
    as_text, as_number = outcome.rows
    assert as_text["hybrid_logprob"] == as_number["hybrid_logprob"] and '"reference": 1.50,' in outcome.out


def test_a_row_that_is_too_long_has_no_reward(cli, data):
    rows = cli("score", write_jsonl(data, [ROW, ROW | {"completion": "x y " * 1000}])).rows
    assert [(row["status"], row["reward"] is None) for row in rows] == [("ok", False), ("too_long", True)]


def test_a_dead_reward_draws_one_warning_for_the_job(cli, data, monkeypatch):
    monkeypatch.setattr(Scorer, "batch_size", 700)
    outcome = cli("score", write_jsonl(data, traces(groups=8, size=3)), "--reward", "probability")
    assert outcome.err.count("no advantage") == 1
    assert "no advantage" not in cli("score", data, "--reward", "logprob").err


def test_progress_moves_inside_one_group(cli, data, monkeypatch):
    monkeypatch.setattr(terminal, "LOG_INTERVAL", 0)
    outcome = cli("score", write_jsonl(data, traces(groups=1, size=8)), "--max-tokens", 64)
    shares = [int(share) for share in re.findall(r"Scoring: (\d+)%", outcome.err)]
    assert shares == sorted(shares) and len(set(shares)) > 3 and shares[-1] == 100


def test_a_terminal_gets_a_bar_and_standard_output_only_rows(cli, data, monkeypatch):
    screen = terminal.Console(file=io.StringIO(), force_terminal=True, _environ={})
    monkeypatch.setattr(terminal, "console", screen)
    assert len(cli("score", data).rows) == 1
    assert re.search("Scoring.*━.*100%", screen.file.getvalue())


@pytest.mark.parametrize("command", ["score", "explain", "audit"])
def test_rows_are_checked_before_the_model_and_the_output_is_kept(cli, data, tmp_path, command):
    write_jsonl(data, [ROW, ROW, ROW | {"reference": ""}])
    (tmp_path / "out.json").write_text("old")
    outcome = cli(command, "in.jsonl", "--out", "out.json", model=tmp_path / "absent")
    assert outcome.error == "error: in.jsonl, row 3: 'reference' is empty"
    assert (tmp_path / "out.json").read_text() == "old"


@pytest.mark.parametrize("command", ["score", "explain", "audit"])
def test_the_input_is_never_the_output(cli, data, tmp_path, command):
    (tmp_path / "link.jsonl").symlink_to(data)
    assert "--out names the input file" in cli(command, data, "--out", "link.jsonl").error
    assert parse_jsonl(data.read_text()) == [ROW]


@pytest.mark.parametrize("field", ["prompt", "reference", "task_type"])
def test_a_named_group_has_one_task_and_its_name_stays_text(cli, data, field):
    named = ROW | {"group": "[/bold]:smile:\x1b[2J"}
    write_jsonl(data, [named, ROW, named | {field: "other"}])
    message = f"error: in.jsonl, row 3: group '[/bold]:smile:\\x1b[2J' has another {field} here than in row 1"
    assert cli("score", "in.jsonl").error == message


def test_limits_on_a_group(cli, data, monkeypatch):
    write_jsonl(data, [ROW] * (spool.MAX_GROUP_ROWS + 1))
    assert "row 4097: the group that starts in row 1 is over the limit of 4,096 rows" in cli("score", data).error
    monkeypatch.setattr(spool, "MAX_GROUP_SIZE", 120)
    assert "row 3: the group that starts in row 1 is over the limit of 120 characters" in cli("score", data).error


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--reward", "oprea"], "unknown reward 'oprea': choose from opera, logprob"),
        (["--option", "tua=3"], "unknown option 'tua' for the opera reward: choose from"),
        (["--option", "tau=-1"], "tau"),
        (["--option", "tau=soon"], "tau"),
        (["--option", "tau"], "--option expected NAME=VALUE"),
        (["--dtype", "int8"], "among float32, bfloat16, float16"),
        (["--chat-template-kwargs", "[]"], "expected a JSON object"),
        (["--out", "out.xlsx"], "out.xlsx: expected a name that ends in .jsonl"),
        (["--out", "in.jsonl/out.jsonl"], "in.jsonl/out.jsonl: "),
    ],
)
def test_a_bad_flag_gets_one_line(cli, data, flags, message):
    assert message in cli("score", data, *flags).error


def test_an_id_outside_the_vocabulary_names_its_row(cli, data):
    write_jsonl(data, [ROW, ROW | {"completion": [5, 9999]}])
    assert re.match("error: in.jsonl, row 2: .*9999", cli("score", "in.jsonl").error)


@pytest.fixture
def own_model(model_dir, tmp_path):
    return shutil.copytree(model_dir, tmp_path / "model")


def test_a_model_that_cannot_be_loaded_gets_one_line(cli, data, tmp_path, own_model):
    assert "no folder has that name" in cli("score", data, model=tmp_path / "absent").error
    weights = load_file(own_model / "model.safetensors")
    save_file({name: w.clone() for name, w in weights.items() if "lm_head" not in name}, tmp_path / "less")
    (tmp_path / "less").replace(own_model / "model.safetensors")
    assert "lacks 1 weight(s), such as lm_head.weight" in cli("score", data, model=own_model).error
    for path in own_model.glob("tokenizer*"):
        path.unlink()
    assert "cannot load the model" in cli("score", data, model=own_model).error


def test_the_verifier_loads_no_weights(cli, data, own_model):
    (own_model / "model.safetensors").unlink()
    assert (
        cli("score", data, "--reward", "verifier", "--option", "exact=true", model=own_model).rows[0]["reward"] == 100
    )


def test_nan_from_the_model_is_an_error(cli, data, model, own_model):
    torch.nn.init.constant_(model.model.norm.weight, math.nan)
    model.save_pretrained(own_model)
    assert re.search("in.jsonl, row 1: .*NaN", cli("score", data, model=own_model).error)


def test_a_template_that_refuses_a_prompt_does_so_before_the_model_loads(cli, data, own_model):
    (own_model / "model.safetensors").unlink()
    (own_model / "chat_template.jinja").write_text("{{ raise_exception('one turn only') if messages[1:] else 'x' }}")
    write_jsonl(data, [ROW, ROW | {"prompt": [{"role": "user", "content": "p"}] * 2}])
    assert re.search("in.jsonl, row 2: .*one turn only", cli("score", data, model=own_model).error)


def test_a_models_own_code_runs_only_when_trusted(cli, data, own_model, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path)  # Restores sys.path afterwards; transformers adds to it.
    (own_model / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "open('ran', 'w').close()\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (own_model / "config.json").write_text(json.dumps(json.loads((own_model / "config.json").read_text()) | own))
    assert "--trust-remote-code" in cli("score", data, model=own_model).error
    assert not (tmp_path / "ran").exists()
    [trusted], [usual] = cli("score", data, "--trust-remote-code", model=own_model).rows, cli("score", data).rows
    assert (tmp_path / "ran").exists()
    assert trusted["hybrid_logprob"] == pytest.approx(usual["hybrid_logprob"], abs=1e-4)


@pytest.mark.parametrize("args, code", [(["--help"], 0), (["score", "--help"], 0), (["score", "-", "--model=m"], 1)])
def test_help_and_row_checks_import_nothing_slow(args, code):
    command = [sys.executable, "-X", "importtime", "-m", "opera_cli", *args]
    done = subprocess.run(command, input="{}", capture_output=True, text=True)
    imported = set(re.findall(r"\| +(\w+)", done.stderr))
    assert done.returncode == code and "typer" in imported
    assert not imported & {"torch", "transformers", "numpy", "pyarrow"}
