"""One GRPO step, from sampling to the optimizer, beside TRL's `GRPOTrainer`.

Random weights almost never stop early, so both sample the same number of tokens. Both use the `avg_logprob` reward, a
KL term and float32 master weights. TRL gets its reward from our adapter, so only the trainers differ.
"""

import json
import statistics
import time
from itertools import pairwise
from pathlib import Path
from tempfile import mkdtemp

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from bench.cases import Case, Peer, Target, compare, ours
from bench.models import saved, small_tokenizer
from bench.traces import SIZES, synthetic, write

REWARD, KL, RATE = "avg_logprob", 0.001, 1e-6


def our_trainer(folder, rows, case, out):
    from opera_trainer.cli import execute
    from opera_trainer.config import RlConfig

    config = RlConfig(
        model=str(folder),
        data=str(write(rows, out / "rows.jsonl")),
        out=str(out / "run"),
        algorithm="grpo",
        reward=REWARD,
        kl=KL,
        learning_rate=RATE,
        steps=case.steps,
        prompts_per_step=case.prompts,
        group_size=case.members,
        max_new_tokens=case.tokens,
        save_every=0,
    )
    execute(config)
    last = json.loads((out / "run/metrics.jsonl").read_text().splitlines()[-1])
    return last["completion_tokens"], last["reward"], last["grad_norm"]


def trl_trainer(folder, rows, case, out):
    from datasets import Dataset
    from transformers import AutoModelForCausalLM
    from trl import GRPOConfig, GRPOTrainer

    from opera_kernels.integrations.trl import reward_function

    config = GRPOConfig(
        output_dir=str(out),
        beta=KL,
        learning_rate=RATE,
        max_steps=case.steps,
        per_device_train_batch_size=case.prompts * case.members,
        num_generations=case.members,
        max_completion_length=case.tokens,
        # TRL's defaults of checkpointing, and of bf16 on a CPU, would both cost it time.
        gradient_checkpointing=False,
        bf16=torch.cuda.is_available(),
        use_cpu=not torch.cuda.is_available(),
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), small_tokenizer()
    data = [{"prompt": [{"role": "user", "content": row.prompt}], "reference": row.reference} for row in rows]
    reward = reward_function(model, tokenizer, reward=REWARD)
    trainer = GRPOTrainer(model, reward, args=config, train_dataset=Dataset.from_list(data), processing_class=tokenizer)
    trainer.train()
    last = trainer.state.log_history[case.steps - 1]
    return last["completions/mean_length"], last["reward"], last["grad_norm"]


def alike(actual, expected, dtype):
    """The two trainers draw different samples, so their lengths and rewards agree only roughly."""
    torch.testing.assert_close(actual, expected, atol=0, rtol=0.15)


STEP = Target(("trl",), 1.3, 2)


@compare(
    [Peer("trl", trl_trainer, needs="trl.trainer.grpo_trainer"), ours(our_trainer)],
    smoke=[Case(model="toy", trace="toy", prompts=1, members=8, tokens=4, steps=2)],
    default=[Case(STEP, model="smol", trace="question", prompts=1, members=8, tokens=64, steps=2, once=True)],
    gpu=[Case(STEP, model="qwen3_0.6b", trace="question", prompts=4, members=8, tokens=512, steps=3)],
)
def test_grpo_step(measure, case, device, benchmark, tmp_path, tmp_path_factory):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the trainer would take the GPU")
    folder = saved(case.model, device, tmp_path_factory.getbasetemp())
    rows = synthetic(small_tokenizer(), SIZES[case.trace], groups=case.prompts * case.steps)

    def run(train):
        # A step is the time between two updates, which leaves out loading, the first step and saving.
        updates = []

        def note(*_):
            torch.get_device_module(device).synchronize()
            updates.append(time.perf_counter())

        with register_optimizer_step_post_hook(note):
            length, reward, grad_norm = train(folder, rows, case, Path(mkdtemp(dir=tmp_path)))
        assert len(updates) == case.steps
        assert grad_norm > 0
        benchmark.extra_info["seconds"] = statistics.median(end - start for start, end in pairwise(updates))
        return {"length": torch.tensor(float(length)), "reward": torch.tensor(reward)}

    measure(run, check=alike, times_itself=True)
