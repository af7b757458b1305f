import re
import socket
import warnings
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from trl import GRPOTrainer

from opera_kernels import rewards
from opera_kernels.integrations.trl import reward_function
from tests.integrations.grpo import OPERA, config, dataset, train, train_on_rank
from tests.rewards.by_hand import PROMPT, REFERENCE, TRACES, group, ids, long_trace

MANUAL = Path(__file__).parents[2] / "docs" / "trl.md"
CHAT = [{"role": "user", "content": PROMPT}]


def test_grpo_trainer_with_opera_logs_parts_and_statuses(tmp_path):
    trainer, batches = train(tmp_path, OPERA, chat=True, batch=8)
    assert any(score.productive_steps for scores in batches for score in scores)
    for logged, scores in zip(trainer.state.log_history, batches, strict=False):
        for name, mean in rewards.part_means(scores).items():
            assert logged[f"rewards/opera/{name}"] == pytest.approx(mean, abs=1e-4)
        for status in rewards.STATUSES:
            assert logged[f"rewards/opera/status/{status}"] == scores.statuses[status] / 8


def test_grpo_trainer_with_plain_prompts_and_lora(tmp_path):
    lora = LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    trainer, batches = train(tmp_path, "logprob", chat=False, batch=4, lora=lora)
    mean = sum(score.reward for score in batches[1]) / 4
    assert trainer.state.log_history[1]["rewards/logprob/mean"] == pytest.approx(mean, abs=1e-4)


def test_grpo_trainer_on_two_processes(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torch.multiprocessing.spawn(train_on_rank, (tmp_path, port), nprocs=2)  # Raises if a rank's check fails.


def test_a_missing_reward_is_its_group_s_lowest(model, tokenizer):
    completions = [ids(tokenizer, text) for text in (TRACES[0], long_trace(400), TRACES[1], TRACES[2], long_trace(400))]
    function = reward_function(model, tokenizer, "logprob", reference_column="answer")
    got = function(prompts=[CHAT] * 5, completion_ids=completions, answer=[12, 12, 12, REFERENCE * 3, "other"])
    first, second = (
        score.reward for score in rewards.score(model, tokenizer, *group(TRACES[:2], "12"), reward="logprob")
    )
    assert got[:3] == pytest.approx([first, min(first, second), second], abs=1e-4)
    assert got[4] == got[3] < min(got[:3])


def test_maths_rows_and_options(tokenizer):
    completions = [ids(tokenizer, f"a[/T]{answer}") for answer in ("12", "")]
    function = reward_function(None, tokenizer, close_tag="[/T]")
    assert function(prompts=["p"] * 2, completion_ids=completions, reference=["12"] * 2, task_type=["math"] * 2) == [
        1,
        0,
    ]


def test_a_dead_reward_draws_one_warning(model, tokenizer):
    function = reward_function(model, tokenizer)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(40):
            function(prompts=[CHAT] * 2, completion_ids=[[9], [10]], reference=["12"] * 2)
    assert ["no advantage" in str(warning.message) for warning in caught] == [True]


def test_refusals(model, tokenizer):
    with pytest.raises(ValueError, match=r"TRL cannot train with jepo.*opera-train"):
        reward_function(model, tokenizer, "jepo")
    with pytest.raises(ValueError, match="dataset column 'reference'"):
        reward_function(model, tokenizer)(prompts=["p"], completion_ids=[[9]], answer=["12"])


def test_the_manual_s_example_trains(model, tokenizer, tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)
    paper = {"loss_type": "dapo", "use_bias_correction_kl": False}
    names = {"model": model, "tokenizer": tokenizer, "config": config(tmp_path, 4, **paper), "dataset": dataset(CHAT)}
    exec(code, names)
    assert names["trainer"].state.log_history[1]["rewards/opera/status/unclosed"] == 1


def test_a_policy_that_the_trainer_loads_is_found_and_evaluation_has_its_own_groups(model_dir, tokenizer, tmp_path):
    settings = config(tmp_path, 4, num_generations_eval=1, per_device_eval_batch_size=4)
    function = reward_function(None, tokenizer, OPERA)
    trainer = GRPOTrainer(str(model_dir), function, settings, dataset(CHAT), dataset(CHAT), processing_class=tokenizer)
    logged = trainer.evaluate()
    # In a group of one, every finished completion has an igrp of 1.
    assert 0 < logged["eval_rewards/opera/status/ok"] == logged["eval_rewards/opera/igrp"]
