"""Trains a tiny model with TRL's `GRPOTrainer`, and checks each batch of rewards against `rewards.score`."""

import os

import pytest
import torch
from accelerate.utils import gather_object
from datasets import Dataset
from torch.distributed.fsdp import fully_shard
from trl import GRPOConfig, GRPOTrainer

from opera_kernels import rewards
from opera_kernels.integrations.trl import reward_function
from tests.rewards.by_hand import TRACES, group, long_trace
from tests.tiny import CHAT_TEMPLATE, tiny_model, tiny_tokenizer

GROUP = 4
# A random model writes no tags or keywords, but it does write these letters.
OPERA = rewards.Opera(close_tag="e", keywords=("t", "a", "s", "\ufffd"))


def config(folder, batch, **options):
    return GRPOConfig(
        output_dir=str(folder),
        max_steps=2,
        learning_rate=1e-2,
        per_device_train_batch_size=batch,
        num_generations=GROUP,
        max_completion_length=24,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        ddp_timeout=300,
        use_cpu=True,
        bf16=False,
        ddp_backend="gloo" if "RANK" in os.environ else None,
        **options,
    )


def dataset(prompt):
    """The prompt repeats, so only `num_generations` tells the groups apart."""
    return Dataset.from_list([{"prompt": prompt, "reference": "It is 12."}] * 8)


def train(folder, reward, *, chat, batch, lora=None):
    """Takes two steps. Returns the trainer and the scores of every batch."""
    model, tokenizer, batches = tiny_model(attention_dropout=0.1), tiny_tokenizer(), []
    tokenizer.chat_template = CHAT_TEMPLATE + "{{ extra }}"

    class Checked(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *arguments):
            self.prompt_ids = prompt_ids
            return super()._generate_single_turn(prompt_ids, *arguments)

        def _calculate_rewards(self, inputs, prompts, completions, completion_ids):
            got = super()._calculate_rewards(inputs, prompts, completions, completion_ids)
            assert self.model.training
            columns = [
                gather_object(own) for own in (self.prompt_ids, completion_ids, [r["reference"] for r in inputs])
            ]
            groups = [index // GROUP for index in range(len(got))]
            plan = rewards.Plan(self.model, tokenizer, *columns, reward=reward, groups=groups)
            batches.append(plan.run())
            assert got[:, 0].tolist() == pytest.approx([score.reward for score in batches[-1]], abs=1e-4)
            return got

    prompt = [{"role": "user", "content": "Add 5 and 7."}] if chat else "Add 5 and 7."
    trainer = Checked(
        model,
        reward_function(model, tokenizer, reward=reward),
        config(folder, batch, chat_template_kwargs={"extra": "Think."}),
        dataset(prompt),
        processing_class=tokenizer,
        peft_config=lora,
    )
    before = [weight.detach().clone() for weight in trainer.model.parameters()]
    trainer.train()
    assert len(batches) == 2
    assert not all(map(torch.equal, before, trainer.model.parameters()))
    return trainer, batches


def train_on_rank(rank, folder, port):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), OMP_NUM_THREADS="1")
    # One group over both processes; then three groups, of which the second is split.
    for batch in (2, 6):
        trainer, batches = train(folder, OPERA, chat=True, batch=batch)
        assert trainer.accelerator.num_processes == 2
        assert all(len(scores) == 2 * batch for scores in batches)
        assert any(0 < score.igrp < 1 for scores in batches for score in scores)
    score_with_a_sharded_model(rank)
    torch.distributed.barrier()
    os._exit(0)  # Gloo can deadlock while it destroys a group that DDP has used.


def score_with_a_sharded_model(rank):
    """One rank needs several passes; the other has only maths rows, and then a trace that `tolerance` cuts short."""
    whole, sharded, tokenizer = tiny_model(), tiny_model(), tiny_tokenizer()
    for module in (*sharded.model.layers, sharded):
        fully_shard(module)
    reward = rewards.Opera(tolerance=0.1)
    for others, kind in [(["a"], "math"), ([long_trace(20)], None)]:
        completions = others if rank else TRACES
        options = {"reward": reward, "task_types": [kind if rank else None] * len(completions), "max_tokens": 64}
        got, expected = (rewards.score(own, tokenizer, *group(completions), **options) for own in (sharded, whole))
        assert [score.reward for score in got] == [score.reward for score in expected]
