import json
import os
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from opera_cli.terminal import UserError
from tests.tiny import tiny_model
from tests.trainer.support import ROWS, make_config, read_rows, without_times, write_rows
from trainer.cli import execute
from trainer.config import EvalConfig, RlConfig, SftConfig, SynthConfig
from trainer.rl import RlTrainer
from trainer.run import Run
from trainer.sft import SftTrainer


def outcome(folder):
    logs = {path.name: without_times(read_rows(path)) for path in folder.glob("*.jsonl")}
    return logs, (folder / "final" / "model.safetensors").read_bytes()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def shape(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "tensorboard" not in path.parts)
    return frozenset((path.relative_to(folder), path.stat().st_size) for path in files)


@pytest.mark.skipif(torch.cuda.is_available(), reason="bit-equal on the CPU only")
@pytest.mark.parametrize(
    "kind, settings, stride",
    [
        (RlConfig, {"kl": 0.1, "samples_every": 1}, 1),
        (RlConfig, {"reward": "logprob", "algorithm": "rloo", "lora_rank": 2, "schedule": "cosine"}, 4),
        (SftConfig, {"dtype": "bfloat16", "warmup_steps": 2}, 4),
    ],
)
def test_a_run_killed_at_any_write_resumes_to_the_same_bits(model_dir, tmp_path, monkeypatch, kind, settings, stride):
    # Four rows at two a step: the checkpoints fall mid-epoch, at the epoch's end, and in the next epoch.
    held_out = write_rows(tmp_path / "held.jsonl", ROWS[4:])
    settings |= {"steps": 3, "save_every": 1, "eval_data": held_out, "eval_every": 2, "eval_samples": 2}
    config = make_config(model_dir, tmp_path, kind, ROWS[:4], max_new_tokens=4, **settings)
    run, moments = tmp_path / "run", []

    def photographed(call):
        def wrapper(*args, **kwargs):
            moments.append(shutil.copytree(run, tmp_path / f"killed-{len(moments)}"))
            return call(*args, **kwargs)

        return wrapper

    with monkeypatch.context() as patch:
        for name in ("fsync", "rename", "rmdir"):
            patch.setattr(os, name, photographed(getattr(os, name)))
        execute(config)
    expected = outcome(run)
    assert [line["step"] for line in expected[0]["eval.jsonl"]] == [0, 2, 3]
    distinct = {shape(folder): folder for folder in moments}
    assert len(distinct) > 15
    for folder in list(distinct.values())[::stride]:
        if (folder / "metrics.jsonl").exists() and not (folder / "final").exists():
            with (folder / "metrics.jsonl").open("a") as file:
                file.write('{"step": 9, "lo')
        execute(replace(config, out=str(folder)), resume=True)
        assert outcome(folder) == expected


def test_every_row_comes_once_an_epoch_in_a_new_order(model_dir, tmp_path):
    trainer = RlTrainer(make_config(model_dir, tmp_path))
    numbers = [example.number for step in range(1, 6) for example in trainer.batch(step)]
    assert sorted(numbers[:5]) == sorted(numbers[5:]) == list(range(5)) and numbers[:5] != numbers[5:]


def test_a_finished_run_can_be_extended_and_keeps_its_model(model_dir, tmp_path):
    config = make_config(model_dir, tmp_path, SftConfig)
    execute(replace(config, steps=3, out=str(tmp_path / "unbroken")))
    execute(config)
    short = outcome(tmp_path / "run")[1]
    execute(replace(config, steps=3), resume=True)
    assert outcome(tmp_path / "run")[0] == outcome(tmp_path / "unbroken")[0]
    assert (tmp_path / "run" / "final-2" / "model.safetensors").read_bytes() == short


def test_a_folder_that_holds_a_run_is_left_as_it_is(model_dir, tmp_path):
    config = make_config(model_dir, tmp_path, SftConfig, save_every=0)
    execute(config)
    before = contents(tmp_path / "run")
    for other, resume, message in [
        (config, False, "already holds a run"),
        (replace(config, seed=1), True, "it has seed = 0, got 1"),
        (replace(config, steps=1), True, "it has steps = 2, got 1"),
        (replace(config, steps=3), True, "no checkpoint of its last step"),
        (make_config(model_dir, tmp_path), True, "has settings for sft, and none for rl"),
    ]:
        with pytest.raises(UserError, match=message):
            execute(other, resume=resume)
    execute(config, resume=True)
    assert contents(tmp_path / "run") == before


def test_two_runs_cannot_share_a_folder(model_dir, tmp_path):
    config = make_config(model_dir, tmp_path, SftConfig)
    late = SftTrainer(config, resume=True)
    with Run(config, resume=False).claim({}), pytest.raises(UserError, match="in use by another run"):
        execute(config)
    execute(replace(config, seed=1))
    with pytest.raises(UserError, match="it has seed = 1"):
        late.train()


def test_a_checkpoint_of_another_format_is_refused(model_dir, tmp_path):
    config = make_config(model_dir, tmp_path, SftConfig)
    execute(config)
    (folder,) = (tmp_path / "run" / "checkpoints").iterdir()
    assert {path.suffix for path in folder.iterdir()} == {".json", ".safetensors"}
    (folder / "state.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(UserError, match="expected checkpoint format 1, got 2"):
        execute(replace(config, steps=3), resume=True)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_the_final_model_loads_plainly_and_is_the_trained_one(model, model_dir, tmp_path, lora_rank):
    trainer = RlTrainer(make_config(model_dir, tmp_path, lora_rank=lora_rank))
    trainer.train()
    final = AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "final")
    ids = AutoTokenizer.from_pretrained(tmp_path / "run" / "final")("Add the numbers.", return_tensors="pt").input_ids
    assert type(final) is type(model) and not any("lora" in name for name in final.state_dict())
    torch.testing.assert_close(final(ids).logits, trainer.policy.actor.cpu()(ids).logits, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(final(ids).logits, model(ids).logits, atol=1e-2)
    with trainer.policy.start() as start:
        torch.testing.assert_close(start.cpu()(ids).logits, model(ids).logits)


def test_a_rate_that_vanishes_in_bf16_still_moves_the_float32_weights(model, model_dir, tmp_path):
    trainer = RlTrainer(make_config(model_dir, tmp_path, dtype="bfloat16", learning_rate=1e-6))
    trainer.train()
    moved = load_file(tmp_path / "run" / "final" / "model.safetensors")["model.norm.weight"] - model.model.norm.weight
    assert moved.abs().min() > 0 and moved.abs().max() < 1e-5
    for name, parameter in trainer.policy.parameters.items():
        assert torch.equal(trainer.policy.actor.get_parameter(name), parameter.bfloat16())


@pytest.mark.parametrize(
    "kind, settings",
    [(SftConfig, {"save_every": 0}), (RlConfig, {}), (EvalConfig, {"eval_samples": 1}), (SynthConfig, {})],
)
def test_inputs_may_move_and_may_not_change(model_dir, tmp_path, kind, settings):
    config = make_config(model_dir, tmp_path, kind, max_new_tokens=40, **settings)
    execute(config)
    model, data = shutil.copytree(model_dir, tmp_path / "model"), shutil.copy(config.data, tmp_path / "moved.jsonl")
    moved = replace(config, model=str(model), data=str(data))
    execute(moved, resume=True)
    before = contents(tmp_path / "run")
    tiny_model(seed=1).save_pretrained(model)
    with pytest.raises(UserError, match="its starting model has changed"):
        execute(moved, resume=True)
    write_rows(data, ROWS[1:])
    with pytest.raises(UserError, match="its data has changed"):
        execute(replace(moved, model=config.model), resume=True)
    assert contents(tmp_path / "run") == before


def test_what_a_user_keeps_beside_the_checkpoints_stays(model_dir, tmp_path):
    config, folder = make_config(model_dir, tmp_path, SftConfig), tmp_path / "run" / "checkpoints"
    execute(config)
    shutil.copytree(folder / "step-2", folder / "step-2-best")
    (folder / "notes.txt").write_text("Mine.")
    execute(replace(config, steps=3), resume=True)
    assert {path.name for path in folder.iterdir()} == {"step-3", "step-2-best", "notes.txt"}


def test_rows_may_not_move_between_training_and_held_out(model_dir, tmp_path):
    held_out = write_rows(tmp_path / "held.jsonl", ROWS[4:])
    config = make_config(model_dir, tmp_path, SftConfig, ROWS[:4], eval_data=held_out, eval_samples=1)
    execute(config)
    write_rows(tmp_path / "data.jsonl", ROWS[:2])
    write_rows(tmp_path / "held.jsonl", ROWS[2:])
    with pytest.raises(UserError, match="its data has changed"):
        execute(replace(config, steps=3), resume=True)
